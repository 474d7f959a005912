"""How exactly an engine adds gradients up, apart from the rounding that went into each of them."""

import io
from contextlib import redirect_stdout
from functools import partial

import torch
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_forward_pre_hook

import llamafactory_sp
from tests.support.models import token_rows
from tests.support.training import ONE_REVEALING_STEP, run_training

WATCHED = "model.layers.0.self_attn.o_proj.weight"


def summing_error(options, ranks, accumulation):
    """Of one weight's step, relative to the sum in float64 of the gradients that autograd gave the engine."""
    options = options | ONE_REVEALING_STEP | {"bf16": True, "gradient_accumulation_steps": accumulation}
    if "deepspeed" not in options:
        options["save_dtype"] = "float32"
    rows = token_rows(*[(12, 12)] * ranks * accumulation)
    before = load_file(f"{options['model_name_or_path']}/model.safetensors")[WATCHED]
    sums, masters = zip(*run_training(ranks, partial(_train_and_watch, options, rows)), strict=True)
    if (after := masters[0]) is None:
        after = load_file(f"{options['output_dir']}/model.safetensors")[WATCHED]
    else:
        before = before.bfloat16()
    exact = sum(sums) / ranks
    return (((before.double() - after) / options["learning_rate"] - exact).norm() / exact.norm()).item()


def _train_and_watch(options, rows):
    from deepspeed.utils import safe_get_full_fp32_param

    watched, gradients = [], []

    def watch(module, _):
        """At its first use, since FSDP2 computes with other parameters than the model holds."""
        if not watched and (layer := getattr(module, "o_proj", None)) and layer.weight.requires_grad:
            watched.append(layer.weight)
            layer.weight.register_hook(lambda gradient: gradients.append(gradient.to("cpu", torch.float64)))

    with register_module_forward_pre_hook(watch), redirect_stdout(io.StringIO()):
        llamafactory_sp.train(options | {"overwrite_output_dir": True}, train_dataset=rows)
    assert len(gradients) == options["gradient_accumulation_steps"]
    # DeepSpeed saves its 16-bit copy, whose rounding would hide the error.
    return sum(gradients), safe_get_full_fp32_param(watched[0]).cpu() if "deepspeed" in options else None
