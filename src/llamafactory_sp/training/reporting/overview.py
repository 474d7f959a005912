"""The block that opens a run: who trains what, how, and on how much."""

import logging
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from llamafactory_sp.config.options import Options, RunOptions
from llamafactory_sp.config.trainer import TrainerOptions
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.errors import counted
from llamafactory_sp.library.kernels import describe_attention
from llamafactory_sp.models.expert_stacks import whole_shape
from llamafactory_sp.training.setup.arguments import compute_dtype
from llamafactory_sp.training.setup.layout import Layout

logger = logging.getLogger(__name__)


def show_overview(model: nn.Module, fused: Sequence[str], data: PreparedData, options: Options, layout: Layout) -> None:
    """Log the block. All ranks call this together."""
    lines = [
        f"Ranks: {_ranks(layout)}",
        f"Groups: {_groups(layout)}",
        f"Engine: {_engine(options, layout)}",
        *describe_attention(layout.attention, layout.description.config, compute_dtype(options)),
        f"Fused: {', '.join(fused) or 'nothing'}",
        f"Parameters: {_parameters(model, options.run, options.trainer)}",
        *_data(data),
    ]
    if data.train and options.trainer.do_train:
        lines += _steps(data.train, layout)
    logger.info("This run:\n%s", "\n".join(f"  {line}." for line in lines))


def _ranks(layout: Layout) -> str:
    world = layout.world
    devices = world.gather(torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "CPU")
    machines = world.gather(world.local_rank).count(0) or 1
    return f"{world.size} on {counted(machines, 'machine')} ({', '.join(dict.fromkeys(devices))})"


def _groups(layout: Layout) -> str:
    size = layout.group.size
    ulysses_size = layout.group.ulysses_size
    if size == 1 and layout.balancer:
        return "formed anew in each step, to balance the ranks"
    if size == 1:
        return "none, as sequence_parallel_size is 1"
    if ulysses_size == 1:
        mode = "a zigzag ring"
    elif ulysses_size == size:
        mode = "Ulysses"
    else:
        mode = f"Ulysses over {ulysses_size} in a ring of {size // ulysses_size}"
    groups = f"{layout.group.dp_size} of {size} ranks, with {mode}"
    if layout.balancer and layout.group.dp_size > 1:
        return f"{groups}, and other widths where they balance a step"
    return groups


def _engine(options: Options, layout: Layout) -> str:
    if layout.world.size == 1 and not layout.engine.arguments:
        return "one process"
    parts = [layout.engine.name]
    replicas = options.sharding.dp_replicate_size
    if replicas > 1:
        parts.append(f"in {replicas} replicas of {counted(layout.world.size // replicas, 'rank')}")
    if options.sharding.expert_parallel_size > 1:
        parts.append(f"with the experts shared out over {options.sharding.expert_parallel_size} ranks")
    return ", ".join(parts)


def _parameters(model: nn.Module, run: RunOptions, trainer: TrainerOptions) -> str:
    total = sum(map(_size, model.parameters()))
    if not trainer.do_train:
        return f"{total:,}"
    trained = sum(_size(weight) for weight in model.parameters() if weight.requires_grad)
    return f"{trained:,} of {total:,} are trained ({trained / total:.2%}, {run.finetuning_type})"


def count_outside_embeddings(model: nn.Module) -> int:
    """Return the number of parameters that transformers bases `total_flos` on."""
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    return sum(_size(weight) for weight in model.parameters() if id(weight) not in embeddings)


def _size(weight: nn.Parameter) -> int:
    """Return the number of values. ZeRO-3 leaves an empty tensor in a weight's place, and 4 bits pack two to a byte."""
    quantisation = getattr(weight, "quant_state", None)
    if unpacked_shape := getattr(quantisation, "shape", None):
        return int(unpacked_shape.numel())
    return whole_shape(weight).numel()


def _data(data: PreparedData) -> Iterator[str]:
    for purpose, packs in (("Training", data.train), ("Evaluation", data.eval)):
        if isinstance(packs, Packs):
            samples = counted(len(packs.samples.lengths), "sample")
            tokens = packs.samples.lengths.sum()
            yield f"{purpose} data: {samples} in {counted(len(packs), 'pack')}, {tokens:,} tokens"
        elif packs:
            yield f"{purpose} data: a stream"


def _steps(packs: Packs | Stream, layout: Layout) -> Iterator[str]:
    sampler = layout.sampler(packs, "train")
    if isinstance(packs, Stream):
        tokens = f"{packs.next_step_tokens():,} tokens in the first"
    else:
        share_of_epoch = min(sampler.packs_per_step / len(packs), 1)
        tokens = f"{packs.samples.lengths.sum() * share_of_epoch:,.0f} tokens on average"
    factors = f"batch {sampler.batch_size} x accumulation {sampler.accumulation} x {counted(sampler.groups, 'group')}"
    yield f"A step: {counted(sampler.packs_per_step, 'pack')} ({factors}), {tokens}"
    epoch = "" if isinstance(packs, Stream) else f", {sampler.steps_per_epoch:,} to an epoch"
    yield f"Steps: {sampler.total_steps(layout.arguments):,}{epoch}"
