"""From files to batches: read, conversation, template, sample, pack, sampler, batch."""
