"""DeepSpeed and FSDP2 over gloo, against stock transformers in one process."""

import json
from collections import Counter
from itertools import product
from pathlib import Path

import accelerate
import pytest
import torch
from torch.distributed.tensor import DTensor
from transformers import get_linear_schedule_with_warmup

import llamafactory_sp
from llamafactory_sp.models import bridge
from llamafactory_sp.models.loading.lazy import LazyTensor
from llamafactory_sp.models.memory import tiled_mlp
from llamafactory_sp.training import building, run
from llamafactory_sp.training.engines import deepspeed
from tests.support.engines import AT_SCALE, EACH_ENGINE, ENGINES
from tests.support.models import token_rows
from tests.support.ranks import run_ranks
from tests.support.sweep import swept
from tests.support.training import (
    ONE_REVEALING_STEP,
    assert_adapter_step_matches_stock,
    assert_step_matches_stock,
    load_stock,
    logged,
    save_adapter,
    stock_loss,
    train_on_ranks,
)

ROWS = token_rows((101, 30), (64, 4), (9, 9), (1, 1), (12, 0), (13, 2), (37, 20))


@pytest.fixture
def one_step(run_options):
    layout = {"sequence_parallel_size": 2, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 3}
    # DeepSpeed works out the gradient's norm only when it clips.
    return run_options | ONE_REVEALING_STEP | layout | {"max_grad_norm": 1e9}


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("engine", EACH_ENGINE)
def test_every_engine_gives_the_stock_step(one_step, tmp_path, engine, method):
    check_step(one_step, tmp_path, engine, method, ranks=2)


@pytest.mark.sweep
@pytest.mark.parametrize("engine", EACH_ENGINE)
def test_every_engine_gives_it_with_two_groups_too(one_step, tmp_path, engine):
    check_step(one_step, tmp_path, engine, "lora" if engine in ("zero1", "zero2_offload", "zero3") else "full", ranks=4)


def check_step(one_step, tmp_path, engine, method, ranks):
    options = one_step | ENGINES[engine] | {"finetuning_type": method}
    if method == "lora":
        options["adapter_name_or_path"] = str(save_adapter(options["model_name_or_path"], tmp_path / "adapter"))
    train_on_ranks(ranks, options, train_dataset=ROWS)
    (assert_step_matches_stock if method == "full" else assert_adapter_step_matches_stock)(options, ROWS)


@pytest.mark.on_gpus_too
@pytest.mark.parametrize("engine", ["zero2", "zero3", "fsdp2"])
def test_bfloat16_with_a_tied_head_stays_near_float32(one_step, tiny_model, engine):
    options = one_step | ENGINES[engine] | {"bf16": True, "model_name_or_path": tiny_model(tie_word_embeddings=True)}
    train_on_ranks(2, options, train_dataset=ROWS)
    assert_step_matches_stock(options, ROWS, tolerance=0.05)


@pytest.mark.parametrize("engine", [swept("zero3"), "fsdp2"])
def test_a_sharded_head_computes_its_logits_only_once(one_step, monkeypatch, engine):
    monkeypatch.delattr(bridge, "token_losses_through")  # the way of heads with an adapter, which recomputes them
    train_on_ranks(2, options := one_step | ENGINES[engine], train_dataset=ROWS)
    assert_step_matches_stock(options, ROWS)


def test_zero3_gathers_a_tiled_mlp_no_more_often_than_a_whole_one(one_step, monkeypatch):
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

    gathered, gather = Counter(), PartitionedParameterCoordinator._PartitionedParameterCoordinator__all_gather_params_

    def counted(coordinator, weights, *args, **settings):
        gathered.update(weight.ds_id for weight in weights if weight.ds_numel == 32 * 48 and not weight.numel())
        return gather(coordinator, weights, *args, **settings)

    monkeypatch.setattr(
        PartitionedParameterCoordinator, "_PartitionedParameterCoordinator__all_gather_params_", counted
    )
    monkeypatch.setattr(tiled_mlp, "TILE_TOKENS", 8)
    options = one_step | AT_SCALE["zero3"] | {"per_device_train_batch_size": 1}

    def most_gathers(is_tiled):
        job = options | {"tiled_mlp": is_tiled, "overwrite_output_dir": True}
        return run_ranks(2, lambda: llamafactory_sp.train(job, train_dataset=rows) and max(gathered.values()))[0]

    rows = [ROWS[0], ROWS[1], ROWS[-1]]
    assert 3 <= most_gathers(False) >= most_gathers(True) >= 3
    assert_step_matches_stock(options, rows)


def test_zero3_trains_a_tiled_mlp_that_only_frozen_weights_precede(one_step, monkeypatch):
    monkeypatch.setattr(tiled_mlp, "TILE_TOKENS", 8)
    options = one_step | AT_SCALE["zero3"] | {"tiled_mlp": True, "finetuning_type": "freeze"}
    train_on_ranks(2, options | {"freeze_trainable_modules": "mlp"}, train_dataset=ROWS)
    before = load_stock(options["model_name_or_path"])
    for name, weight in before.named_parameters():
        weight.requires_grad_(".mlp." in name)
    assert_step_matches_stock(options, ROWS, before=before)


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_no_rank_ever_holds_the_whole_model(one_step, monkeypatch, engine):
    seen = {}
    assemble, train = building.assemble_model, run.train_and_record

    def spy_on_loading(*args, **settings):
        model = assemble(*args, **settings)
        seen["loaded"] = sum(weight.numel() for weight in model.parameters() if not isinstance(weight, LazyTensor))
        return model

    def spy_on_training(loop, *args):
        metrics = train(loop, *args)
        weight = loop.prepared.model.model.layers[0].mlp.up_proj.weight
        seen["held"] = (weight.to_local() if isinstance(weight, DTensor) else weight.ds_tensor).numel()
        seen["rotary"] = loop.prepared.model.model.rotary_emb.inv_freq.dtype
        return metrics

    monkeypatch.setattr(building, "assemble_model", spy_on_loading)
    monkeypatch.setattr(run, "train_and_record", spy_on_training)
    options = one_step | ENGINES[engine] | {"bf16": True}
    each = run_ranks(2, lambda: llamafactory_sp.train(options, train_dataset=ROWS) and seen)
    assert each == 2 * [{"loaded": 0, "held": 32 * 48 // 2, "rotary": torch.float32}]


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.on_gpus_too)])
@pytest.mark.parametrize("engine", ["zero2", "zero3", "fsdp2"])
def test_evaluation(one_step, engine, trains):
    options = one_step | ENGINES[engine] | {"do_train": trains, "do_eval": True, "learning_rate": 0.1}
    metrics = train_on_ranks(2, options, train_dataset=ROWS, eval_dataset=ROWS)
    model = load_stock(options["output_dir" if trains else "model_name_or_path"])
    assert metrics["eval_loss"] == pytest.approx(stock_loss(model, ROWS).item(), rel=1e-5)


@pytest.fixture
def optimizer_swap_as_on_gpus(monkeypatch):
    """Let accelerate swap the optimizer. A swap ends the run, since DeepSpeed's Adam would need a compiler."""

    def swap(optimizer):
        raise llamafactory_sp.UserError("swapped")

    monkeypatch.setattr(deepspeed, "_avoid_compiling", lambda config: None)
    monkeypatch.setattr(accelerate.accelerator, "map_pytorch_optim_to_deepspeed", swap)


@pytest.mark.parametrize(
    ("engine", "optimizer"),
    [
        case if case == ("zero2_offload", "adagrad") else swept(*case)
        for case in product(("zero2_offload", "zero3_offload"), ("sgd", "rmsprop", "adagrad"))
    ],
)
def test_under_offload_the_chosen_optimizer_steps(run_options, optimizer_swap_as_on_gpus, engine, optimizer):
    options = run_options | ENGINES[engine] | {"optim": optimizer, "learning_rate": 1e-3, "max_grad_norm": 0.0}
    options |= {"max_steps": 4, "sequence_parallel_size": 2}
    train_on_ranks(2, options, train_dataset=ROWS[:1])
    model = load_stock(options["model_name_or_path"])
    kind = {"sgd": torch.optim.SGD, "rmsprop": torch.optim.RMSprop, "adagrad": torch.optim.Adagrad}[optimizer]
    stock = kind(model.parameters(), lr=1e-3)
    schedule = get_linear_schedule_with_warmup(stock, 0, 4)
    expected = []
    for _ in range(4):
        loss = stock_loss(model, ROWS[:1])
        expected.append(loss.item())
        stock.zero_grad()
        loss.backward()
        stock.step()
        schedule.step()
    assert logged(options, "loss") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("optimizer", ["adamw_torch", swept("adamw_torch_fused")])
def test_under_offload_deepspeeds_faster_adam_replaces_adamw(run_options, optimizer_swap_as_on_gpus, optimizer):
    def one_rank():
        with pytest.raises(llamafactory_sp.UserError, match="swapped"):
            llamafactory_sp.train(run_options | ENGINES["zero2_offload"] | {"optim": optimizer}, train_dataset=ROWS)

    run_ranks(1, one_rank)


@pytest.mark.sweep
@pytest.mark.parametrize("engine", ["zero2_offload", "zero3_offload"])
def test_a_checkpoint_whose_optimizer_was_swapped_resumes_with_the_swap(run_options, optimizer_swap_as_on_gpus, engine):
    options = run_options | ENGINES[engine] | {"optim": "sgd", "save_strategy": "steps", "save_steps": 1}
    train_on_ranks(1, options | {"max_steps": 1}, train_dataset=ROWS)
    train_on_ranks(1, options | {"max_steps": 2}, train_dataset=ROWS)  # our own checkpoint asks for no swap
    (shard,) = Path(options["output_dir"]).glob("checkpoint-2/*/*optim_states.pt")
    state = torch.load(shard, weights_only=False)
    del state["ds_config"]["zero_force_ds_cpu_optimizer"]  # as earlier releases left it on GPUs
    torch.save(state, shard)
    record_path = shard.parents[1] / "llamafactory_sp.json"
    record = json.loads(record_path.read_text())
    record["files"][str(shard.relative_to(record_path.parent))] = shard.stat().st_size
    del record["checksums"]  # which those releases did not store
    record_path.write_text(json.dumps(record))

    def one_rank():
        with pytest.raises(llamafactory_sp.UserError, match="swapped"):
            llamafactory_sp.train(options | {"max_steps": 3}, train_dataset=ROWS)

    run_ranks(1, one_rank)


@pytest.mark.parametrize(
    ("zero", "expected"),
    [({"stage": 2}, True), ({"stage": 2, "overlap_comm": False}, False)],
    ids=["by default", "turned off"],
)
def test_zero2_overlaps_its_reductions(run_options, monkeypatch, zero, expected):
    monkeypatch.setattr(run, "train_and_record", lambda loop, *_: {"engine": loop.prepared.wrapped})
    monkeypatch.setattr(run, "conclude", lambda *_, **__: None)
    options = run_options | {"deepspeed": {"zero_optimization": zero}}

    def one_rank():
        return llamafactory_sp.train(options, train_dataset=ROWS[:1])["engine"].optimizer.overlap_comm

    assert run_ranks(1, one_rank) == [expected]


@pytest.mark.parametrize(
    ("engine", "ranks", "settings"),
    [
        ("zero1", 2, {"bf16": True}),
        swept("zero2", 2, {"bf16": True}),
        swept("zero2", 2, {}),
        swept("zero2_offload", 2, {"bf16": True}),
        *(swept(engine, ranks, {"bf16": True}) for engine in ("zero3", "fsdp2") for ranks in (1, 2)),
    ],
    ids=str,
)
def test_experts_start_on_16_bytes_after_a_weight_of_odd_size(
    one_step, tiny_model, monkeypatch, engine, ranks, settings
):
    grouped_mm = torch.nn.functional.grouped_mm
    offsets = []

    def watched(tokens, weight, **rest):
        offsets.append(weight.data_ptr() % 16)
        return grouped_mm(tokens, weight, **rest)

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", watched)
    model = tiny_model("qwen3_next", linear_num_key_heads=1, linear_num_value_heads=2)  # A_log has two values
    options = one_step | ENGINES[engine] | settings | {"model_name_or_path": model, "sequence_parallel_size": ranks}
    seen = run_ranks(ranks, lambda: llamafactory_sp.train(options, train_dataset=ROWS[:2]) and set(offsets))
    assert seen == [{0}] * ranks
    if not settings:  # in 16 bits a token may choose other experts
        assert_step_matches_stock(options, ROWS[:2])


def test_a_users_own_config_follows_the_ddp_curve(run_options, tmp_path):
    own = {
        "train_batch_size": 4,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "betas": "auto", "eps": 1e-8, "weight_decay": "auto"}},
        "flops_profiler": {"enabled": True, "profile_step": 1, "output_file": str(tmp_path / "profile.txt")},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
    }
    (tmp_path / "ds.json").write_text(json.dumps(own))
    options = run_options | {"sequence_parallel_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
    curves = []
    for engine in ({}, {"deepspeed": True, "deepspeed_config": tmp_path / "ds.json"}):
        train_on_ranks(2, options | engine | {"overwrite_output_dir": True}, train_dataset=ROWS)
        curves.append(logged(options, "loss"))
    assert curves[1] == pytest.approx(curves[0], rel=1e-4)
    assert "Flops Profiler" in Path(tmp_path, "profile.txt").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"deepspeed": {"train_batch_size": 9}},
            r"is 9 in the DeepSpeed config, but batch 3 x accumulation 3 x 2 ranks .* is 18",
        ),
        ({"deepspeed": {"bf16": {"enabled": True}}}, "contradicts the options:\n  bf16.enabled=True, but bf16"),
        ({"deepspeed": {"tensor_parallel": {"autotp_size": 2}}}, "tensor_parallel"),
        ({"deepspeed": "nowhere.json"}, "nowhere.json"),
        (ENGINES["zero3"] | {"finetuning_type": "lora", "quantization_bit": 4}, "cannot be sharded by ZeRO-3"),
        ({"fsdp": True, "fsdp_config": {"version": 1}}, "Only FSDP2"),
    ],
)
def test_refusals_come_before_the_weights(one_step, tiny_model, settings, message):
    options = one_step | settings | {"model_name_or_path": tiny_model(weights=False)}

    def one_rank():
        with pytest.raises(llamafactory_sp.UserError, match=message):
            llamafactory_sp.train(options, train_dataset=ROWS)

    run_ranks(2, one_rank)
