"""A training run: its setup, its loop, its checkpoints and its reports."""
