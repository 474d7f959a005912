"""Layers that mix tokens through a state or a short convolution. Only summaries of chunks travel between ranks."""
