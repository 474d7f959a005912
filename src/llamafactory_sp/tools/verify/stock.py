"""Compute the reference step with stock transformers, in one process and one sample at a time."""

from collections.abc import Sequence
from functools import partial

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.media.processor import MediaProcessor
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.tools.verify.comparison import Step
from llamafactory_sp.training.setup.arguments import compute_dtype
from llamafactory_sp.training.stages import STAGES


def stock_step(
    model: Model, samples: Sequence[Sample], vision: MediaProcessor | None, options: Options, aux_loss_coef: float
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
) -> Tensor:
    """Return the sum of the losses of one sequence's labelled tokens, times its weight."""
    inputs: dict[str, object] = {"input_ids": torch.tensor(sample.input_ids[None], dtype=torch.long)}
    if vision and sample.media:
        inputs |= vision.stock_inputs(sample.input_ids, sample.media)
    if aux_loss_coef:
        inputs["output_router_logits"] = True
    _reset_dynamic_rope(model)
    outputs = model(**send_to_device(inputs, model.device), use_cache=False)

    logits = outputs.logits[0, :-1].float()
    targets = torch.tensor(sample.labels[1:], device=model.device).long()
    losses = functional.cross_entropy(logits, targets, reduction="none", label_smoothing=label_smoothing)
    if use_dft_loss:
        losses = losses * (-losses).exp().detach()
    loss = float(sample.weight) * losses.double().sum()
    if aux_loss_coef:
        loss = loss + aux_loss_coef * sample.labelled_count * outputs.aux_loss
    return loss


def _reset_dynamic_rope(model: Model) -> None:
    """Make dynamic RoPE forget the longest input so far, so that a sample does not depend on those before it."""
    for module in model.modules():
        if getattr(module, "rope_type", None) == "dynamic":
            type(module).__init__(module, module.config)
            module.to(model.device)
