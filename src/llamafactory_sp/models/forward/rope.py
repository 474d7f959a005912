"""The kinds of rotary positions that depend on a sample's length."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel


def stretching_starts_at(config: PreTrainedConfig) -> int | None:
    """The length past which the frequencies depend on the sample, if they ever do."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    starts = [
        settings["original_max_position_embeddings"]
        if settings["rope_type"] == "longrope"
        else text.max_position_embeddings
        for settings in (rope, *rope.values())
        if isinstance(settings, dict) and settings.get("rope_type") in ("dynamic", "longrope")
    ]
    return min(starts, default=None)


@contextmanager
def stretched_by_sample(model: PreTrainedModel, spans: np.ndarray) -> Iterator[None]:
    """Stock modules go by the largest position of their input, and remember earlier inputs too."""
    start = stretching_starts_at(model.config) or 0
    modules = [module for module in model.get_decoder().modules() if hasattr(module, "rope_type")] if start else []
    for module in modules:
        module.forward = partial(_by_span, module, np.maximum(spans, start))
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def _by_span(
    module: nn.Module, spans: np.ndarray, x: Tensor, position_ids: Tensor, *args: object, **settings: object
) -> tuple[Tensor, ...]:
    tokens = [np.flatnonzero(spans == span) for span in np.unique(spans)]
    parts = []
    for of_span in tokens:
        last = torch.full_like(position_ids[..., :1], int(spans[of_span[0]]) - 1)
        fresh = type(module)(module.config).to(x.device)
        parts.append(
            [table[:, :-1] for table in fresh(x, torch.cat([position_ids[..., of_span], last], -1), *args, **settings)]
        )
    order = np.concatenate(tokens).argsort()
    return tuple(torch.cat(tables, 1)[:, order] for tables in zip(*parts, strict=True))  # cos and sin, [1, T/P, D]
