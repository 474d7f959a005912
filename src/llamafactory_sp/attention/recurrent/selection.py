"""Chooses a run's recurrent kernels: on a GPU the libraries', if they are installed and pass the self-check."""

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
from llamafactory_sp.attention.recurrent.delta_rule import (
    DeltaInputs,
    fla_delta_rule,
    fla_kimi_delta_rule,
    plain_delta_rule,
)
from llamafactory_sp.attention.recurrent.mamba2 import MambaInputs, fla_mamba2, mamba_ssm_mamba2, plain_mamba2
from llamafactory_sp.attention.recurrent.runs import Runs
from llamafactory_sp.attention.recurrent.shard import RecurrentKernels
from llamafactory_sp.devices.self_check import passing, require_agreement
from llamafactory_sp.distributed.world import World

logger = logging.getLogger(__name__)

_CHECKED_LENGTHS = (8236, 1, 77)
"""The lengths of the self-check's runs. The first ends inside a tile of every kernel, where the others start.

The libraries tune their kernels at the first call and keep the result for all lengths, so one run must be long.
"""


class Mixing(StrEnum):
    """An operation that mixes tokens. Its value is what the log calls it."""

    CONVOLUTION = "the short convolution"
    DELTA_RULE = "the gated delta rule"
    KIMI_DELTA_RULE = "Kimi delta attention"
    MAMBA2 = "Mamba-2's scan"


class RecurrentSpec(NamedTuple):
    """The sizes of a model's recurrent layers. The self-check runs at these sizes."""

    convolution_width: int
    rule: Mixing | None = None
    """The recurrence that follows the convolution, if there is one."""
    heads: int = 1
    groups: int = 1
    key_width: int = 64
    value_width: int = 64

    @property
    def state_size(self) -> int:
        """The values of one run's state."""
        return self.heads * self.key_width * self.value_width

    @property
    def summary_size(self) -> int:
        """The values of one run's summary. Mamba-2's transition only scales, and counts for nothing."""
        transition_size = 0 if self.rule is Mixing.MAMBA2 else self.heads * self.key_width**2
        return transition_size + self.state_size

    @property
    def operations(self) -> list[Mixing]:
        """The operations that need a kernel."""
        return [Mixing.CONVOLUTION, self.rule] if self.rule else [Mixing.CONVOLUTION]


class _Library(NamedTuple):
    name: str
    package: str


_FLA = _Library("flash-linear-attention", "fla-core")
_MAMBA_SSM = _Library("mamba-ssm", "mamba-ssm")
_Kernel = Callable[..., Any]
_FASTEST_FIRST: dict[Mixing, dict[_Kernel, _Library]] = {
    Mixing.CONVOLUTION: {fla_convolution: _FLA},
    Mixing.DELTA_RULE: {fla_delta_rule: _FLA},
    Mixing.KIMI_DELTA_RULE: {fla_kimi_delta_rule: _FLA},
    Mixing.MAMBA2: {mamba_ssm_mamba2: _MAMBA_SSM, fla_mamba2: _FLA},
}
_FIELDS = {
    Mixing.CONVOLUTION: "convolution",
    Mixing.DELTA_RULE: "delta_rule",
    Mixing.KIMI_DELTA_RULE: "delta_rule",
    Mixing.MAMBA2: "mamba2",
}
"""The field of `RecurrentKernels` for each operation."""


def choose_recurrent_kernels(spec: RecurrentSpec | None, heads: HeadSpec, world: World) -> RecurrentKernels:
    """Return the fastest usable kernels for the device and dtype of `heads`. All ranks call this together."""
    if spec is None or heads.capability == (0, 0):  # the libraries need a GPU
        return RecurrentKernels()
    # In float32 the libraries multiply in TF32, which is not exact.
    is_16_bit = heads.dtype in (torch.float16, torch.bfloat16)
    chosen = {}
    slow_operations = []
    for operation in spec.operations:
        kernel = _first_usable(operation, spec, heads, world) if is_16_bit else None
        if kernel is None:
            slow_operations.append(operation)
        else:
            chosen[_FIELDS[operation]] = kernel
    if slow_operations:
        remedy = _remedy(is_16_bit, world)
        logger.warning("Plain torch runs %s, which is slow on a GPU. %s", " and ".join(slow_operations), remedy)
    return RecurrentKernels(**chosen)


def describe_recurrent(kernels: RecurrentKernels, spec: RecurrentSpec) -> str:
    """Return a phrase for the log that says which library runs each operation."""
    phrases = []
    for operation in spec.operations:
        kernel = getattr(kernels, _FIELDS[operation])
        library = _FASTEST_FIRST[operation].get(kernel)
        name = library.name if library else "plain torch"
        phrases.append(f"{operation} by {name}")
    return ", ".join(phrases)


def _first_usable(operation: Mixing, spec: RecurrentSpec, heads: HeadSpec, world: World) -> _Kernel | None:
    checks = {"convolution": _check_convolution, "delta_rule": _check_delta, "mamba2": _check_mamba2}
    for kernel, library in _FASTEST_FIRST[operation].items():
        name = f"{library.name}'s kernel for {operation}"
        check = partial(checks[_FIELDS[operation]], kernel, spec, heads)
        if _is_installed(library, world) and passing({name: check}, world):
            return kernel
    return None


def _remedy(is_16_bit: bool, world: World) -> str:
    if not is_16_bit:
        return "For the fused kernels, set bf16: true."
    if not _is_installed(_FLA, world):
        return 'For the fused kernels, run this on every machine: pip install "fla-core>=0.6.2"'
    return "The warning above says why the fused kernels cannot."


def _is_installed(library: _Library, world: World) -> bool:
    """Return whether every rank has the library."""
    is_installed_here = any(metadata.distributions(name=library.package))
    return all(world.gather(is_installed_here))


def _check_convolution(kernel: _Kernel, spec: RecurrentSpec, heads: HeadSpec) -> None:
    """Check it on the values' channels with a bias, a halo and SiLU, and on the keys' channels with none of them."""
    random = partial(torch.randn, device=heads.device, dtype=heads.dtype)
    runs = Runs(_CHECKED_LENGTHS, heads.device)
    value_channels = spec.heads * spec.value_width
    key_channels = spec.groups * spec.key_width
    for channels, has_extras in ((value_channels, True), (key_channels, False)):
        inputs = ConvolutionInputs(
            tokens=random(sum(runs.lengths), 2 * channels)[:, channels:],  # strided, as a part of a projection is
            filters=random(channels, spec.convolution_width),
            bias=random(channels) if has_extras else None,
            halo=random(len(runs.lengths), spec.convolution_width - 1, channels) if has_extras else None,
        )
        leaves = [tensor for tensor in inputs if tensor is not None and tensor.numel()]
        _compare(kernel, plain_convolution, (inputs, runs, has_extras), leaves, heads.dtype)


def _check_delta(kernel: _Kernel, spec: RecurrentSpec, heads: HeadSpec) -> None:
    """Check it without states, with states in and out, and also with the K more value columns of a summary."""
    runs = Runs(_CHECKED_LENGTHS, heads.device)
    for has_states, more_columns in ((False, 0), (True, 0), (True, spec.key_width)):
        value_dim = spec.value_width + more_columns
        query, key, value, gate = _random_inputs(spec._replace(value_width=value_dim), heads)
        log_decay = -gate
        if spec.rule is Mixing.KIMI_DELTA_RULE:
            # The first channels outlast a tile, and the last forget within a few tokens, as trained ones may.
            log_decay = log_decay[..., None] * torch.logspace(0, 2, spec.key_width, device=heads.device)
        inputs = DeltaInputs(query, key, value, torch.rand_like(gate, dtype=heads.dtype), log_decay)
        initial = None
        leaves = list(inputs)
        if has_states:
            initial = gate.new_empty((len(runs.lengths), spec.heads, spec.key_width, value_dim)).normal_()
            leaves.append(initial)
        _compare(kernel, plain_delta_rule, (inputs, runs, initial), leaves, heads.dtype)


def _check_mamba2(kernel: _Kernel, spec: RecurrentSpec, heads: HeadSpec) -> None:
    query, key, value, step = _random_inputs(spec, heads)
    rate = -0.5 - torch.rand_like(step[:1])
    skip = torch.randn_like(step[:1])
    inputs = MambaInputs(query, key, value, step, rate, skip)
    runs = Runs(_CHECKED_LENGTHS, heads.device)
    _compare(kernel, plain_mamba2, (inputs, runs), inputs, heads.dtype)


def _random_inputs(spec: RecurrentSpec, heads: HeadSpec) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return queries, keys, values, and gates so small that a state outlasts a tile."""
    num_tokens = sum(_CHECKED_LENGTHS)
    random = partial(torch.randn, device=heads.device, dtype=heads.dtype)
    query = random(num_tokens, spec.groups, spec.key_width)
    key = random(num_tokens, spec.groups, spec.key_width)
    gate = 0.02 * torch.rand(num_tokens, spec.heads, device=heads.device)
    value = random(num_tokens, spec.heads, spec.value_width)
    return query, key, value, gate


def _compare(
    kernel: _Kernel, plain_kernel: _Kernel, arguments: Sequence[object], leaves: Sequence[Tensor], dtype: torch.dtype
) -> None:
    """Raise unless two kernels agree in their results, and in the gradients of the `leaves` among their arguments."""
    for tensor in leaves:
        tensor.requires_grad_()
    outputs = _as_tuple(kernel(*arguments))
    plain_outputs = _as_tuple(plain_kernel(*arguments))
    grad_outputs = [torch.randn_like(output) for output in outputs]
    grads = torch.autograd.grad(outputs, leaves, grad_outputs)
    plain_grads = torch.autograd.grad(plain_outputs, leaves, grad_outputs)
    require_agreement([*outputs, *grads], [*plain_outputs, *plain_grads], dtype)


def _as_tuple(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)
