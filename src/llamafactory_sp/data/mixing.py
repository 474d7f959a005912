"""Drawing, mixing and holding out samples, with the same random choices as LLaMA-Factory."""

import math
from collections.abc import Sequence

import numpy as np

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.samples import Samples, Selection
from llamafactory_sp.errors import UserError

_STOPPING = {"interleave_under": "first_exhausted", "interleave_over": "all_exhausted"}


def draw_rows(available: int, wanted: int, seed: int) -> np.ndarray:
    """Every row once before any is repeated."""
    random = np.random.RandomState(seed)
    drawn = random.permutation(available)[:wanted]
    return np.concatenate([drawn, random.choice(available, wanted - available)]) if 0 < available < wanted else drawn


def mix(parts: Sequence[Samples], options: DataOptions, seed: int) -> Samples:
    if len(parts) == 1 or options.mix_strategy == "concat":
        return Selection(parts)
    from datasets import Dataset, interleave_datasets

    edges = np.cumsum([0, *(len(part.lengths) for part in parts)])
    indices = [Dataset.from_dict({"index": np.arange(*edges[i : i + 2])}) for i in range(len(parts))]
    probabilities = list(options.interleave_probs) or None
    mixed = interleave_datasets(indices, probabilities, seed, stopping_strategy=_STOPPING[options.mix_strategy])
    return Selection(parts, np.concatenate([batch["index"] for batch in mixed.iter(10_000)]))


def hold_out(samples: Samples, val_size: float, seed: int) -> tuple[Samples, Samples]:
    """The samples to train on, and those to evaluate on."""
    total = len(samples.lengths)
    count = int(val_size) if val_size > 1 else math.ceil(val_size * total)
    if count >= total:
        raise UserError(f"val_size={val_size:g} leaves none of the {total:,} samples to train on. Lower it.")
    order = np.random.default_rng(seed).permutation(total)
    return Selection([samples], order[count:]), Selection([samples], order[:count])
