"""Learning a teacher's distribution over each labelled token. A step's loss is the mean over those tokens.

The teacher runs first, on the same shard and plan. It leaves its head and its last hidden states for the labelled
tokens, from which the student's head forms the teacher's logits a chunk at a time.
"""

import logging
from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from llamafactory_sp.config.options import Options
from llamafactory_sp.config.validation import DISTILLATION_FIGURES
from llamafactory_sp.data.batching.shards import Shard
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.devices.phases import phase
from llamafactory_sp.devices.self_check import passing
from llamafactory_sp.families import decoder_of
from llamafactory_sp.library.kernels import choose_attention, choose_fused_work
from llamafactory_sp.models.checks.teacher import count_tokens, naming_the_teacher, teacher_options
from llamafactory_sp.models.fused.choice import Fused
from llamafactory_sp.models.head import Divergence, LossRule, SoftTargets, check_fused_divergence
from llamafactory_sp.models.support import Teacher
from llamafactory_sp.training.setup.arguments import compute_dtype
from llamafactory_sp.training.setup.layout import Layout
from llamafactory_sp.training.stages.frozen import autocast_for, load_frozen
from llamafactory_sp.training.stages.stage import Forward, Objective, Stage, StoredReference

logger = logging.getLogger(__name__)


class DistillableStage(Stage):
    """A stage that predicts the next token: its label, or under `teacher_model` the teacher's distribution."""

    own_sections = ("distillation",)

    def objective(
        self, options: Options, layout: Layout, data: PreparedData, stored: StoredReference | None
    ) -> Objective:
        teacher = layout.support.teacher
        return Distillation(teacher, options, layout) if teacher else Objective()


class Distillation(Objective):
    charted: ClassVar = {name: name for name in DISTILLATION_FIGURES}

    def __init__(self, teacher: Teacher, options: Options, layout: Layout) -> None:
        """Choose the teacher's kernels and load it. All ranks call this together."""
        self._options = teacher_options(options)
        self._divergence = _divergence(teacher, options, layout)
        logger.info("Loading the teacher %s.", options.distillation.teacher_model)
        with naming_the_teacher():
            self._layout = _layout_for(teacher, self._options, layout)
            adapter = options.distillation.teacher_adapter
            self._teacher = load_frozen(teacher.config, self._options, self._layout, vocabulary_size=0, adapter=adapter)
        logger.info("The teacher takes %.1f GiB on each rank.", self._teacher.local_gib)

    def sums(self, shard: Shard, forward: Forward) -> dict[str, Tensor]:
        soft_targets = SoftTargets(self._divergence, is_teacher_sharded=self._teacher.engine.shards_weights)
        with phase("teacher"), torch.no_grad(), autocast_for(self._options, self._layout.world.device):
            self._layout.run_model(self._teacher.module, shard, records=soft_targets)
        loss = forward(soft_targets=soft_targets)
        divergences, cross_entropies = soft_targets.scored
        return {
            "loss": loss,
            "divergence": (divergences * shard.target_weights).sum(),
            "cross_entropy": (cross_entropies * shard.target_weights).sum(),
        }


def _layout_for(teacher: Teacher, own_options: Options, layout: Layout) -> Layout:
    """Return the student's groups and engine, with the kernels that pass the self-check at the teacher's sizes."""
    config = teacher.config
    model = own_options.model
    dtype = compute_dtype(own_options)
    fused = choose_fused_work(config, dtype, layout.world, model.fused_kernels, label_smoothing=0.0)
    ring_engine = own_options.parallel.ring_engine
    attention = choose_attention(
        config, dtype, layout.world, fused, flash_attn=model.flash_attn, ring_engine=ring_engine
    )
    return replace(layout, attention=attention, fused=fused, support=teacher.support)


def _divergence(teacher: Teacher, options: Options, layout: Layout) -> Divergence:
    """Return the settings of the loss. It is fused if the head is, and it passes a self-check of its own."""
    settings = options.distillation
    student = layout.description
    divergence = Divergence(
        num_tokens=count_tokens(student),
        beta=settings.distill_beta,
        temperature=settings.distill_temperature,
        cross_entropy_share=settings.distill_cross_entropy,
    )
    if Fused.HEAD not in layout.fused:
        return divergence
    rules = [LossRule().for_decoder(decoder_of(config)) for config in (student.config, teacher.config)]
    widths = (student.vocabulary_size, teacher.config.get_text_config().vocab_size)
    check = partial(check_fused_divergence, divergence, rules, widths, compute_dtype(options), layout.world.device)
    return replace(divergence, is_fused=bool(passing({"the fused divergence": check}, layout.world)))
