"""What is estimated: options, a model, its data and a cluster."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from transformers import PreTrainedConfig

from llamafactory_sp.config.options import SECTIONS, LoraOptions, Options
from llamafactory_sp.models.cost import planner_for, ulysses_size
from llamafactory_sp.models.loading import load_config
from llamafactory_sp.models.support import Support
from llamafactory_sp.models.tiled_mlp import GPU_TILE_TOKENS, TILE_TOKENS
from llamafactory_sp.training.engines.deepspeed import read_deepspeed_config
from llamafactory_sp.training.planning.hardware import CPU, Card, Cluster
from llamafactory_sp.training.planning.skeleton import Attention, Skeleton, Vocabulary, skeleton_of
from llamafactory_sp.training.planning.workload import Batching, Load, Workload
from llamafactory_sp.training.setup.arguments import compute_dtype
from llamafactory_sp.training.setup.fast_path import can_find_budget
from llamafactory_sp.training.stages import STAGES

WIDE = 4
_WIDEST_FLASH_HEAD = 256
Changes = Mapping[str, object]
"""Options by name, as a config would hold them."""


def as_yaml(changes: Changes) -> list[str]:
    """One line for each option."""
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
    """Bytes a value."""

    compute: int
    trained: int
    frozen: int
    """These two are the weights as they load."""
    has_autocast_copies: bool
    """Whether weights reach the layers as they loaded, and each product narrows its inputs."""


@dataclass(frozen=True, kw_only=True)
class Job:
    options: Options
    model: Skeleton
    workload: Workload
    cluster: Cluster
    support: Support
    reference: Skeleton | None = None
    """The reference model of preference training, if the loss needs one."""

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
        model = skeleton_of(config, options, vocabulary)
        reference = None
        if STAGES[options.run.stage].takes_pairs and options.preference.needs_reference:
            name = options.preference.ref_model
            reference = _other_model(name, options) if name else model
        return cls(
            options=options, model=model, workload=workload, cluster=cluster, support=support, reference=reference
        )

    def changed(self, changes: Changes) -> Self:
        return replace(self, options=with_changes(self.options, changes))

    def peak_flops(self, card: Card) -> float:
        """Return the data sheet's operations a second in the compute type."""
        if self.types.compute != WIDE:
            return 1e12 * card.tflops
        return 1e12 * (card.tflops / 2 if self.options.trainer.tf32 else card.float32_tflops)

    @property
    def holds_reference(self) -> bool:
        """Whether a second model stays on the cards. Only a stream needs that, and LoRA is mostly its own reference."""
        options = self.options
        is_second_model = bool(options.preference.ref_model) or options.run.finetuning_type != "lora"
        shards_weights = options.trainer.fsdp or (self.deepspeed or {}).get("zero_optimization", {}).get("stage") == 3
        is_second_model |= bool(options.lora.continued_adapter and shards_weights)
        return self.reference is not None and options.data.streaming and is_second_model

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
        """As `assemble_model` chooses them."""
        options, dtype = self.options, compute_dtype(self.options)
        narrow, method = dtype.itemsize, options.run.finetuning_type
        trained = narrow if options.run.pure_bf16 or self.deepspeed else WIDE
        frozen = narrow if method == "lora" or (method == "freeze" and self.model.config.dtype == dtype) else trained
        return Types(narrow, trained, frozen, has_autocast_copies=trained != narrow and not options.trainer.fsdp)

    @cached_property
    def batching(self) -> Batching:
        trainer, parallel = self.options.trainer, self.options.parallel
        sizes = trainer.per_device_train_batch_size, trainer.gradient_accumulation_steps
        groups = self.cluster.ranks // parallel.sequence_parallel_size
        return Batching(planner_for(self.model.config, parallel), *sizes, groups)

    @property
    def packs_per_step(self) -> int:
        return self.batching.batch_size * self.batching.accumulation * self.batching.groups

    @cached_property
    def ulysses_size(self) -> int:
        return ulysses_size(self.model.config, self.options.parallel, self.cluster.local_ranks)

    @property
    def ring_size(self) -> int:
        return self.options.parallel.sequence_parallel_size // self.ulysses_size

    def ring_steps(self, attention: Attention, load: Load) -> int:
        """Return how many other ranks' keys visit a rank. Under a window only the neighbours within its reach do."""
        if not load.ring_tokens:
            return 0
        if not attention.window:
            return self.ring_size - 1
        chunks_reached = -(-2 * attention.window // (self.ulysses_size * load.ring_tokens))
        return min(self.ring_size - 1, 2 * chunks_reached)

    def repeats_kv_heads(self, attention: Attention) -> bool:
        """Whether torch's memory-efficient kernel runs, which alone takes wide heads and float32 on a GPU."""
        return self.uses_gpu and (attention.head_dim > _WIDEST_FLASH_HEAD or self.types.compute == WIDE)

    def tiles(self, tokens: int) -> int:
        """Return in how many tiles an MLP takes a shard."""
        if not self.options.model.tiled_mlp:
            return 1
        return max(-(-tokens // (GPU_TILE_TOKENS if self.uses_gpu else TILE_TOKENS)), 1)

    @property
    def uses_autocast(self) -> bool:
        trainer = self.options.trainer
        return (trainer.bf16 or trainer.fp16) and not self.deepspeed

    @property
    def checkpoints(self) -> bool:
        return (
            bool(self.options.trainer.activation_checkpointing) or not self.options.model.disable_gradient_checkpointing
        )

    @property
    def finds_budget(self) -> bool:
        is_open = self.uses_gpu and self.is_shardable and self.options.model.activation_budget_gib is None
        return is_open and self.checkpoints and can_find_budget(self.options, self.model.config)

    @property
    def checkpointing_settings(self) -> Mapping[str, Any]:
        settings = self.options.trainer.activation_checkpointing_kwargs
        return settings if isinstance(settings, dict) else {}

    @cached_property
    def offloads_checkpoints(self) -> bool:
        return self.uses_gpu and bool(self.options.model.use_unsloth_gc or self.checkpointing_settings.get("offload"))


def _other_model(name: str, options: Options) -> Skeleton:
    model = replace(options.model, model_name_or_path=name, model_revision="main")
    config = load_config(model, (), options.data.cutoff_len)
    return skeleton_of(config, replace(options, model=model, lora=LoraOptions()), Vocabulary(), is_frozen=True)
