"""The largest values of the options that cost time, memory or processes. Real runs stay far below all of them."""

MAX_INTEGER = 2**63 - 1
"""No whole number may be larger, as NumPy and torch hold them in 64 bits."""
MAX_TOKENS = 2**24
"""The longest sample that we build ourselves. Elsewhere a huge `cutoff_len` only means that nothing is cut."""
MAX_PIXELS = 150_000_000
MAX_GROUP_PACKS = 2**20
"""The most packs that a group takes in one step, which is the batch size times the accumulation."""
MAX_LAUNCHED_RANKS = 256
"""The most ranks that our launcher starts on one machine."""
MAX_CARDS = 2**17

CEILINGS = {
    "sequence_parallel_size": MAX_CARDS,
    "ddp_timeout": 10**13,
    "per_device_train_batch_size": 2**14,
    "max_steps": 10**12,
    "num_train_epochs": 10**9,
    "buffer_size": 100_000_000,
    "val_size": 100_000_000,
    "preprocessing_num_workers": 1024,
    "dataloader_num_workers": 1024,
    "dataloader_prefetch_factor": 1024,
    "lora_rank": 2**14,
    "image_min_pixels": MAX_PIXELS,
    "video_min_pixels": MAX_PIXELS,
}
