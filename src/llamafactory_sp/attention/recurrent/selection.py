"""Choosing a run's recurrent kernels: on a GPU the libraries', if they are installed and pass the self-check."""

import logging
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import partial
from importlib import metadata
from typing import NamedTuple

import torch
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import HeadSpec
from llamafactory_sp.attention.recurrent.convolution import fla_convolution, plain_convolution
from llamafactory_sp.attention.recurrent.delta_rule import DeltaInputs, fla_delta_rule, plain_delta_rule
from llamafactory_sp.attention.recurrent.mamba2 import MambaInputs, library_mamba2, plain_mamba2
from llamafactory_sp.attention.recurrent.runs import Runs
from llamafactory_sp.attention.recurrent.shard import RecurrentKernels
from llamafactory_sp.devices.self_check import passing, require_agreement
from llamafactory_sp.distributed.world import World

logger = logging.getLogger(__name__)

_CHECKED_LENGTHS = (300, 1, 77)  # one crosses the edge of every kernel's tiles, and the others start inside one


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
    packages: tuple[str, ...]
    """Any of which holds its kernels."""
    install: str


_FLA = _Library(
    "flash-linear-attention", ("fla-core", "flash-linear-attention"), 'pip install "flash-linear-attention>=0.6.2"'
)
_MAMBA = _Library("mamba-ssm", ("mamba-ssm",), 'pip install --no-build-isolation "mamba-ssm>=2.3.2"')
_LIBRARY_OF = {Mixing.CONVOLUTION: _FLA, Mixing.DELTA_RULE: _FLA, Mixing.MAMBA2: _MAMBA}


def choose_recurrent_kernels(spec: RecurrentSpec | None, heads: HeadSpec, world: World) -> RecurrentKernels:
    """`heads` tells the device and the type. All ranks call this together."""
    if spec is None:
        return RecurrentKernels()
    chosen = _usable(spec.works, spec, heads, world) if heads.capability > (0, 0) else []
    return RecurrentKernels(
        fla_convolution if Mixing.CONVOLUTION in chosen else plain_convolution,
        fla_delta_rule if Mixing.DELTA_RULE in chosen else plain_delta_rule,
        library_mamba2 if Mixing.MAMBA2 in chosen else plain_mamba2,
    )


def describe_recurrent(kernels: RecurrentKernels, spec: RecurrentSpec) -> str:
    plain = dict(
        zip(Mixing, (ours is stock for ours, stock in zip(kernels, RecurrentKernels(), strict=True)), strict=True)
    )
    return ", ".join(f"{work} by {'plain torch' if plain[work] else _LIBRARY_OF[work].name}" for work in spec.works)


def _usable(needed: list[Mixing], spec: RecurrentSpec, heads: HeadSpec, world: World) -> list[Mixing]:
    # In float32 the libraries multiply in TF32, which is not exact.
    is_narrow = heads.dtype in (torch.float16, torch.bfloat16)
    present = [work for work in needed if is_narrow and all(world.gather(_is_installed(_LIBRARY_OF[work])))]
    checks = {Mixing.CONVOLUTION: _check_convolution, Mixing.DELTA_RULE: _check_delta, Mixing.MAMBA2: _check_mamba2}
    by_name = {f"{_LIBRARY_OF[work].name}'s kernel for {work}": work for work in present}
    passed = passing({name: partial(checks[work], spec, heads) for name, work in by_name.items()}, world)
    usable = [by_name[name] for name in passed]
    if slow := [work for work in needed if work not in usable]:
        logger.warning(
            "Plain torch runs %s, which is slow on a GPU. For the fused kernels, %srun this on every machine: %s",
            " and ".join(slow),
            "" if is_narrow else "set bf16: true and ",
            " && ".join(dict.fromkeys(_LIBRARY_OF[work].install for work in slow)),
        )
    return usable


def _is_installed(library: _Library) -> bool:
    return any(any(metadata.distributions(name=package)) for package in library.packages)


def _check_convolution(spec: RecurrentSpec, heads: HeadSpec) -> None:
    random = partial(torch.randn, device=heads.device, dtype=heads.dtype)
    channels = spec.heads * spec.value_width
    tokens, filters = random(sum(_CHECKED_LENGTHS), channels), random(channels, spec.convolution_width)
    for silu, tensors in ((True, [tokens, filters, random(channels)]), (False, [tokens, filters])):
        bias = tensors[2] if silu else None
        calls = (partial(kernel, tokens, filters, bias, silu) for kernel in (fla_convolution, plain_convolution))
        _compare(*calls, inputs=tensors, dtype=heads.dtype)


def _check_delta(spec: RecurrentSpec, heads: HeadSpec) -> None:
    """As whole samples call it, and as chunks do: with wider values, and states that go in and out."""
    runs = Runs(_CHECKED_LENGTHS, heads.device)
    for added in (0, spec.key_width):
        query, key, value, gate = _random_inputs(spec._replace(value_width=spec.value_width + added), heads)
        inputs = DeltaInputs(query, key, value, torch.rand_like(gate, dtype=heads.dtype), -gate)
        initial = gate.new_empty((len(runs.lengths), spec.heads, added, value.shape[2])).normal_() if added else None
        calls = (partial(kernel, inputs, runs, initial) for kernel in (fla_delta_rule, plain_delta_rule))
        _compare(*calls, inputs=inputs, dtype=heads.dtype)


def _check_mamba2(spec: RecurrentSpec, heads: HeadSpec) -> None:
    query, key, value, step = _random_inputs(spec, heads)
    inputs = MambaInputs(query, key, value, step, -0.5 - torch.rand_like(step[:1]), torch.randn_like(step[:1]))
    runs = Runs(_CHECKED_LENGTHS, heads.device)
    _compare(*(partial(one, inputs, runs) for one in (library_mamba2, plain_mamba2)), inputs=inputs, dtype=heads.dtype)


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
