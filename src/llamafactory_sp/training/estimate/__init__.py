"""Estimate a run's memory and time from its options and its model's config, and find a layout that fits.

`job.py` describes what is estimated. `memory.py` and `speed.py` give the estimates, and `search.py` compares layouts.
"""
