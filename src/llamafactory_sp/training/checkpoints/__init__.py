"""Checkpoints that are complete or invisible, and resuming from them."""
