"""The readers of what earlier releases stored. The rest of a run knows only today's formats.

| Checkpoint version | Differs from the next in |
|---|---|
| 1 | Its record lists no files, FSDP2 wrote it in accelerate's layout, and its adapters untie the embeddings |
| 2 | It has no checksums, knows its base only by name, encoded and packed some rows otherwise, and froze no indexer |
"""
