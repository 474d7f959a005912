"""Expert parallelism and hybrid sharding over real gloo processes, against stock transformers on one device."""

import json
import math
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, AutocastKwargs
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TrainerCallback

import llamafactory_sp
from llamafactory_sp.config.validation import launch_problems
from llamafactory_sp.devices import compiling
from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.checks.shrinking import fit_experts, shrunk
from llamafactory_sp.models.memory import tiled_mlp
from llamafactory_sp.training import building
from llamafactory_sp.training.engines import expert_exchange, fsdp
from llamafactory_sp.training.engines.expert_parallel import ExpertSharing
from llamafactory_sp.training.options import parse_options
from tests.support.models import byte_tokenizer, tiny_config, token_rows
from tests.support.ranks import run_ranks, this_rank
from tests.support.training import (
    ONE_REVEALING_STEP,
    assert_step_matches_stock,
    flattened,
    gradients_of,
    load_stock,
    logged,
    run_training,
    stock_loss,
    stock_outputs,
)
from tests.training.test_preferences import PAIRS, encoded_pairs, plain_loss

ROWS = token_rows((61, 30), (34, 4), (9, 9), (2, 1), (13, 2))
BALANCED = {"moe_aux_loss_coef": 0.5}
FUSED = {"fused_kernels": True}


@pytest.fixture(autouse=True)
def _uncompiled(monkeypatch):
    """Every rank would spend seconds on compiling the fused functions, which tests/models covers."""
    monkeypatch.setattr(compiling, "_optimised", lambda function: function)


@pytest.fixture
def one_step(run_options, tiny_model, tmp_path):
    """Returns the options of a step over all rows, in two micro-batches. Each call has a folder of its own."""
    folders = (tmp_path / f"run-{number}" for number in range(100))

    def options_for(model, **settings):
        folder = tiny_model(model) if isinstance(model, str) else model
        options = run_options | ONE_REVEALING_STEP | {"model_name_or_path": str(folder), "fsdp": True}
        options |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "expert_parallel_size": 2}
        return options | {"output_dir": str(next(folders))} | settings

    return options_for


@pytest.fixture
def lopsided(tiny_model, tmp_path):
    """A DeepSeek whose tokens all pick the first two of its four experts."""
    model = load_stock(tiny_model("deepseek_v3"))
    model.model.layers[1].mlp.gate.e_score_correction_bias[:2] = 10
    model.save_pretrained(tmp_path / "lopsided")
    byte_tokenizer().save_pretrained(tmp_path / "lopsided")
    return tmp_path / "lopsided"


def train_each(runs, rows=ROWS, **datasets):
    """Trains several times in one launch of ranks."""
    return [llamafactory_sp.train(options, train_dataset=rows, **datasets) for options in runs]


def check_steps(ranks, *runs):
    run_training(ranks, partial(train_each, runs))
    for options in runs:
        assert_step_matches_stock(options, ROWS)


@pytest.mark.on_gpus_too
def test_four_ranks_take_the_stock_step_though_some_get_no_token(one_step, lopsided):
    """In the second run, three ranks have only a padding token in the last micro-batch."""
    in_a_ring = one_step("qwen3_moe", sequence_parallel_size=4, **BALANCED)
    in_replicas = one_step(lopsided, dp_replicate_size=2, per_device_train_batch_size=1, **FUSED)
    check_steps(4, in_a_ring, in_replicas)
    assert logged(in_replicas, "expert_imbalance") == [2]


def test_the_log_has_the_busiest_experts_load_over_the_mean(one_step):
    options = one_step("qwen3_moe", fsdp=False, expert_parallel_size=1)
    train_each([options])
    model = load_stock(options["model_name_or_path"])
    ratios = []
    for logits in zip(
        *(stock_outputs(model, row, output_router_logits=True).router_logits for row in ROWS), strict=True
    ):
        loads = torch.cat(logits).topk(2).indices.flatten().bincount(minlength=32).double()
        ratios.append(float(loads.max() / loads.mean()))
    line = Path(options["output_dir"], "trainer_log.jsonl").read_text().splitlines()[0]
    assert json.loads(line)["expert_imbalance"] == pytest.approx(sum(ratios) / len(ratios))


def test_refusals_name_the_sizes_that_work(run_options):
    def problems(model_type, size, ranks, **settings):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(tiny_config(model_type, **settings))
        return " ".join(ExpertSharing.of(model).problems(size, ranks))

    assert problems("qwen3_moe", 4, 12) == ""
    assert problems("qwen3_moe", 3, 12) == (
        "expert_parallel_size=3 must divide both the 32 experts of a layer "
        "and the 12 ranks holding a copy of the model. Use 1, 2 or 4."
    )
    assert problems("qwen3_moe", 8, 6).endswith("Use 1 or 2.")
    assert "this llama model has none" in problems("llama", 2, 2)
    assert "this llama4_text model has none" in problems("llama4_text", 2, 2)

    in_replicas = parse_options(run_options | {"fsdp": True, "dp_replicate_size": 4})
    assert list(launch_problems(in_replicas, 6)) == [
        "dp_replicate_size=4 does not divide the 6 launched ranks. Use 1, 2, 3 or 6."
    ]
    for settings, message in (
        ({"expert_parallel_size": 2}, "expert_parallel_size needs fsdp: true"),
        ({"dp_replicate_size": 2}, "dp_replicate_size needs fsdp: true"),
        ({"fsdp": "hybrid_shard auto_wrap"}, "Set fsdp: true, and dp_replicate_size"),
    ):
        with pytest.raises(llamafactory_sp.UserError, match=message):
            parse_options(run_options | settings)
    by_size = {"fsdp": True, "fsdp_config": {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 1000}}
    with pytest.raises(llamafactory_sp.UserError, match="Remove auto_wrap_policy"):
        fsdp.Fsdp(parse_options(run_options | by_size), World())


@pytest.mark.parametrize(("size", "expected"), [(1, 8), (16, 16), (3, 24), (5, 96)])
def test_a_tiny_model_keeps_experts_for_every_rank_or_the_count_that_is_refused(size, expected):
    config = tiny_config("qwen3_moe", num_experts=96)
    small = shrunk(config, 10)
    fit_experts(small, config, size)
    assert small.num_experts == expected


@pytest.mark.sweep
def test_a_size_is_refused_before_the_weights_load(one_step, monkeypatch):
    def refuse():
        with pytest.raises(llamafactory_sp.UserError, match=r"the 1 rank holding .* Use 1"):
            train_each([options])

    options = one_step("mixtral", dp_replicate_size=2)
    monkeypatch.setattr(building, "assemble_model", None)
    run_ranks(2, refuse)


@pytest.mark.sweep
def test_every_family_takes_the_stock_step(one_step, lopsided):
    check_steps(
        2,
        one_step("qwen3_5_moe_text", sequence_parallel_size=2, **BALANCED, **FUSED),
        one_step("mixtral", disable_gradient_checkpointing=True, **BALANCED),
        one_step("gpt_oss", **FUSED),
        one_step("glm4_moe", fsdp_config={"cpu_offload": True, "cpu_ram_efficient_loading": False}),
        one_step(lopsided),
        one_step("llama", expert_parallel_size=1, dp_replicate_size=2),
    )


@pytest.mark.sweep
def test_experts_that_do_not_go_round_are_cut_up(one_step, tiny_model):
    """Three ranks share two experts. One stack is cut by rows. The other's rows leave a rest, so a rank has none."""
    options = one_step(tiny_model("mixtral"), sequence_parallel_size=3, save_strategy="steps", save_steps=1)
    check_steps(6, options)


@pytest.mark.sweep
def test_only_the_first_pass_waits_for_the_counts(one_step, monkeypatch):
    def train_and_count():
        counts = []
        for options in runs:
            waits.clear()
            train_each([options])
            counts.append(len(waits))
        return counts

    def counting(*arguments):
        waits.append(None)
        return agreed(*arguments)

    waits = []
    agreed = expert_exchange.Route.agreed
    monkeypatch.setattr(expert_exchange.Route, "agreed", counting)
    monkeypatch.setattr(tiled_mlp, "TILE_TOKENS", 32)
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "disable_shuffling": True} | FUSED
    settings["balance_across_groups"] = False  # which would join the micro-batches
    runs = [
        one_step("qwen3_moe", activation_budget_gib=2e-4, **settings, **BALANCED),
        one_step("qwen3_5_moe_text", tiled_mlp=True, **settings),
    ]
    # Two layers and three micro-batches. Only the first has a shard of more than one tile.
    assert run_ranks(2, train_and_count) == [[2 * 3, 2 * 4]] * 2
    for options in runs:
        assert_step_matches_stock(options, ROWS)


@pytest.mark.sweep
def test_under_bf16_tokens_travel_and_multiply_in_it(one_step, lopsided, monkeypatch):
    def recording(function):
        def call(*arguments, **settings):
            dtypes.update(one.dtype for one in arguments if isinstance(one, torch.Tensor) and one.shape[-1] > 1)
            return function(*arguments, **settings)

        return call

    def train_and_record():
        train_each([options])
        return dtypes

    dtypes = set()
    monkeypatch.setattr(expert_exchange, "all_to_all", recording(expert_exchange.all_to_all))
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", recording(torch.nn.functional.grouped_mm))
    options = one_step(lopsided, bf16=True, **FUSED)  # whose picks no rounding can change
    assert run_ranks(2, train_and_record) == [{torch.bfloat16}] * 2
    assert_step_matches_stock(options, ROWS, tolerance=0.05)


@pytest.mark.sweep
def test_clipping_evaluation_and_a_reference_model(one_step, tiny_model):
    def train_all():
        train_each([preferring], PAIRS)
        return train_each([clipped, evaluating], eval_dataset=ROWS[:3])

    clipped = one_step("mixtral", max_grad_norm=0.01, learning_rate=10.0, do_eval=True)
    evaluating = one_step("mixtral", do_train=False, do_eval=True, per_device_eval_batch_size=1)
    reference = tiny_model("mixtral", initializer_range=0.17)
    preferring = one_step("mixtral", stage="dpo", template="empty", ref_model=str(reference))
    after_clipping, before = run_ranks(2, train_all)[0]

    model = load_stock(clipped["model_name_or_path"])
    assert before["eval_loss"] == pytest.approx(stock_loss(model, ROWS[:3]).item(), rel=1e-5)
    assert flattened(gradients_of(model, stock_loss(model, ROWS))).norm() > 1
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    torch.optim.SGD(model.parameters(), 10.0).step()
    torch.testing.assert_close(load_stock(clipped["output_dir"]).state_dict(), model.state_dict(), rtol=0, atol=1e-6)
    assert after_clipping["eval_loss"] == pytest.approx(stock_loss(model, ROWS[:3]).item(), rel=1e-5)
    loss_of = plain_loss(preferring, encoded_pairs(preferring), load_stock(reference))
    assert_step_matches_stock(preferring, None, loss_of=loss_of)


@pytest.mark.sweep
def test_the_loss_scaler_and_a_foreach_optimizer_span_both_meshes(one_step, monkeypatch):
    """Only GPUs get these by themselves. The scaler runs on float32 here, and one rank's experts overflow once."""

    def with_scaler(arguments):
        accelerator = make_accelerator(arguments)
        accelerator.native_amp = True
        accelerator.autocast_handler = AutocastKwargs(enabled=False)
        accelerator.scaler = torch.amp.GradScaler("cpu")
        return accelerator

    def overflow(weight):
        weight.grad.to_local().fill_(math.inf)

    class AsOnGpus(TrainerCallback):
        def on_train_begin(self, *_, model, optimizer, **__):
            for group in optimizer.param_groups:
                group["foreach"] = True
            stack = model.model.layers[0].mlp.experts.down_proj
            self.hook = stack.register_post_accumulate_grad_hook(overflow if this_rank() == 1 else lambda weight: None)

        def on_step_end(self, *_, **__):
            self.hook.remove()

    adam = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-3, "max_grad_norm": 1.0}
    plain = one_step("mixtral", fsdp=False, expert_parallel_size=1, **adam)
    train_each([plain])
    make_accelerator = fsdp.make_accelerator
    monkeypatch.setattr(fsdp, "make_accelerator", with_scaler)
    monkeypatch.setattr(Accelerator, "mixed_precision", "fp16")
    scaled = one_step("mixtral", max_steps=2, **adam)
    run_ranks(2, lambda: llamafactory_sp.train(scaled, train_dataset=ROWS, callbacks=[AsOnGpus()]))

    assert logged(scaled, "grad_norm") == pytest.approx([math.inf, *logged(plain, "grad_norm")], rel=1e-4)
    ours, expected = (load_file(Path(options["output_dir"], "model.safetensors")) for options in (scaled, plain))
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-5)


@pytest.mark.sweep
def test_a_checkpoint_resumes_under_any_layout(one_step):
    """Each step is taken under another layout, from the checkpoint of the one before."""
    adam = {"optim": "adamw_torch_fused", "learning_rate": 0.01, "adam_epsilon": 1e-3, "max_grad_norm": 1.0}
    unbroken = one_step("gpt_oss", fsdp=False, expert_parallel_size=1, max_steps=4, **adam)
    unbroken |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    train_each([unbroken])

    broken = unbroken | {"output_dir": one_step("gpt_oss")["output_dir"], "fsdp": True}
    broken |= {"save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 1}
    on_four = [
        broken | {"max_steps": 1, "expert_parallel_size": 2, "gradient_accumulation_steps": 1},
        broken | {"max_steps": 2, "expert_parallel_size": 2, "dp_replicate_size": 2, "sequence_parallel_size": 2},
    ]
    run_ranks(4, partial(train_each, on_four))
    shutil.rmtree(Path(broken["output_dir"], "checkpoint-1"))
    run_ranks(2, partial(train_each, [broken | {"max_steps": 3}, broken | {"expert_parallel_size": 2}]))
    assert not Path(broken["output_dir"], "checkpoint-1").exists()  # so no run has started again

    for name in ("loss", "grad_norm"):
        assert logged(broken, name) == pytest.approx(logged(unbroken, name), rel=1e-4)
    ours, expected = (load_file(Path(options["output_dir"], "model.safetensors")) for options in (broken, unbroken))
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-5)
