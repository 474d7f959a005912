"""Which fused work a run uses, and swapping it into the one model that is trained."""

from collections.abc import Callable, Collection, Iterable, Iterator
from enum import StrEnum
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from llamafactory_sp.attention.kernels.interface import HeadSpec
from llamafactory_sp.attention.merge import check_fused_merge
from llamafactory_sp.attention.recurrent.selection import RecurrentSpec
from llamafactory_sp.devices.self_check import Check, passing
from llamafactory_sp.distributed.world import World
from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.anatomy import is_plain_head, is_transformers_code
from llamafactory_sp.models.fused.activation import check_activation, fused_mlp_forward
from llamafactory_sp.models.fused.adapted_experts import group_adapted_experts
from llamafactory_sp.models.fused.expert_activation import Gate
from llamafactory_sp.models.fused.experts import check_experts, fused_experts_forward
from llamafactory_sp.models.fused.gated_norm import check_gated_norm, fused_gated_norm_forward
from llamafactory_sp.models.fused.hyper_connections import StreamSpec, check_connections, fused_connection_forward
from llamafactory_sp.models.fused.llama4_experts import fused_llama4_forward
from llamafactory_sp.models.fused.norm import check_norm, fused_norm_forward
from llamafactory_sp.models.fused.projection import check_projection, fused_projection_forward
from llamafactory_sp.models.fused.rope import check_rope, fused_attention_forward
from llamafactory_sp.models.fused.squared_relu import check_squared_relu, fused_squared_relu_forward
from llamafactory_sp.models.fused.stock_experts import check_sonic_moe, sonic_moe_forward
from llamafactory_sp.models.head import FUSED_CHUNK_TOKENS, LossRule, check_fused_head


class Fused(StrEnum):
    """The kinds of work that have a fused form. The values are their names in the log."""

    HEAD = "head"
    NORM = "norms"
    GATED_NORM = "gated norms"
    CONNECTIONS = "hyper-connections"
    ROPE = "RoPE"
    ACTIVATION = "activation"
    SQUARED_RELU = "squared ReLU"
    MERGE = "merge"
    PROJECTION = "projections"
    EXPERTS = "experts"
    SONIC_MOE = "experts by SonicMoE"


class Sizes(NamedTuple):
    """The model's own sizes, at which the self-check runs. The first step compiles any other widths and dtypes."""

    heads: HeadSpec
    hidden: int
    vocabulary: int
    is_gelu: bool = False
    rule: LossRule = LossRule()
    recurrence: RecurrentSpec | None = None
    expert_gate: Gate = Gate.SILU
    streams: StreamSpec | None = None


def choose_fused(wanted: Iterable[Fused], sizes: Sizes, world: World) -> tuple[Fused, ...]:
    """Return the wanted kinds of work that pass the self-check. All ranks call this together."""
    heads = sizes.heads
    tokens = FUSED_CHUNK_TOKENS if world.uses_gpu else 24  # a GPU's code is tuned for the first count that it meets

    def hidden() -> Tensor:
        return torch.randn(tokens, sizes.hidden, device=heads.device, dtype=heads.dtype)

    checks: dict[Fused, Check] = {
        Fused.HEAD: lambda: check_fused_head(hidden(), sizes.vocabulary, sizes.rule),
        Fused.NORM: lambda: check_norm(hidden()),
        Fused.GATED_NORM: partial(check_gated_norm, sizes.recurrence, heads, tokens),
        Fused.CONNECTIONS: lambda: check_connections(hidden(), sizes.streams) if sizes.streams else None,
        Fused.ROPE: partial(check_rope, heads, tokens),
        Fused.ACTIVATION: lambda: check_activation(hidden(), sizes.is_gelu),
        Fused.SQUARED_RELU: lambda: check_squared_relu(hidden()),
        Fused.MERGE: partial(check_fused_merge, heads, tokens),
        Fused.PROJECTION: lambda: check_projection(hidden()),
        Fused.EXPERTS: lambda: check_experts(hidden(), sizes.expert_gate),
        Fused.SONIC_MOE: lambda: check_sonic_moe(hidden()),
    }
    by_name = {f"the fused {work}": work for work in wanted}
    named_checks = {name: checks[work] for name, work in by_name.items()}
    return tuple(by_name[name] for name in passing(named_checks, world))


def fuse_layers(model: PreTrainedModel, chosen: Collection[Fused]) -> list[Fused]:
    """Give the model's modules our fused `forward`s, and return the chosen kinds of work that found a use.

    A module keeps its own code if its results differ from ours. It also keeps a `forward` that it was given before.
    """
    # Remote code may take a known name.
    is_known = decoder_of(model.config).is_tested and is_transformers_code(model)
    found = {Fused.MERGE}
    if is_plain_head(model.get_output_embeddings()):
        found.add(Fused.HEAD)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.random.default_generator.manual_seed(0)
        if group_adapted_experts(model, is_fused=Fused.EXPERTS in chosen):
            found.add(Fused.EXPERTS)
        for name, module in model.get_decoder().named_modules():
            for work, find in _finders(name, is_known=is_known):
                if work not in chosen or "forward" in vars(module):
                    continue
                forward = find(module)
                if forward:
                    vars(module)["forward"] = forward
                    found.add(work)
    return [work for work in chosen if work in found]


def _finders(name: str, *, is_known: bool) -> Iterator[tuple[Fused, Callable[..., object]]]:
    """Yield functions that each return a `forward` for the module of this name, or None. The first to fit wins."""
    # Only in a family that we test do we know what reads a norm's result, and how RoPE is called.
    yield Fused.NORM, partial(fused_norm_forward, feeds_projections=is_known and name.endswith(".input_layernorm"))
    yield Fused.ACTIVATION, fused_mlp_forward
    yield Fused.PROJECTION, fused_projection_forward
    yield Fused.SONIC_MOE, sonic_moe_forward
    yield Fused.EXPERTS, fused_experts_forward
    if is_known:
        yield Fused.ROPE, fused_attention_forward
        yield Fused.GATED_NORM, fused_gated_norm_forward
        yield Fused.CONNECTIONS, fused_connection_forward
        yield Fused.SQUARED_RELU, fused_squared_relu_forward
        yield Fused.EXPERTS, fused_llama4_forward
