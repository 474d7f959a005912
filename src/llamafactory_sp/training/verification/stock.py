"""The reference step: stock transformers in one process, one sample at a time."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from accelerate.utils import send_to_device
from peft import PeftModel
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.media.family import VisionFamily
from llamafactory_sp.data.samples import IGNORED, Sample
from llamafactory_sp.models.experts import balancing_weight
from llamafactory_sp.training.arguments import compute_dtype
from llamafactory_sp.training.preferences.losses import judge_pairs
from llamafactory_sp.training.verification.comparison import Step


def stock_step(model: Any, samples: Sequence[Sample], vision: VisionFamily | None, options: Options) -> Step:
    is_dpo, dtype = options.run.stage == "dpo", compute_dtype(options)
    count = len(samples) if is_dpo else sum(map(_labelled, samples))
    total = 0.0
    for sample in samples:
        with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
            loss = (_pair_loss if is_dpo else _summed_loss)(model, sample, vision, options) / count
        loss.backward()
        total += loss.item()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return Step(
        total, {name: (0 * w.detach() if w.grad is None else w.grad).float().cpu() for name, w in trained.items()}
    )


def _labelled(sample: Sample) -> int:
    return int((sample.labels[1:] != IGNORED).sum())


def _summed_loss(model: Any, sample: Sample, vision: VisionFamily | None, options: Options) -> Tensor:
    balancing = balancing_weight(model.config, options)
    inputs: dict[str, Any] = {"input_ids": torch.tensor(sample.input_ids[None], dtype=torch.long)}
    inputs |= vision.stock_inputs(sample.input_ids, sample.media) if vision and sample.media else {}
    inputs |= {"output_router_logits": True} if balancing else {}
    for module in model.modules():
        if getattr(module, "rope_type", None) == "dynamic":  # it remembers the longest input
            module.__init__(module.config)
            module.to(model.device)
    outputs = model(**send_to_device(inputs, model.device), use_cache=False)
    targets = torch.tensor(sample.labels[1:], dtype=torch.long, device=model.device)
    smoothing = options.trainer["label_smoothing_factor"]
    losses = functional.cross_entropy(
        outputs.logits[0, :-1].float(), targets, reduction="none", label_smoothing=smoothing
    )
    return losses.double().sum() + (balancing * _labelled(sample) * outputs.aux_loss if balancing else 0)


def _pair_loss(model: Any, pair: Sample, vision: VisionFamily | None, options: Options) -> Tensor:
    def log_probs() -> Tensor:
        return -torch.stack([_summed_loss(model, half, vision, options) for half in pair.sequences()])[None]

    with torch.no_grad(), model.disable_adapter() if isinstance(model, PeftModel) else nullcontext():
        reference = log_probs() if options.preference.needs_reference else 0
    lengths = torch.tensor([list(map(_labelled, pair.sequences()))], device=model.device)
    return judge_pairs(log_probs(), reference, lengths, options.preference)["loss"].sum()
