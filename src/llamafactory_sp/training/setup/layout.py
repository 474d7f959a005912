"""How the ranks of a run share its work: the engine, the groups, and which packs go to which group."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from transformers import TrainingArguments

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.batching.dealer import Dealer
from llamafactory_sp.data.batching.loader import Order, ShardDataset, ShardLoader, requests_of
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import StepSampler, training_sampler
from llamafactory_sp.data.storage.folders import is_folder_shared
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, refuse
from llamafactory_sp.library.sequence_parallel import SequenceParallel, set_up_sequence_parallel
from llamafactory_sp.models.checks.support import check_model
from llamafactory_sp.models.checks.teacher import with_teacher
from llamafactory_sp.models.head import LossRule
from llamafactory_sp.models.loading.description import ModelDescription
from llamafactory_sp.sharding.balancing import Balancer
from llamafactory_sp.training.engines.choice import choose_engine, engine_problems
from llamafactory_sp.training.engines.engine import Engine
from llamafactory_sp.training.setup.arguments import compute_dtype, training_arguments
from llamafactory_sp.training.setup.balancing import set_up_balancing
from llamafactory_sp.training.setup.recomputation import recomputation_for


@dataclass(frozen=True, kw_only=True)
class Layout(SequenceParallel):
    """The library's `SequenceParallel`, with what only a run of `train` has."""

    description: ModelDescription
    engine: Engine
    shuffles: bool
    arguments: TrainingArguments
    balancer: Balancer | None
    """It is None if the groups are fixed."""

    @property
    def dealer(self) -> Dealer:
        return Dealer(builder=self.builder, balancer=self.balancer)

    def sampler(self, packs: Packs | Stream, split: str) -> StepSampler:
        """Return what deals the packs of a split out to the groups."""
        num_groups = self.group.dp_size
        if isinstance(packs, Packs):
            lengths = packs.lengths
            restarts = list(packs.datasets.values())
        else:  # a stream gives its sampler the lengths of one step at a time
            lengths = np.arange(0)
            restarts = []
        if split == "train":
            return training_sampler(lengths, self.arguments, num_groups, shuffles=self.shuffles)
        batch_size = self.arguments.per_device_eval_batch_size
        return StepSampler(lengths=lengths, batch_size=batch_size, groups=num_groups, restarts=restarts)

    def loader(self, packs: Packs | Stream, split: str, *, takes_all: bool = False) -> ShardLoader:
        """Return the loader of this rank's shards. `takes_all` keeps a last step that is not full."""
        sampler = self.sampler(packs, split)
        rank = self.world.rank
        if isinstance(packs, Stream):  # the whole run counts as one epoch, and starts at the right place by itself
            dataset = ShardDataset(None, split, self.builder, rank)
            order = Order(lambda _: packs.micro_batches(), self.arguments.max_steps * sampler.accumulation)
            return ShardLoader(dataset, order, self.arguments)
        if takes_all:
            sampler = replace(sampler, drop_last=False)
        dataset = ShardDataset(packs, split, self.builder, rank)
        num_micro_batches = sampler.steps_per_epoch * sampler.accumulation
        order = Order(partial(requests_of, packs, sampler, self.dealer, rank), num_micro_batches)
        return ShardLoader(dataset, order, self.arguments)


def lay_out(description: ModelDescription, options: Options, world: World, *, saves: bool = True) -> Layout:
    """Choose the engine, the kernels and the groups, and refuse what cannot be exact. All ranks call this together."""
    config = description.config
    tokenisation = description.tokenisation
    is_shared = is_folder_shared(options.trainer.folder, world)
    with world.together():
        support = check_model(config, options, description.vocabulary_size, takes_pairs=tokenisation.stage.takes_pairs)
        support = with_teacher(support, options)
    with world.together():
        engine = choose_engine(options, world)
        if engine.needs_shared_folder and saves and options.trainer.do_train and not is_shared:
            raise UserError(
                f"{engine.name} checkpoints need an output_dir that all machines share. Choose one, or use DeepSpeed."
            )
        refuse(engine_problems(engine, config, options, support.teacher))
        if options.trainer.bf16:
            engine.add_gradients_in(getattr(torch, options.run.gradient_dtype))
        arguments = training_arguments(options, world, engine, is_shared)

    recomputation = recomputation_for(
        options,
        config,
        engine,
        world,
        is_on=bool(arguments.activation_checkpointing),
        is_shardable=support.is_shardable,
    )
    parallel = set_up_sequence_parallel(
        config,
        support,
        world,
        parallel_options=options.parallel,
        model_options=options.model,
        dtype=compute_dtype(options),
        recomputation=recomputation,
        loss_rule=LossRule(smoothing=arguments.label_smoothing_factor, is_dft=options.run.use_dft_loss),
        vision=tokenisation.vision,
        expert_parallel_size=options.sharding.expert_parallel_size,
    )
    parallel, balancer = set_up_balancing(
        parallel,
        config,
        options.parallel,
        compute_dtype(options),
        is_deterministic=arguments.full_determinism,
        expert_parallel_size=options.sharding.expert_parallel_size,
    )
    return Layout(
        **vars(parallel),
        description=description,
        engine=engine,
        shuffles=options.shuffles,
        arguments=arguments,
        balancer=balancer,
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
