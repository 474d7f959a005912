"""The n-gram embeddings that Qwen4's mixtures of experts add to some layers, which transformers calls PLE.

They look back in two places: at the ids of the last few tokens, and through a dilated convolution. The rest of the
stock code goes token by token.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.kernels.interface import accumulator_dtype
from llamafactory_sp.attention.micro_batch import MicroBatchAttention


def connect_ngram_embeddings(ple: Any) -> None:
    """Make one layer's n-gram embeddings look back along each sample, and not along the shard."""
    replacements: dict[str, Callable[..., Tensor]] = {"_shift_right_ignore_eos": _earlier_ids, "_short_conv": _convolve}
    # Of a module that PEFT trains in full there are two copies, in a wrapper that only passes their attributes on.
    for module in ple.modules():
        for name, ours in replacements.items():
            if hasattr(type(module), name):
                setattr(module, name, partial(_either, partial(ours, module), getattr(module, name)))


def _either(ours: Callable[..., Tensor], stock: Callable[..., Tensor], /, *args: object, **kwargs: object) -> Tensor:
    chosen = ours if "shard_attention" in kwargs else stock
    return chosen(*args, **kwargs)


def _earlier_ids(
    embedding: Any, history: Tensor, shift: int, *, shard_attention: MicroBatchAttention, **unused: object
) -> Tensor:
    """Return the id [1, T/P] that lies `shift` tokens back. It is EOS if one lies between, or the sample's start.

    `history` holds the shard's ids after a few of padding.
    """
    ids = history[:, embedding.context_len :]
    if not shift:
        return ids
    # Counted from EOS, the zeros before a sample's start stand for it.
    from_eos = ids.T - embedding.eos_token_id
    earlier = shard_attention.recurrence(ids.device).shifted(from_eos, range(1, shift + 1))
    is_unbroken = torch.stack(earlier).all(dim=0)
    return (earlier[-1] * is_unbroken).T + embedding.eos_token_id


def _convolve(
    ple: Any, hidden_states: Tensor, cache: None, *, shard_attention: MicroBatchAttention, **unused: object
) -> Tensor:
    """Run the dilated convolution on [1, T/P, C]. No fast kernel has a dilation."""
    tokens = hidden_states.squeeze(0)
    filters = ple.conv1d.weight.squeeze(1).to(accumulator_dtype(tokens.dtype))
    own_tap, *earlier_taps = filters.T.flip(0)  # the nearest first
    shifts = [ple.conv1d.dilation[0] * number for number in range(1, len(earlier_taps) + 1)]
    earlier = shard_attention.recurrence(tokens.device).shifted(tokens, shifts)
    total = tokens * own_tap
    for shifted, tap in zip(earlier, earlier_taps, strict=True):
        total = total.addcmul(shifted, tap)
    return functional.silu(total.to(tokens.dtype))[None]
