"""The one way in which a model is prepared and run on a shard. Both `train` and `log_probs` go through it."""

import copy
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from llamafactory_sp.attention.micro_batch import AttentionSettings, MicroBatchAttention
from llamafactory_sp.config.options import ModelOptions, ParallelOptions
from llamafactory_sp.data.batching.shards import Shard, ShardBuilder
from llamafactory_sp.data.media.processor import MediaProcessor
from llamafactory_sp.distributed.links import ranks_per_machine
from llamafactory_sp.distributed.mesh import CpGroup
from llamafactory_sp.distributed.world import World
from llamafactory_sp.library.kernels import choose_attention, choose_fused_work
from llamafactory_sp.models.bridge import CROSS_ENTROPY, ShardTask, connect, connect_one_sample_at_a_time
from llamafactory_sp.models.cost import planner_for, ulysses_size
from llamafactory_sp.models.fused.adapted_experts import group_adapted_experts
from llamafactory_sp.models.fused.choice import Fused, fuse_layers
from llamafactory_sp.models.fused.stock_experts import follow_autocast
from llamafactory_sp.models.head import LossRule, SoftTargets, TokenScores
from llamafactory_sp.models.memory.recomputation import Recomputation
from llamafactory_sp.models.support import Support


@dataclass(frozen=True, kw_only=True)
class SequenceParallel:
    """How this rank runs a model: its group, how samples are cut into shards, and the kernels."""

    world: World
    group: CpGroup
    builder: ShardBuilder
    attention: AttentionSettings
    fused: tuple[Fused, ...]
    """The fused work that has passed the self-check."""
    recomputation: Recomputation
    support: Support
    loss_rule: LossRule
    tiles_mlp: bool

    def prepare_model(self, model: PreTrainedModel) -> list[Fused]:
        """Give the model our attention, our loss and the fused work, in place. Return the fused work that it uses."""
        if not self.support.is_shardable:
            group_adapted_experts(model, is_fused=False)
            follow_autocast(model)
            connect_one_sample_at_a_time(model, self.loss_rule)
            return []
        in_use = fuse_layers(model, self.fused)
        follow_autocast(model)
        rule = replace(self.loss_rule, is_fused=Fused.HEAD in in_use)
        connect(model, rule, aux_loss_coef=self.support.aux_loss_coef, tiles_mlp=self.tiles_mlp)
        return in_use

    def run_model(
        self,
        model: nn.Module,
        shard: Shard,
        *,
        per_token: bool = False,
        scores: TokenScores | None = None,
        records: SoftTargets | None = None,
        soft_targets: SoftTargets | None = None,
    ) -> Tensor:
        """Run a prepared model, or a wrapper of it, on this rank's shard. All ranks call this together.

        Return the summed loss of this rank's targets, or with `per_token` the loss of each. The sum is cheaper to
        differentiate, since its gradient is formed while the logits are at hand. To distil, run the teacher with
        `records`, and then the student with the same object as `soft_targets`.
        """
        attention = MicroBatchAttention(shard.plan, self.group, self.attention, shard.ranks)
        task = ShardTask(
            shard, attention, per_token=per_token, scores=scores, records=records, soft_targets=soft_targets
        )
        with self.recomputation.forward_pass(shard, attention):
            return model(input_ids=shard.input_ids, shard_task=task)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Share the process groups and the kernels with a copy of the model, such as a frozen reference."""
        return replace(self, recomputation=copy.deepcopy(self.recomputation, memo))


def set_up_sequence_parallel(
    config: PreTrainedConfig,
    support: Support,
    world: World,
    *,
    parallel_options: ParallelOptions,
    model_options: ModelOptions,
    dtype: torch.dtype,
    recomputation: Recomputation,
    loss_rule: LossRule = CROSS_ENTROPY,
    vision: MediaProcessor | None = None,
    expert_parallel_size: int = 1,
) -> SequenceParallel:
    """Choose and self-check the kernels for `dtype`, and form the groups. All ranks call this together.

    It needs no weights, so `train` can refuse a run before they load.
    """
    fused: tuple[Fused, ...] = ()
    attention = AttentionSettings()
    if support.is_shardable:
        fused = choose_fused_work(config, dtype, world, model_options.fused_kernels, loss_rule.smoothing)
        attention = choose_attention(
            config, dtype, world, fused, flash_attn=model_options.flash_attn, ring_engine=parallel_options.ring_engine
        )
    group = world.form_groups(
        parallel_options.sequence_parallel_size, ulysses_size(config, parallel_options, ranks_per_machine(world))
    )
    planner = planner_for(
        config,
        parallel_options,
        is_shardable=support.is_shardable,
        expert_parallel_size=expert_parallel_size,
        teacher=support.teacher,
    )
    builder = ShardBuilder(
        planner=planner,
        vision=vision,
        shares_prefixes=support.shares_prefixes,
        counts_missed=bool(support.sharing_notice),
    )
    return SequenceParallel(
        world=world,
        group=group,
        builder=builder,
        attention=attention,
        fused=fused,
        recomputation=recomputation,
        support=support,
        loss_rule=loss_rule,
        tiles_mlp=model_options.tiled_mlp,
    )
