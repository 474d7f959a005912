"""Samples on disk: the cache, and the folders that users keep."""
