"""The layer below a training loop: preparing a model, and running it on the tokens that a group of ranks shares."""
