"""Compute the reference step with stock transformers, in one process and one sample at a time."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.config.options import DistillationOptions, Options
from llamafactory_sp.data.media.processor import MediaProcessor
from llamafactory_sp.data.samples.sample import IGNORED, Sample
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.models.forward.rope import stretching_starts_at, without_history
from llamafactory_sp.tools.verify.comparison import Step
from llamafactory_sp.training.setup.arguments import compute_dtype
from llamafactory_sp.training.stages import STAGES


class StockTeacher(NamedTuple):
    """A whole teacher, and the definition of the loss against it."""

    model: Model
    settings: DistillationOptions
    num_tokens: int

    def losses(self, logits: Tensor, cross_entropies: Tensor, inputs: dict[str, object]) -> Tensor:
        """Return the loss of each of a sequence's tokens but the last, from the student's `logits` for them."""
        _reset_dynamic_rope(self.model)
        with torch.no_grad():
            teacher_logits = self.model(**inputs, use_cache=False).logits[0, :-1].float()
        student = self._log_probs(logits)
        teacher = self._log_probs(teacher_logits)
        beta = self.settings.distill_beta
        if beta == 0:
            divergences = _kl(teacher, student)
        elif beta == 1:
            divergences = _kl(student, teacher)
        else:
            mixture = torch.logaddexp(math.log(beta) + teacher, math.log(1 - beta) + student)
            divergences = beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)
        share = self.settings.distill_cross_entropy
        return (1 - share) * divergences + share * cross_entropies

    def _log_probs(self, logits: Tensor) -> Tensor:
        return (logits[:, : self.num_tokens] / self.settings.distill_temperature).log_softmax(-1)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)


def stock_step(
    model: Model,
    samples: Sequence[Sample],
    vision: MediaProcessor | None,
    options: Options,
    aux_loss_coef: float,
    teacher: StockTeacher | None = None,
) -> Step:
    """Return the loss of the samples as one step, and the gradients of the trainable weights in float32."""
    stage = STAGES[options.run.stage]
    dtype = compute_dtype(options)
    summed_loss = partial(
        _summed_loss,
        model,
        vision=vision,
        label_smoothing=options.trainer.label_smoothing_factor,
        use_dft_loss=options.run.use_dft_loss,
        aux_loss_coef=aux_loss_coef,
        teacher=teacher,
    )
    count = sum(stage.stock_count(sample) for sample in samples)
    total_loss = 0.0
    loss_size = 0.0
    for sample in samples:
        with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
            loss = stage.stock_loss(options, model, sample, summed_loss) / count
        loss.backward()
        total_loss += loss.item()
        loss_size += abs(loss.item())

    gradients = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients[name] = gradient.float().cpu()
    return Step(total_loss, gradients, loss_size)


def _summed_loss(
    model: Model,
    sample: Sample,
    *,
    vision: MediaProcessor | None,
    label_smoothing: float,
    use_dft_loss: bool,
    aux_loss_coef: float,
    teacher: StockTeacher | None,
) -> Tensor:
    """Return the sum of the losses of one sequence's labelled tokens, times its weight."""
    inputs: dict[str, object] = {"input_ids": torch.tensor(sample.input_ids[None], dtype=torch.long)}
    if vision and sample.media:
        inputs |= vision.stock_inputs(sample.input_ids, sample.media)
    inputs = send_to_device(inputs, model.device)
    wanted_outputs = {"output_router_logits": True} if aux_loss_coef else {}
    _reset_dynamic_rope(model)
    outputs = model(**inputs, **wanted_outputs, use_cache=False)

    logits = outputs.logits[0, :-1].float()
    targets = torch.tensor(sample.labels[1:], device=model.device).long()
    losses = functional.cross_entropy(logits, targets, reduction="none", label_smoothing=label_smoothing)
    if use_dft_loss:
        losses = losses * (-losses).exp().detach()
    if teacher:
        losses = teacher.losses(logits, losses, inputs) * (targets != IGNORED)
    loss = float(sample.weight) * losses.double().sum()
    if aux_loss_coef:
        loss = loss + aux_loss_coef * sample.labelled_count * outputs.aux_loss
    return loss


def _reset_dynamic_rope(model: Model) -> None:
    """Make dynamic RoPE forget the longest input so far, so that a sample does not depend on those before it."""
    if not stretching_starts_at(model.config):
        return
    decoder = model.get_decoder()
    for name, module in list(decoder.named_modules()):
        if hasattr(module, "rope_type"):
            decoder.set_submodule(name, without_history(module, model.device))
