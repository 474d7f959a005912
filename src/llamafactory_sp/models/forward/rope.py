"""The kinds of rotary positions that depend on a sample's length."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel


def stretching_starts_at(config: PreTrainedConfig) -> int | None:
    """Return the length past which the rotary frequencies depend on the sample's length, or None if they never do."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    starts = []
    for settings in (rope, *rope.values()):  # a config has one set of settings, or one for each layer type
        if not isinstance(settings, dict):
            continue
        if settings.get("rope_type") == "longrope":
            starts.append(settings["original_max_position_embeddings"])
        elif settings.get("rope_type") == "dynamic":
            starts.append(text.max_position_embeddings)
    return min(starts, default=None)


@contextmanager
def stretched_by_sample(model: PreTrainedModel, spans: np.ndarray) -> Iterator[None]:
    """Inside this block, give each token the frequencies for its own sample, whose length is in `spans` [T/P].

    The stock modules go by the largest position of their whole input, and remember earlier inputs too.
    """
    start = stretching_starts_at(model.config)
    if not start:
        yield
        return
    modules = [module for module in model.get_decoder().modules() if hasattr(module, "rope_type")]
    for module in modules:
        module.forward = partial(_tables_by_span, module, np.maximum(spans, start))
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def without_history(module: nn.Module, device: torch.device) -> nn.Module:
    """Return a rotary module like this one that has seen no input. It shares any learned frequencies with it."""
    fresh_module = type(module)(module.config).to(device)
    for name, weight in module.named_parameters(recurse=False):
        fresh_module.register_parameter(name, weight)
    return fresh_module


def _tables_by_span(
    module: nn.Module, spans: np.ndarray, x: Tensor, position_ids: Tensor, *args: object, **kwargs: object
) -> tuple[Tensor, ...]:
    """Return cos and sin, each [1, T/P, D], from one call of the stock module for each length of sample."""
    tokens_by_span = []
    tables_by_span = []
    for span in np.unique(spans):
        tokens = np.flatnonzero(spans == span)
        # This rank may not hold the sample's last position, from which the module takes the length. So we append it.
        last_position = torch.full_like(position_ids[..., :1], int(span) - 1)
        fresh_module = without_history(module, x.device)
        tables = fresh_module(x, torch.cat([position_ids[..., tokens], last_position], -1), *args, **kwargs)
        tokens_by_span.append(tokens)
        tables_by_span.append([table[:, :-1] for table in tables])
    shard_order = np.concatenate(tokens_by_span).argsort()
    return tuple(torch.cat(pieces, 1)[:, shard_order] for pieces in zip(*tables_by_span, strict=True))
