"""The parts of a forward pass that differ on a shard of the tokens."""
