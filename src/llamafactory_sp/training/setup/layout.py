"""How the ranks of a job share the work, and running a model on a shard under that layout."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from llamafactory_sp.attention.micro_batch import AttentionSettings, MicroBatchAttention
from llamafactory_sp.config.options import Options
from llamafactory_sp.data.batching.loader import Order, ShardDataset, ShardLoader
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import StepSampler, training_sampler
from llamafactory_sp.data.batching.shards import Shard, ShardBuilder
from llamafactory_sp.data.storage.folders import is_folder_shared
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.distributed.mesh import CpGroup
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, refuse
from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.bridge import ShardTask
from llamafactory_sp.models.checks.support import Support, check_model
from llamafactory_sp.models.cost import planner_for, ulysses_size
from llamafactory_sp.models.fused.choice import Fused
from llamafactory_sp.models.head import LossRule, TokenScores
from llamafactory_sp.models.loading.description import ModelDescription
from llamafactory_sp.models.memory.recomputation import Recomputation
from llamafactory_sp.training.engines.choice import choose_engine, engine_problems
from llamafactory_sp.training.engines.engine import Engine
from llamafactory_sp.training.setup.arguments import compute_dtype, training_arguments
from llamafactory_sp.training.setup.attention import attention_settings, head_spec
from llamafactory_sp.training.setup.fast_path import fused_work, recomputation_for


@dataclass(frozen=True, kw_only=True)
class Layout:
    description: ModelDescription
    world: World
    group: CpGroup
    engine: Engine
    builder: ShardBuilder
    attention: AttentionSettings
    fused: tuple[Fused, ...]
    recomputation: Recomputation
    support: Support
    loss_rule: LossRule
    tiles_mlp: bool
    shuffles: bool
    arguments: TrainingArguments

    def sampler(self, packs: Packs | Stream, split: str) -> StepSampler:
        """A stream gives its sampler the lengths of one step at a time."""
        args, groups = self.arguments, self.group.dp_size
        lengths = packs.lengths if isinstance(packs, Packs) else np.arange(0)
        if split == "train":
            return training_sampler(lengths, args, groups, shuffles=self.shuffles)
        restarts = list(packs.datasets.values()) if isinstance(packs, Packs) else ()
        return StepSampler(
            lengths=lengths, batch_size=args.per_device_eval_batch_size, groups=groups, restarts=restarts
        )

    def loader(self, packs: Packs | Stream, split: str, *, takes_all: bool = False) -> ShardLoader:
        sampler, group = self.sampler(packs, split), self.group
        if isinstance(packs, Stream):  # to the Trainer, the whole run is one epoch
            whole, order = None, Order(lambda _: packs.micro_batches(), self.arguments.max_steps * sampler.accumulation)
        else:
            sampler = replace(sampler, drop_last=False) if takes_all else sampler
            length = sampler.steps_per_epoch * sampler.accumulation
            whole, order = packs, Order(partial(sampler.micro_batches, group=group.dp_rank), length)
        return ShardLoader(ShardDataset(whole, split, self.builder, group.rank), order, self.arguments)

    def run_model(
        self, model: nn.Module, shard: Shard, *, per_token: bool = False, scores: TokenScores | None = None
    ) -> Tensor:
        attention = MicroBatchAttention(shard.plan, self.group, self.attention)
        with self.recomputation.forward_pass(shard, attention):
            task = ShardTask(shard, attention, per_token=per_token, scores=scores)
            return model(input_ids=shard.input_ids, shard_task=task)


def lay_out(description: ModelDescription, options: Options, world: World, *, saves: bool = True) -> Layout:
    """All ranks call this together. It refuses whatever cannot be done exactly."""
    (config, tokenisation, vocabulary_size), model, parallel = description, options.model, options.parallel
    is_shared = is_folder_shared(options.trainer.folder, world)
    with world.together():
        support = check_model(config, options, vocabulary_size, takes_pairs=tokenisation.stage.takes_pairs)
    with world.together():
        engine = choose_engine(options.trainer, model, world)
        if engine.needs_shared_folder and saves and options.trainer.do_train and not is_shared:
            raise UserError(
                f"{engine.name} checkpoints need an output_dir that all machines share. Choose one, or use DeepSpeed."
            )
        refuse(engine_problems(engine, config, options))
        if options.trainer.bf16:
            engine.add_gradients_in(getattr(torch, options.run.gradient_dtype))
        arguments = training_arguments(options, world, engine, is_shared)
    fused: tuple[Fused, ...] = ()
    loss_rule = LossRule(smoothing=arguments.label_smoothing_factor, is_dft=options.run.use_dft_loss)
    attention, decoder, is_on = AttentionSettings(), decoder_of(config), bool(arguments.activation_checkpointing)
    if support.is_shardable:
        heads = head_spec(decoder, compute_dtype(options), world)
        fused = fused_work(model.fused_kernels, decoder, heads, arguments, world)
        attention = attention_settings(config, options, fused, world)
    ranks_per_machine, planner = max(world.gather(world.local_rank)) + 1, planner_for(config, parallel)
    return Layout(
        description=description,
        world=world,
        group=world.form_groups(parallel.sequence_parallel_size, ulysses_size(config, parallel, ranks_per_machine)),
        engine=engine,
        builder=ShardBuilder(
            planner=planner,
            vision=tokenisation.vision,
            shares_prefixes=support.shares_prefixes,
            counts_missed=bool(support.sharing_notice),
        ),
        attention=attention,
        fused=fused,
        recomputation=recomputation_for(options, config, engine, world, is_on=is_on, is_shardable=support.is_shardable),
        support=support,
        loss_rule=loss_rule,
        tiles_mlp=model.tiled_mlp,
        shuffles=options.shuffles,
        arguments=arguments,
    )


def with_savers(layout: Layout, options: Options) -> Layout:
    """Return the layout for options that differ from its own in the memory savers alone."""
    recomputation = recomputation_for(
        options,
        layout.description.config,
        layout.engine,
        layout.world,
        is_on=bool(layout.arguments.activation_checkpointing),
        is_shardable=layout.support.is_shardable,
    )
    return replace(layout, recomputation=recomputation, tiles_mlp=options.model.tiled_mlp)
