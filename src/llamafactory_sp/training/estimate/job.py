"""A job is what gets estimated: the options, a model, its data and a cluster."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from transformers import PreTrainedConfig

from llamafactory_sp.config.options import SECTIONS, LoraOptions, Options
from llamafactory_sp.devices.hardware import CPU, Card, Cluster
from llamafactory_sp.models.checks.teacher import teacher_options
from llamafactory_sp.models.cost import balancer_for, planner_for, rings_for
from llamafactory_sp.models.loading.pretrained import load_config
from llamafactory_sp.models.memory.tiled_mlp import GPU_TILE_TOKENS, TILE_TOKENS
from llamafactory_sp.models.support import Support
from llamafactory_sp.training.engines.deepspeed import read_deepspeed_config
from llamafactory_sp.training.engines.expert_parallel import ExpertSharing
from llamafactory_sp.training.estimate.layers import Attention
from llamafactory_sp.training.estimate.load import PartLoad
from llamafactory_sp.training.estimate.skeleton import Skeleton, Vocabulary, skeleton_of
from llamafactory_sp.training.estimate.workload import Batching, Workload
from llamafactory_sp.training.setup.arguments import compute_dtype
from llamafactory_sp.training.setup.recomputation import can_find_budget
from llamafactory_sp.training.stages import STAGES

FLOAT32_BYTES = 4
EXPERT_LOAD_ALLOWANCE = 1.5
"""Under expert parallelism, memory is counted for a rank whose experts get this many times the mean load."""
_MAX_FLASH_HEAD_DIM = 256
Changes = Mapping[str, object]
"""Options by name, as a config would hold them."""


def as_yaml(changes: Changes) -> list[str]:
    """Return the changes as the lines of a config."""
    return [f"{name}: {value if isinstance(value, str) else json.dumps(value)}" for name, value in changes.items()]


def with_changes(options: Options, changes: Changes) -> Options:
    """Return the options as if the user had also written these."""
    parts: dict[str, Any] = {}
    for name in (*SECTIONS, "trainer"):
        part = getattr(options, name)
        own = {option: value for option, value in changes.items() if option in vars(part)}
        if own:
            parts[name] = replace(part, **own)
    return replace(options, **parts, given=options.given | changes.keys())


class Types(NamedTuple):
    """The bytes of one value, in each of a run's dtypes."""

    compute: int
    trained: int
    """The bytes of a trained weight as it loads."""
    frozen: int
    """The bytes of a frozen weight as it loads."""
    has_autocast_copies: bool
    """Whether weights reach the layers in float32, so that each product downcasts its inputs."""

    @property
    def gradient(self) -> int:
        """The bytes of a weight's gradient as autograd gives it."""
        return self.trained if self.has_autocast_copies else self.compute


@dataclass(frozen=True, kw_only=True)
class Job:
    options: Options
    model: Skeleton
    workload: Workload
    cluster: Cluster
    support: Support
    reference: Skeleton | None = None
    """The reference model of preference training, if the loss needs one."""
    teacher: Skeleton | None = None
    expert_load: float = EXPERT_LOAD_ALLOWANCE

    @classmethod
    def of(
        cls,
        options: Options,
        config: PreTrainedConfig,
        vocabulary: Vocabulary,
        support: Support,
        workload: Workload,
        cluster: Cluster,
    ) -> Self:
        """Build the model without weights, to learn its sizes."""
        model = skeleton_of(config, options, vocabulary, with_indexers=support.unfreezes_indexers)
        reference = None
        if STAGES[options.run.stage].takes_pairs and options.preference.needs_reference:
            name = options.preference.ref_model
            reference = _reference_model(name, options) if name else model
        teacher = None
        if support.teacher:
            teacher = skeleton_of(support.teacher.config, teacher_options(options), Vocabulary(), is_frozen=True)
        return cls(
            options=options,
            model=model,
            workload=workload,
            cluster=cluster,
            support=support,
            reference=reference,
            teacher=teacher,
        )

    @cached_property
    def teacher_job(self) -> "Job | None":
        """The job with the teacher in the model's place, from which the sizes and times of its pass follow."""
        if self.teacher is None:
            return None
        changes: dict[str, object] = {
            "tiled_mlp": self.options.model.tiled_mlp and self.teacher.has_mlps,
            "ulysses_size": self.batching.rings.ulysses_size,
        }
        if self.teacher.quantised_bytes:  # it stays whole
            changes |= {"fsdp": False, "deepspeed": None, "expert_parallel_size": 1, "dp_replicate_size": 1}
        options = with_changes(teacher_options(self.options), changes)
        return replace(self, options=options, model=self.teacher, teacher=None)

    @property
    def expert_sharing(self) -> ExpertSharing:
        """What decides how many ranks can share the experts of the models that are sharded."""
        models = [self.model]
        if self.teacher and not self.teacher.quantised_bytes:
            models.append(self.teacher)
        return ExpertSharing.together([model.expert_sharing for model in models])

    def changed(self, changes: Changes) -> Self:
        """Return the job with other options. The model is not built again, so they must not change its weights."""
        return replace(self, options=with_changes(self.options, changes))

    def peak_flops(self, card: Card) -> float:
        """Return the data sheet's operations a second in the compute type."""
        if self.types.compute != FLOAT32_BYTES:
            return 1e12 * card.tflops
        if self.options.trainer.tf32:
            return 1e12 * card.tflops / 2
        return 1e12 * card.float32_tflops

    @property
    def holds_reference(self) -> bool:
        """Whether a second model stays on the cards. Only a stream needs that, and LoRA is mostly its own reference."""
        options = self.options
        if self.reference is None or not options.data.streaming:
            return False
        if options.preference.ref_model or options.run.finetuning_type != "lora":
            return True
        is_zero3 = self.deepspeed and self.deepspeed.get("zero_optimization", {}).get("stage") == 3
        shards_weights = options.trainer.fsdp or is_zero3
        return bool(options.lora.continued_adapter and shards_weights)

    @property
    def is_shardable(self) -> bool:
        return self.support.is_shardable

    @property
    def can_tile(self) -> bool:
        return self.is_shardable and self.model.has_mlps and not self.support.aux_loss_coef

    @property
    def uses_gpu(self) -> bool:
        return self.cluster.card.name != CPU.name and not self.options.trainer.use_cpu

    @cached_property
    def is_fused(self) -> bool:
        choice = self.options.model.fused_kernels
        return self.is_shardable and (choice == "true" or (choice == "auto" and self.uses_gpu))

    @cached_property
    def deepspeed(self) -> dict[str, Any] | None:
        return read_deepspeed_config(self.options.trainer.deepspeed)

    @cached_property
    def types(self) -> Types:
        """The dtypes as `assemble_model` chooses them."""
        options = self.options
        dtype = compute_dtype(options)
        compute = dtype.itemsize
        trained = compute if options.run.pure_bf16 or self.deepspeed else FLOAT32_BYTES
        method = options.run.finetuning_type
        freezes_in_compute_dtype = method == "lora" or (method == "freeze" and self.model.config.dtype == dtype)
        frozen = compute if freezes_in_compute_dtype else trained
        return Types(compute, trained, frozen, has_autocast_copies=trained != compute and not options.trainer.fsdp)

    @cached_property
    def batching(self) -> Batching:
        config = self.model.config
        parallel = self.options.parallel
        dtype = compute_dtype(self.options)
        expert_size = self.expert_parallel_size
        teacher = self.support.teacher
        return Batching(
            planner=planner_for(
                config, parallel, is_shardable=self.is_shardable, expert_parallel_size=expert_size, teacher=teacher
            ),
            batch_size=self.options.trainer.per_device_train_batch_size,
            accumulation=self.options.trainer.gradient_accumulation_steps,
            groups=self.cluster.ranks // parallel.sequence_parallel_size,
            rings=rings_for(
                config,
                parallel,
                self.cluster,
                dtype,
                is_shardable=self.is_shardable,
                expert_parallel_size=expert_size,
                teacher=teacher,
            ),
            balancer=balancer_for(
                config, parallel, self.support, self.cluster, dtype, expert_parallel_size=expert_size
            ),
        )

    @property
    def expert_parallel_size(self) -> int:
        return self.options.sharding.expert_parallel_size

    @property
    def replica_ranks(self) -> int:
        """The ranks that an engine shards over. Only under hybrid sharding are they fewer than all."""
        return self.cluster.ranks // self.options.sharding.dp_replicate_size

    def with_even_experts(self) -> Self:
        """Return the job at its best, when the experts of all ranks get equally many tokens."""
        return replace(self, expert_load=1)

    @property
    def packs_per_step(self) -> int:
        return self.batching.batch_size * self.batching.accumulation * self.batching.groups

    def ulysses_size(self, part: PartLoad) -> int:
        """Return how many ranks trade heads for the split samples of a part."""
        return part.ulysses_size or self.batching.rings.ulysses_size

    def ring_size(self, part: PartLoad) -> int:
        return part.ranks // self.ulysses_size(part)

    def ring_steps(self, attention: Attention, part: PartLoad) -> int:
        """Return how many other ranks' keys visit a rank. Under a window only the neighbours within its reach do."""
        if not part.ring_tokens:
            return 0
        if not attention.window:
            return self.ring_size(part) - 1
        chunks_reached = math.ceil(2 * attention.window / (self.ulysses_size(part) * part.ring_tokens))
        return min(self.ring_size(part) - 1, 2 * chunks_reached)

    def repeats_kv_heads(self, attention: Attention) -> bool:
        """Whether torch's memory-efficient kernel runs, which alone takes large heads and float32 on a GPU."""
        return self.uses_gpu and (attention.head_dim > _MAX_FLASH_HEAD_DIM or self.types.compute == FLOAT32_BYTES)

    def tiles(self, tokens: int) -> int:
        """Return in how many tiles an MLP takes a shard."""
        if not self.options.model.tiled_mlp:
            return 1
        tile_tokens = GPU_TILE_TOKENS if self.uses_gpu else TILE_TOKENS
        return max(math.ceil(tokens / tile_tokens), 1)

    @property
    def uses_autocast(self) -> bool:
        trainer = self.options.trainer
        return (trainer.bf16 or trainer.fp16) and not self.deepspeed

    @property
    def has_autocast(self) -> bool:
        """Whether the layers run under autocast. FSDP2 hands them their weights in 16 bits instead."""
        return self.uses_autocast and not self.options.trainer.fsdp

    @property
    def checkpoints(self) -> bool:
        """Whether activation checkpointing is on."""
        return (
            bool(self.options.trainer.activation_checkpointing) or not self.options.model.disable_gradient_checkpointing
        )

    @property
    def finds_budget(self) -> bool:
        """Whether the run measures its free memory, and takes that as its activation budget."""
        is_left_to_run = self.uses_gpu and self.is_shardable and self.options.model.activation_budget_gib is None
        return is_left_to_run and self.checkpoints and can_find_budget(self.options, self.model.config)

    @property
    def checkpointing_settings(self) -> Mapping[str, Any]:
        settings = self.options.trainer.activation_checkpointing_kwargs
        return settings if isinstance(settings, dict) else {}

    @cached_property
    def offloads_checkpoints(self) -> bool:
        return self.uses_gpu and bool(self.options.model.use_unsloth_gc or self.checkpointing_settings.get("offload"))


def _reference_model(name: str, options: Options) -> Skeleton:
    model = replace(options.model, model_name_or_path=name, model_revision="main")
    config = load_config(model, (), options.data.cutoff_len)
    return skeleton_of(config, replace(options, model=model, lora=LoraOptions()), Vocabulary(), is_frozen=True)
