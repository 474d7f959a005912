"""Training through the public API, and the reference: stock transformers, one sample at a time."""

import copy
import io
import json
import logging
import sys
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import llamafactory_sp
from llamafactory_sp.attention.kernels.cudnn import CudnnKernel
from llamafactory_sp.attention.micro_batch import AttentionSettings, MicroBatchAttention
from llamafactory_sp.data.batching.shards import ShardBuilder
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.distributed.mesh import CpGroup
from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.bridge import ShardTask
from llamafactory_sp.sharding.planner import Planner
from tests.support.ranks import run_ranks, run_ranks_on_gpus

PLAIN_SGD = {
    "optim": "sgd",
    "lr_scheduler_type": "constant",
    "max_grad_norm": 1e9,
}  # DeepSpeed logs the norm only if it clips
# One huge step leaves the gradient in the saved weights, far above their rounding error.
ONE_REVEALING_STEP = PLAIN_SGD | {"learning_rate": 1024.0, "max_steps": 1}
# We add up in another order than stock does, and so does each processor. So we may round this many times as much.
ROUNDING_MARGIN = 3

run_training = run_ranks_on_gpus if "--gpu" in sys.argv else run_ranks


def train_on_ranks(size, options, **datasets):
    return run_training(size, partial(llamafactory_sp.train, options, **datasets))[0]


def log_of_training(options, **datasets):
    """For `run_training`. So short a run would otherwise never repay a plan of cuDNN's."""
    CudnnKernel.area_worth_a_plan = 0
    logging.getLogger("llamafactory_sp").addHandler(logging.StreamHandler(log := io.StringIO()))
    llamafactory_sp.train(options, **datasets)
    return log.getvalue()


def logged(options, name):
    history = json.loads(Path(options["output_dir"], "trainer_state.json").read_text())["log_history"]
    return [entry[name] for entry in history if name in entry]


def load_stock(folder):
    is_vision = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    loader = AutoModelForImageTextToText if is_vision else AutoModelForCausalLM
    return loader.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


def stock_outputs(model, row, **settings):
    """A row may hold the processor's outputs under `media`."""
    for module in model.modules():
        if getattr(module, "rope_type", None) == "dynamic":
            module.__init__(module.config)  # it remembers the longest input
    return model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False, **row.get("media", {}), **settings)


def stock_loss(model, rows, smoothing=0.0, balancing=0.0):
    total, count = 0, 0
    for row in rows:
        targets = torch.tensor(row.get("labels", row["input_ids"])[1:], dtype=torch.long)
        outputs = stock_outputs(model, row, **({"output_router_logits": True} if balancing else {}))
        labelled = int((targets != -100).sum())
        total += functional.cross_entropy(outputs.logits[0, :-1], targets, reduction="sum", label_smoothing=smoothing)
        total += balancing * labelled * outputs.aux_loss if balancing else 0
        count += labelled
    return total / max(count, 1)


def shard_loss(model, rows, recomputation=None, settings=AttentionSettings()):  # noqa: B008
    """Of a connected model, on one rank and without the Trainer."""
    samples = [Sample(*map(np.array, row.values())) for row in rows]
    shard = ShardBuilder(planner=Planner(size=1, crossover=1)).build(samples, 0)
    shard = shard.to(model.device)
    attention = MicroBatchAttention(shard.plan, CpGroup(), settings)
    with recomputation.forward_pass(shard, attention) if recomputation else nullcontext():
        loss = model(input_ids=shard.input_ids, shard_task=ShardTask(shard, attention))
    return loss / max(len(shard.label_targets), 1)


def gradients_of(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def stock_sgd_losses(model, steps, learning_rate):
    optimizer, losses = torch.optim.SGD(model.parameters(), learning_rate), []
    for rows in steps:
        optimizer.zero_grad()
        loss = stock_loss(model, rows)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def gradients_under_sdpa(model, loss_of):
    model = copy.deepcopy(model)
    has_audio = getattr(model.config, "audio_config", None)  # whose tower may refuse SDPA
    model.set_attn_implementation({"text_config": "sdpa", "vision_config": "sdpa"} if has_audio else "sdpa")
    return gradients_of(model, loss_of(model))


class _Float64ForFloat32(TorchFunctionMode):
    """Stock norms, routers and recurrences compute in float32 whatever the weights' type."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, args), **{name: widened(value) for name, value in (kwargs or {}).items()})


def step_in_float64(model, loss_of):
    """Return the loss and the gradients that stock transformers gives when it hardly rounds."""
    model = copy.deepcopy(model).double()
    model.set_experts_implementation("eager")  # the grouped product has no float64
    with _Float64ForFloat32():
        loss = loss_of(model)
        return loss.item(), gradients_of(model, loss)


def flattened(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()]).double()


def assert_gradients_equal(ours, reference, tolerance, other_stock, float64_stock=None):
    """Compare gradients with stock's in float32, whose own rounding can exceed the tolerance.

    The last two arguments give stock's gradients under SDPA and in float64. They are slow, so they are called only for
    a gradient that misses the tolerance.
    """
    assert ours.keys() == reference.keys()
    whole = flattened(reference).norm()
    for name, gradient in reference.items():
        error = (ours[name] - gradient).norm()
        allowed = tolerance * (gradient.norm() + 0.1 * whole)
        if not error <= allowed and other_stock:
            rounding = (other_stock()[name] - gradient).norm()
            if rounding > allowed:
                allowed = ROUNDING_MARGIN * rounding
        if not error <= allowed and float64_stock:
            exact = float64_stock()[name]
            error = (ours[name] - exact).norm()
            allowed = max(allowed, ROUNDING_MARGIN * (gradient - exact).norm())
        assert error <= allowed, f"the gradient of {name} is {error / allowed:.1f} times further off than is allowed"


def _assert_loss_equal(ours, reference, tolerance, float64_stock):
    if ours == pytest.approx(reference, rel=tolerance):
        return
    exact = float64_stock()
    allowed = max(tolerance * abs(exact), ROUNDING_MARGIN * abs(reference - exact))
    assert abs(ours - exact) <= allowed, f"the loss is {ours}, and stock's is {exact}"


def _assert_norm_equal(ours, gradients, tolerance, float64_stock):
    norm = flattened(gradients).norm().item()
    as_stock_logs_it = torch.nn.utils.get_total_norm(gradients.values()).item()  # float32 sums drift on large tensors
    if ours in [pytest.approx(norm, rel=tolerance), pytest.approx(as_stock_logs_it, rel=tolerance)]:
        return
    exact = flattened(float64_stock())
    # The two norms may agree by chance. The distance between the gradients bounds what rounding can do to a norm.
    rounding = (flattened(gradients) - exact).norm() + abs(as_stock_logs_it - norm)
    allowed = max(tolerance * exact.norm(), ROUNDING_MARGIN * rounding)
    assert abs(ours - exact.norm()) <= allowed, f"the logged norm is {ours}, and stock's is {exact.norm()}"


def assert_step_matches_stock(options, rows, tolerance=1e-5, before=None, after=None, loss_of=None):
    """Check the loss, the gradients and the logged norm of a run with ONE_REVEALING_STEP over all of `rows`."""
    before = before or load_stock(options["model_name_or_path"])
    after = dict((after or load_stock(options["output_dir"])).named_parameters())
    weights = options.get("label_smoothing_factor", 0.0), options.get("moe_aux_loss_coef", 0.0)
    loss_of = loss_of or (lambda model: stock_loss(model, rows, *weights))
    loss = loss_of(before)
    loss.backward()
    trained = {name: weight for name, weight in before.named_parameters() if weight.requires_grad}
    ours = {name: (weight - after[name]).detach() / options["learning_rate"] for name, weight in trained.items()}
    gradients = {name: 0 * weight if weight.grad is None else weight.grad for name, weight in trained.items()}
    has_sdpa = decoder_of(before.config).has_exact_sdpa
    other_stock = cache(lambda: gradients_under_sdpa(before, loss_of)) if has_sdpa else None
    float64_step = cache(lambda: step_in_float64(before, loss_of))

    def float64_gradients():
        return gradients | float64_step()[1]

    (logged_loss,) = logged(options, "loss")
    (logged_norm,) = logged(options, "grad_norm")
    _assert_loss_equal(logged_loss, loss.item(), tolerance, lambda: float64_step()[0])
    assert_gradients_equal(ours, gradients, tolerance, other_stock, float64_gradients)
    _assert_norm_equal(logged_norm, gradients, tolerance, float64_gradients)
    assert all(torch.equal(weight, after[name]) for name, weight in before.named_parameters() if name not in trained)


def save_adapter(base_folder, folder, load=load_stock, **settings):
    """One whose second matrices are not zero, as a new one's are, so that every weight gets a gradient."""
    torch.manual_seed(1)
    settings = {"target_modules": "all-linear", "init_lora_weights": False, "r": 4, "task_type": "CAUSAL_LM"} | settings
    get_peft_model(load(base_folder), LoraConfig(**settings)).save_pretrained(folder, save_embedding_layers=False)
    return folder


def load_with_adapter(base_folder, folder, load=load_stock):
    return PeftModel.from_pretrained(load(base_folder), folder, is_trainable=True)


def assert_adapter_step_matches_stock(options, rows, tolerance=1e-5, load=load_stock, loss_of=None):
    base = options["model_name_or_path"]
    before, after = (load_with_adapter(base, options[name], load) for name in ("adapter_name_or_path", "output_dir"))
    assert_step_matches_stock(options, rows, tolerance, before, after, loss_of)
