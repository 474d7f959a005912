"""From samples to packs, micro-batches and each rank's shards."""
