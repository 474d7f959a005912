"""Finding datasets, reading their rows, and making conversations of them.

Text, JSON and CSV go through Python's own parsers, a row at a time. The loaders of `datasets` and pyarrow would force
one schema on all rows, which adds nulls to tool calls and turns an answer of 3.10 into 3.1. They also cannot skip a
broken row or name its line.
"""
