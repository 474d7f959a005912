"""What is estimated: options, a model, its data and a cluster."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from llamafactory_sp.config.options import SECTIONS, Options
from llamafactory_sp.models.cost import planner_for, ulysses_size
from llamafactory_sp.models.support import Support
from llamafactory_sp.training.engines.deepspeed import read_deepspeed_config
from llamafactory_sp.training.planning.hardware import CPU, Cluster
from llamafactory_sp.training.planning.skeleton import Skeleton
from llamafactory_sp.training.planning.workload import Batching, Workload
from llamafactory_sp.training.setup.arguments import compute_dtype
from llamafactory_sp.training.setup.fast_path import can_find_budget

WIDE = 4
Changes = Mapping[str, object]
"""Options by name, as a config would hold them."""


def as_yaml(changes: Changes) -> list[str]:
    """One line for each option."""
    return [f"{name}: {value if isinstance(value, str) else json.dumps(value)}" for name, value in changes.items()]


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

    def changed(self, changes: Changes) -> Self:
        parts: dict[str, Any] = {}
        for name in (*SECTIONS, "trainer"):
            part = getattr(self.options, name)
            if own := {option: value for option, value in changes.items() if option in vars(part)}:
                parts[name] = replace(part, **own)
        return replace(self, options=replace(self.options, **parts))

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
