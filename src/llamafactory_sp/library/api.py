"""`parallelize` and `log_probs`: sequence parallelism for a program with a training loop of its own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from llamafactory_sp.config.options import ModelOptions, ParallelOptions
from llamafactory_sp.config.parsing import read_options
from llamafactory_sp.data.batching.shards import agree_on_shards
from llamafactory_sp.distributed.joining import adopt_world
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.library.gathering import gather_log_probs
from llamafactory_sp.library.inputs import read_samples
from llamafactory_sp.library.kernels import choose_attention
from llamafactory_sp.library.loaded_model import (
    check_shardable,
    compute_dtype_of,
    device_of,
    device_to_prepare_for,
    transformers_model_in,
)
from llamafactory_sp.library.sequence_parallel import SequenceParallel, set_up_sequence_parallel
from llamafactory_sp.models.checks.support import sharing_obstacle
from llamafactory_sp.models.memory.recomputation import Recomputation
from llamafactory_sp.models.parts import indexers_of

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_ATTRIBUTE = "_llamafactory_sp"
_COMPUTE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass
class _Prepared:
    """What `parallelize` leaves on a model."""

    by_dtype: dict[torch.dtype, SequenceParallel]
    """An entry for each dtype that the model has computed in. They differ only in their attention kernels."""
    flash_attn: str
    """The caller's preference of kernel, kept for choosing again in another dtype."""


def parallelize(
    model: ModuleT,
    *,
    sequence_parallel_size: int | None = None,
    sequence_parallel_mode: Literal["zigzag-ring", "ulysses", "hybrid"] = "zigzag-ring",
    ulysses_size: int | None = None,
    dtype: torch.dtype | None = None,
    flash_attn: str = "auto",
    fused_kernels: bool | Literal["auto"] = "auto",
) -> ModuleT:
    """Prepare a transformers or PEFT model for `log_probs`, in place, and return it.

    Its weights and their names stay as they are, and its ordinary `forward` and `generate` still work. Every rank of
    the default process group calls this with the same arguments. Without a process group, this process works alone.

    Each `sequence_parallel_size` consecutive ranks form a group, which splits the tokens of the same samples between
    its ranks. By default all ranks form one group.

    Fast kernels are used only after a self-check on the device, which runs in `dtype`. Give it if float32 weights will
    compute in 16 bits, as under autocast. The other arguments mean what the options of the same names mean to the
    `train` command. Mistakes raise `UserError` on all ranks.
    """
    world = adopt_world()
    given = {
        "sequence_parallel_size": world.size if sequence_parallel_size is None else sequence_parallel_size,
        "sequence_parallel_mode": sequence_parallel_mode,
        "ulysses_size": ulysses_size,
        "flash_attn": flash_attn,
        "fused_kernels": fused_kernels,
    }
    with world.together():  # a UserError on any rank is raised on all of them
        parallel_options, model_options = _read_options(given, world)
        base = transformers_model_in(model)  # without its wrappers
        if _ATTRIBUTE in vars(base):
            raise UserError("The model is parallelized already, or is a copy of one that was. Call parallelize once.")
        support = check_shardable(base)
        device = device_to_prepare_for(base)
        if dtype is None:
            dtype = compute_dtype_of(base, device)
        if dtype not in _COMPUTE_DTYPES:
            raise UserError(f"The model cannot compute in {dtype!r}. Use torch.bfloat16, float16 or float32.")
    by_rank = world.gather((parallel_options, model_options, dtype, device.type, base.config.model_type))
    if any(theirs != by_rank[0] for theirs in by_rank):
        raise UserError("The ranks called parallelize with different models or arguments. Give all of them the same.")

    world = replace(world, uses_gpu=device.type == "cuda", local_rank=device.index or 0)
    with _as_outside_a_pass(device):
        parallel = set_up_sequence_parallel(
            base.config,
            support,
            world,
            parallel_options=parallel_options,
            model_options=model_options,
            dtype=dtype,
            # If the program turns activation checkpointing on, keep attention's results rather than compute them again.
            recomputation=Recomputation(keeps_attention=True, host=None, budget=None),
        )
        parallel.prepare_model(base)
    for indexer in indexers_of(base).values():
        indexer.requires_grad_(False)  # the loss gives it no gradient, and DDP would wait for one
    vars(base)[_ATTRIBUTE] = _Prepared({dtype: parallel}, model_options.flash_attn)
    return model


def log_probs(model: nn.Module, samples: Sequence[Mapping[str, Any]]) -> list[Tensor]:
    """Return, for each sample, a 1-D float32 tensor with the log-probability of each of its labelled tokens.

    `model` is a parallelized model, or its DDP or FSDP2 wrapper. A sample has `input_ids` and `labels` of one length.
    As in transformers, labels are not shifted, -100 marks a token without one, and the first token's is ignored.

    Every rank calls this together. The ranks of a group pass the same samples and get the same values. Each computes
    only its part of the tokens. A prefix that several samples have in common is computed once, if the model allows
    that and it saves time.

    The values are differentiable. After the wrapper has averaged the gradients, a loss on them has the gradient that
    it would have on one device. With several groups, that loss is the mean of the groups' losses.
    """
    base = transformers_model_in(model)
    parallel = _parallel_for_this_call(base)
    world = parallel.world
    own_samples = read_samples(samples, base.config, world, parallel.group.size)

    longest = max(len(sample.input_ids) for sample in own_samples)
    can_share_prefixes = not sharing_obstacle(base.config, longest)
    builder = replace(parallel.builder, shares_prefixes=can_share_prefixes)
    shard = builder.build(own_samples, parallel.group.rank)
    (shard,) = agree_on_shards([shard], world)
    parallel.recomputation.connect(base)  # the program may have turned activation checkpointing on at any time
    losses = parallel.run_model(model, shard.to(world.device), per_token=True)
    return gather_log_probs(losses.float(), shard, own_samples, parallel.group)


def _read_options(given: Mapping[str, object], world: World) -> tuple[ParallelOptions, ModelOptions]:
    """Parse the arguments of `parallelize` as options of `train`, and check the sizes against the number of ranks."""
    options = read_options({name: value for name, value in given.items() if value is not None})
    parallel = options.parallel
    size = parallel.sequence_parallel_size
    if world.size % size:
        raise UserError(f"sequence_parallel_size={size} does not divide the number of ranks, which is {world.size}.")
    if parallel.ulysses_size and parallel.sequence_parallel_mode != "hybrid":
        raise UserError('ulysses_size needs sequence_parallel_mode="hybrid".')
    if parallel.ulysses_size and size % parallel.ulysses_size:
        raise UserError(f"ulysses_size={parallel.ulysses_size} does not divide sequence_parallel_size={size}.")
    return parallel, options.model


def _parallel_for_this_call(model: PreTrainedModel) -> SequenceParallel:
    """Return how to run the model, with attention kernels that have passed the self-check in its present dtype."""
    prepared: _Prepared | None = vars(model).get(_ATTRIBUTE)
    if prepared is None:
        raise UserError("The model is not prepared for log_probs. Call llamafactory_sp.parallelize(model) first.")
    first = next(iter(prepared.by_dtype.values()))  # the one that `parallelize` made
    world = first.world
    with world.together():
        if device_of(model) != world.device:
            raise UserError(
                f"The model is on {device_of(model)}, but was parallelized for {world.device}. "
                "Select this rank's GPU and move the model there before calling parallelize."
            )
    dtype = compute_dtype_of(model, world.device)
    if dtype not in prepared.by_dtype:
        with _as_outside_a_pass(world.device):
            attention = choose_attention(model.config, dtype, world, first.fused, flash_attn=prepared.flash_attn)
        prepared.by_dtype[dtype] = replace(first, attention=attention)
    return prepared.by_dtype[dtype]


@contextmanager
def _as_outside_a_pass(device: torch.device) -> Iterator[None]:
    """Suspend the caller's inference mode and autocast. The kernels' self-checks need autograd and set dtypes."""
    with ExitStack() as modes:
        if torch.is_inference_mode_enabled():  # leaving it also resets autograd's other settings
            modes.enter_context(torch.inference_mode(False))
        modes.enter_context(torch.autocast(device.type, enabled=False))
        yield
