"""What to say when a rank runs out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.shards import Shard
from llamafactory_sp.errors import RankError
from llamafactory_sp.training.setup.layout import Layout


@contextmanager
def advising_on_memory(options: Options, layout: Layout, shards: list[Shard]) -> Iterator[None]:
    """`shards` holds those in work when the error comes."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        held = max((shard.input_ids.shape[1] for shard in shards), default=0)
        when = f"while it held {held:,} tokens" if held else "before it held any tokens"
        advice = [*(_for_activations(options, layout) if held else ()), *_for_weights(options, layout)]
        lines = [f"  {number}. {line}" for number, line in enumerate(advice, 1)]
        opening = f"Rank {layout.world.rank} ran out of memory {when}. Try, in this order:"
        raise RankError("\n".join([opening, *lines])) from None


def _for_activations(options: Options, layout: Layout) -> Iterator[str]:
    """From the cheapest remedy to the dearest."""
    trainer, recomputation = options.trainer, layout.recomputation
    if recomputation.budget and recomputation.budget.bytes:
        yield f"an activation_budget_gib below {recomputation.budget.bytes / 2**30:.3g}, or 0"
    if not layout.arguments.activation_checkpointing:
        yield "disable_gradient_checkpointing: false"
    if trainer.per_device_train_batch_size > 1 and trainer.do_train:
        packs = trainer.per_device_train_batch_size * trainer.gradient_accumulation_steps
        yield f"per_device_train_batch_size: 1 with gradient_accumulation_steps: {packs}"
    if trainer.per_device_eval_batch_size > 1 and trainer.evaluates:
        yield "per_device_eval_batch_size: 1"
    if layout.support.is_shardable:
        if layout.group.dp_size > 1:
            sizes = range(layout.group.size + 1, layout.world.size + 1)
            yield f"sequence_parallel_size: {next(size for size in sizes if layout.world.size % size == 0)}"
        if not layout.tiles_mlp:
            yield "tiled_mlp: true"
    if layout.world.uses_gpu and not recomputation.host:
        yield "use_unsloth_gc: true, which moves checkpoints to host memory"
    if recomputation.keeps_attention:
        yield "keep_attention_results: false"


def _for_weights(options: Options, layout: Layout) -> Iterator[str]:
    if layout.world.size > 1 and not layout.engine.shards_weights:
        yield "DeepSpeed ZeRO-3, or fsdp: true"
    holds_two = options.preference.needs_reference and (
        options.preference.ref_model or options.run.finetuning_type != "lora"
    )
    if options.data.streaming and layout.description.tokenisation.stage.takes_pairs and holds_two:
        yield "streaming: false, which frees the reference model before training"
    if options.run.finetuning_type != "lora":
        yield "finetuning_type: lora"
    yield f"more ranks, or a cutoff_len below {options.data.cutoff_len}"
