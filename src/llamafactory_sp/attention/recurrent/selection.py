"""Choosing a run's recurrent kernels: on a GPU the libraries', if they are installed and pass the self-check."""

import logging
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import HeadSpec
from llamafactory_sp.attention.recurrent.convolution import ConvolutionInputs, fla_convolution, plain_convolution
from llamafactory_sp.attention.recurrent.delta_rule import DeltaInputs, fla_delta_rule, plain_delta_rule
from llamafactory_sp.attention.recurrent.mamba2 import MambaInputs, fla_mamba2, mamba_ssm_mamba2, plain_mamba2
from llamafactory_sp.attention.recurrent.runs import Runs
from llamafactory_sp.attention.recurrent.shard import RecurrentKernels
from llamafactory_sp.devices.self_check import passing, require_agreement
from llamafactory_sp.distributed.world import World

logger = logging.getLogger(__name__)

_CHECKED_LENGTHS = (8236, 1, 77)
"""One run ends inside a tile of every kernel, and the others start there.

The libraries tune their kernels at the first call and keep the result for all lengths, so one run must be long.
"""


class Mixing(StrEnum):
    CONVOLUTION = "the short convolution"
    DELTA_RULE = "the gated delta rule"
    MAMBA2 = "Mamba-2's scan"


class RecurrentSpec(NamedTuple):
    """A model's recurrent layers. The self-check runs at these sizes."""

    convolution_width: int
    rule: Mixing | None = None
    """What follows the convolution."""
    heads: int = 1
    groups: int = 1
    key_width: int = 64
    value_width: int = 64

    @property
    def works(self) -> list[Mixing]:
        return [Mixing.CONVOLUTION, *filter(None, [self.rule])]


class _Library(NamedTuple):
    name: str
    package: str


_FLA = _Library("flash-linear-attention", "fla-core")
_MAMBA_SSM = _Library("mamba-ssm", "mamba-ssm")
_Kernel = Callable[..., Any]
_FASTEST_FIRST: dict[Mixing, dict[_Kernel, _Library]] = {
    Mixing.CONVOLUTION: {fla_convolution: _FLA},
    Mixing.DELTA_RULE: {fla_delta_rule: _FLA},
    Mixing.MAMBA2: {mamba_ssm_mamba2: _MAMBA_SSM, fla_mamba2: _FLA},
}
_FIELDS = {Mixing.CONVOLUTION: "convolution", Mixing.DELTA_RULE: "delta_rule", Mixing.MAMBA2: "mamba2"}


def choose_recurrent_kernels(spec: RecurrentSpec | None, heads: HeadSpec, world: World) -> RecurrentKernels:
    """`heads` tells the device and the type. All ranks call this together."""
    if spec is None or heads.capability == (0, 0):
        return RecurrentKernels()
    # In float32 the libraries multiply in TF32, which is not exact.
    is_16_bit = heads.dtype in (torch.float16, torch.bfloat16)
    chosen = {work: _first_usable(work, spec, heads, world) if is_16_bit else None for work in spec.works}
    slow = [work for work, kernel in chosen.items() if kernel is None]
    if slow:
        remedy = _remedy(is_16_bit, world)
        logger.warning("Plain torch runs %s, which is slow on a GPU. %s", " and ".join(slow), remedy)
    return RecurrentKernels(**{_FIELDS[work]: kernel for work, kernel in chosen.items() if kernel})


def describe_recurrent(kernels: RecurrentKernels, spec: RecurrentSpec) -> str:
    def describe(work: Mixing) -> str:
        library = _FASTEST_FIRST[work].get(getattr(kernels, _FIELDS[work]))
        return f"{work} by {library.name if library else 'plain torch'}"

    return ", ".join(map(describe, spec.works))


def _first_usable(work: Mixing, spec: RecurrentSpec, heads: HeadSpec, world: World) -> _Kernel | None:
    check = {Mixing.CONVOLUTION: _check_convolution, Mixing.DELTA_RULE: _check_delta, Mixing.MAMBA2: _check_mamba2}[
        work
    ]
    for kernel, library in _FASTEST_FIRST[work].items():
        name = f"{library.name}'s kernel for {work}"
        if _is_installed(library, world) and passing({name: partial(check, kernel, spec, heads)}, world):
            return kernel
    return None


def _remedy(is_16_bit: bool, world: World) -> str:
    if not is_16_bit:
        return "For the fused kernels, set bf16: true."
    if not _is_installed(_FLA, world):
        return 'For the fused kernels, run this on every machine: pip install "fla-core>=0.6.2"'
    return "The warning above says why the fused kernels cannot."


def _is_installed(library: _Library, world: World) -> bool:
    """On every rank."""
    return all(world.gather(any(metadata.distributions(name=library.package))))


def _check_convolution(kernel: _Kernel, spec: RecurrentSpec, heads: HeadSpec) -> None:
    """With all that the kernel can take, and with none of it, at the widths of the values and of the keys."""
    random = partial(torch.randn, device=heads.device, dtype=heads.dtype)
    runs = Runs(_CHECKED_LENGTHS, heads.device)
    for channels, has_all in ((spec.heads * spec.value_width, True), (spec.groups * spec.key_width, False)):
        inputs = ConvolutionInputs(
            tokens=random(sum(runs.lengths), 2 * channels)[:, channels:],  # as a part of a projection lies
            filters=random(channels, spec.convolution_width),
            bias=random(channels) if has_all else None,
            halo=random(len(runs.lengths), spec.convolution_width - 1, channels) if has_all else None,
        )
        calls = (partial(one, inputs, runs, has_all) for one in (kernel, plain_convolution))
        _compare(
            *calls, inputs=[tensor for tensor in inputs if tensor is not None and tensor.numel()], dtype=heads.dtype
        )


def _check_delta(kernel: _Kernel, spec: RecurrentSpec, heads: HeadSpec) -> None:
    """As whole samples call it, and as chunks do: with wider values, and states that go in and out."""
    runs = Runs(_CHECKED_LENGTHS, heads.device)
    for added in (0, spec.key_width):
        query, key, value, gate = _random_inputs(spec._replace(value_width=spec.value_width + added), heads)
        inputs = DeltaInputs(query, key, value, torch.rand_like(gate, dtype=heads.dtype), -gate)
        initial = gate.new_empty((len(runs.lengths), spec.heads, added, value.shape[2])).normal_() if added else None
        calls = (partial(one, inputs, runs, initial) for one in (kernel, plain_delta_rule))
        _compare(*calls, inputs=inputs, dtype=heads.dtype)


def _check_mamba2(kernel: _Kernel, spec: RecurrentSpec, heads: HeadSpec) -> None:
    query, key, value, step = _random_inputs(spec, heads)
    inputs = MambaInputs(query, key, value, step, -0.5 - torch.rand_like(step[:1]), torch.randn_like(step[:1]))
    runs = Runs(_CHECKED_LENGTHS, heads.device)
    _compare(*(partial(one, inputs, runs) for one in (kernel, plain_mamba2)), inputs=inputs, dtype=heads.dtype)


def _random_inputs(spec: RecurrentSpec, heads: HeadSpec) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Queries, keys, values, and gates so small that a state outlasts a tile."""
    tokens, random = sum(_CHECKED_LENGTHS), partial(torch.randn, device=heads.device, dtype=heads.dtype)
    query, key = (random(tokens, spec.groups, spec.key_width) for _ in range(2))
    gate = 0.02 * torch.rand(tokens, spec.heads, device=heads.device)
    return query, key, random(tokens, spec.heads, spec.value_width), gate


def _compare(*calls: Callable[[], Tensor | tuple[Tensor, ...]], inputs: Sequence[Tensor], dtype: torch.dtype) -> None:
    """The results of a library and of plain torch, and their gradients."""
    for tensor in inputs:
        tensor.requires_grad_()
    outputs = [result if isinstance(result := call(), tuple) else (result,) for call in calls]
    grads = [torch.randn_like(output) for output in outputs[0]]
    ours, plain = ([*results, *torch.autograd.grad(results, inputs, grads)] for results in outputs)
    require_agreement(ours, plain, dtype)
