"""The reference step: stock transformers in one process, one sample at a time."""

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
    stage, dtype, total = STAGES[options.run.stage], compute_dtype(options), 0.0
    loss_of = partial(_summed_loss, model, vision, options, aux_loss_coef)
    for sample in samples:
        with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
            loss = stage.stock_loss(options, model, sample, loss_of) / sum(map(stage.stock_count, samples))
        loss.backward()
        total += loss.item()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return Step(
        total, {name: (0 * w.detach() if w.grad is None else w.grad).float().cpu() for name, w in trained.items()}
    )


def _summed_loss(model: Model, vision: MediaProcessor | None, options: Options, coef: float, sample: Sample) -> Tensor:
    inputs: dict[str, object] = {"input_ids": torch.tensor(sample.input_ids[None], dtype=torch.long)}
    inputs |= vision.stock_inputs(sample.input_ids, sample.media) if vision and sample.media else {}
    inputs |= {"output_router_logits": True} if coef else {}
    for module in model.modules():
        if getattr(module, "rope_type", None) == "dynamic":  # it remembers the longest input
            type(module).__init__(module, module.config)
            module.to(model.device)
    outputs = model(**send_to_device(inputs, model.device), use_cache=False)
    logits, targets = outputs.logits[0, :-1].float(), torch.tensor(sample.labels[1:], device=model.device).long()
    smoothing = options.trainer.label_smoothing_factor
    losses = functional.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
    if options.run.use_dft_loss:
        losses = losses * (-losses).exp().detach()
    return losses.double().sum() + (coef * sample.labelled_count * outputs.aux_loss if coef else 0)
