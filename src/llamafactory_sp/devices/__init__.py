"""Using a device well, whatever the model: compiling, checking fast code on it, and moving tensors to and from it."""
