"""`llamafactory-sp score`: the loss of every row of the data, in a file of JSON lines.

The data passes through a *window* at a time, which is some consecutive rows, so memory does not grow with it:

1. A process beside the first rank reads and tokenises the rows (rows.py), and packs and deals a window (windows.py).
2. The ranks receive their micro-batches (feed.py), and run the model on them (model.py).
3. Another process beside the first rank makes the window's lines (lines.py), and appends them (output.py).

run.py shows the whole.
"""
