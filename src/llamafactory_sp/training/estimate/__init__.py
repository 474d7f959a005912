"""Estimating a run's memory and time from its options and its model's config, and finding a layout that fits."""
