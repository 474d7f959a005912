"""Choosing the weights that train, and reading saved adapters."""
