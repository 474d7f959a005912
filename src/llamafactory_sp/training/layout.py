"""How the ranks of a job share the work, and running a model on a shard under that layout."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from llamafactory_sp.attention.micro_batch import AttentionSettings, MicroBatchAttention
from llamafactory_sp.config.options import Options
from llamafactory_sp.data.batches import ShardDataset, ShardLoader
from llamafactory_sp.data.packing import Packs
from llamafactory_sp.data.sampler import StepSampler
from llamafactory_sp.data.shards import Shard, ShardBuilder
from llamafactory_sp.errors import refuse
from llamafactory_sp.models.bridge import ShardTask
from llamafactory_sp.models.cost import planner_for, ulysses_size
from llamafactory_sp.models.fused.choice import Fused
from llamafactory_sp.models.recomputation import Recomputation
from llamafactory_sp.models.support import check_model
from llamafactory_sp.sharding.world import Group, World
from llamafactory_sp.training.arguments import training_arguments
from llamafactory_sp.training.engines.choice import Engine, choose_engine, engine_problems
from llamafactory_sp.training.fast_path import attention_settings, fused_work, recomputation_for
from llamafactory_sp.training.output_folder import is_folder_shared, output_folder
from llamafactory_sp.training.preparation import ModelDescription


@dataclass(frozen=True, kw_only=True)
class Layout:
    world: World
    group: Group
    engine: Engine
    builder: ShardBuilder
    attention: AttentionSettings
    fused: tuple[Fused, ...]
    recomputation: Recomputation
    is_shardable: bool
    arguments: Any
    """The Trainer's."""

    def loader(self, packs: Packs, split: str, sampler: StepSampler) -> ShardLoader:
        args = self.arguments
        worker_settings = {
            "num_workers": args.dataloader_num_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
            "persistent_workers": args.dataloader_persistent_workers and args.dataloader_num_workers > 0,
            "pin_memory": args.dataloader_pin_memory,
        }
        return ShardLoader(
            ShardDataset(packs, split, self.builder, self.group.rank), sampler, self.group, worker_settings
        )

    def run_model(self, model: nn.Module, shard: Shard, *, per_token: bool = False) -> Tensor:
        attention = MicroBatchAttention(shard["plan"], self.group, self.attention)
        with self.recomputation.forward_pass(shard, attention):
            return model(input_ids=shard["input_ids"], shard_task=ShardTask(shard, attention, per_token=per_token))


def lay_out(description: ModelDescription, options: Options, world: World, *, saves: bool = True) -> Layout:
    """All ranks call this together. It refuses whatever cannot be done exactly."""
    config, parallel = description.config, options.parallel
    is_shared = is_folder_shared(output_folder(options), world)
    with world.together():
        support = check_model(config, options, description.vocabulary_size)
    with world.together():
        engine = choose_engine(options, world)
        refuse(engine_problems(engine, config, options, is_shared or not saves))
        arguments = training_arguments(options, world, engine, is_shared)
    fused: tuple[Fused, ...] = ()
    attention = AttentionSettings()
    if support.is_shardable:
        fused = fused_work(options, arguments, config, world)
        attention = attention_settings(options, config, fused, world)
    ranks_per_machine = max(world.gather(world.local_rank)) + 1
    planner, vision = planner_for(config, parallel), description.tokenisation.vision
    return Layout(
        world=world,
        group=world.form_groups(parallel.sequence_parallel_size, ulysses_size(config, parallel, ranks_per_machine)),
        engine=engine,
        builder=ShardBuilder(planner=planner, vision=vision, shares_prompts=support.shares_prompts),
        attention=attention,
        fused=fused,
        recomputation=recomputation_for(options, arguments, config, engine, world, is_shardable=support.is_shardable),
        is_shardable=support.is_shardable,
        arguments=arguments,
    )
