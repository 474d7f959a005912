"""Rotary positions: stretching them, and the kinds that depend on a sample's length."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from llamafactory_sp.errors import UserError

logger = logging.getLogger(__name__)

_KEPT_ON_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def scale_rope(config: PreTrainedConfig, kind: str, cutoff_len: int) -> None:
    by_layer_kind = getattr(config, "rope_parameters", None) or {}
    rope = by_layer_kind.get("full_attention", by_layer_kind)  # sliding layers never look far
    if "rope_theta" not in rope:
        raise UserError(f"rope_scaling needs rotary positions, which {config.model_type} lacks. Remove it.")
    if cutoff_len <= config.max_position_embeddings:
        logger.warning("rope_scaling has no effect, as the model already reaches cutoff_len=%d.", cutoff_len)
        return
    earlier_factor = rope["factor"] if rope.get("rope_type") == "linear" else 1  # which keeps no original length
    length = rope.get("original_max_position_embeddings", int(config.max_position_embeddings // earlier_factor))
    factor = math.ceil(cutoff_len / length)
    scaled = {name: rope[name] for name in _KEPT_ON_SCALING if name in rope}
    scaled |= {"rope_type": kind, "factor": float(factor)}
    if kind in ("yarn", "llama3"):
        scaled["original_max_position_embeddings"] = length
    if kind == "llama3":
        scaled |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config.rope_parameters = scaled if rope is by_layer_kind else by_layer_kind | {"full_attention": scaled}
    # Dynamic RoPE starts to stretch at this length, so raising it would switch the stretching off.
    config.max_position_embeddings = length if kind == "dynamic" else length * factor
    logger.info("Scaling the rotary positions by %d (%s), from %d tokens.", factor, kind, length)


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
