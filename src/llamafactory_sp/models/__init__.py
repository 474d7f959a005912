"""Loading a transformers model and connecting it to our attention and loss."""
