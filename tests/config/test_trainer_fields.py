"""Each field of TrainingArguments works, is refused by name before any harm, or is pointed out as having no effect."""

import json
import re
import threading
from dataclasses import fields
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from pathlib import Path

import pytest
import torch
from huggingface_hub import HfApi
from transformers import SchedulerType, TrainingArguments
from transformers.training_args import OptimizerNames

import llamafactory_sp
from llamafactory_sp.config.trainer import IGNORED_FIELDS
from llamafactory_sp.config.upstream import RENAMED
from llamafactory_sp.training.options import parse_options
from llamafactory_sp.training.setup import assembly, check_arguments
from tests.support.engines import ENGINES
from tests.support.models import token_rows
from tests.support.ranks import run_ranks
from tests.support.sweep import swept
from tests.support.training import load_stock, stock_loss

ROWS = token_rows(*((10 + 7 * number, 5) for number in range(5)))
HELD_OUT = [{"input_ids": [1, 2] * 9}] * 3
EVALUATING = {"eval_strategy": "steps", "eval_steps": 1}
SAVING = {"save_strategy": "steps", "save_steps": 1}
BEST = EVALUATING | SAVING | {"learning_rate": 0.05}
WORST = BEST | {"greater_is_better": True}  # as the last step has the lowest loss

# fmt: off
# Each of these changes the weights, the log or the files: its value, and the options that it is tried among.
CHANGES = {
    "per_device_train_batch_size": (2, {}), "num_train_epochs": (2, {}), "max_steps": (2, {}), "seed": (1, {}),
    "learning_rate": (0.02, {}), "lr_scheduler_type": ("cosine", {}), "warmup_steps": (2, {}), "data_seed": (1, {}),
    "lr_scheduler_kwargs": ({"num_cycles": 2}, {"lr_scheduler_type": "cosine"}), "optim": ("sgd", {}),
    "optim_args": ("momentum=0.9", {"optim": "sgd"}), "weight_decay": (0.5, {}), "adam_beta1": (0.5, {}),
    "adam_beta2": (0.5, {}), "adam_epsilon": (0.1, {}), "gradient_accumulation_steps": (2, {}),
    "max_grad_norm": (1e-6, {}), "label_smoothing_factor": (0.1, {}), "bf16": (True, {}),
    "logging_strategy": ("epoch", {}),
    "logging_steps": (2, {}), "logging_first_step": (True, {"logging_steps": 2}), "eval_strategy": ("steps", {}),
    "include_num_input_tokens_seen": ("all", {}), "eval_steps": (2, EVALUATING), "eval_delay": (3, EVALUATING),
    "eval_on_start": (True, {}), "save_only_model": (True, SAVING), "save_strategy": ("best", EVALUATING),
    "save_steps": (2, SAVING), "save_total_limit": (1, SAVING), "load_best_model_at_end": (True, WORST),
    "metric_for_best_model": ("loss", WORST | {"save_total_limit": 1}), "do_eval": (False, {}),
    "greater_is_better": (True, BEST | {"load_best_model_at_end": True}), "do_train": (False, {"do_eval": True}),
    "dataloader_drop_last": (True, {"gradient_accumulation_steps": 2}), "train_sampling_strategy": ("sequential", {}),
    "skip_memory_metrics": (False, {}),
}
# Each of these reaches the Trainer, and must leave the results alone.
KEEPS = {
    "torch_empty_cache_steps": 1, "log_on_each_node": True, "log_level": "info", "log_level_replica": "info",
    "disable_tqdm": False, "run_name": "mine", "use_cpu": True, "per_device_eval_batch_size": 2, "tf32": False,
    "ignore_data_skip": True, "full_determinism": True, "dataloader_num_workers": 1, "dataloader_pin_memory": False,
    "dataloader_persistent_workers": True, "dataloader_prefetch_factor": 3, "ddp_timeout": 99,
    "dataloader_multiprocessing_context": "fork", "ddp_find_unused_parameters": True, "ddp_bucket_cap_mb": 1,
    "ddp_broadcast_buffers": False, "activation_checkpointing": True,
    "activation_checkpointing_kwargs": {"every_n_layers": 2, "use_reentrant": False},
}
# Each of these has a value that cannot work here. The first name is the one that the refusal must give.
REFUSALS = [
    {"output_dir": None}, {"average_tokens_across_devices": False}, {"fp16": True}, {"torch_compile": True},
    {"torch_compile_backend": "eager"}, {"torch_compile_mode": "default"}, {"liger_kernel_config": {"rope": True}},
    {"use_cache": True}, {"neftune_noise_alpha": 5}, {"auto_find_batch_size": True}, {"include_for_metrics": ["loss"]},
    {"batch_eval_metrics": True}, {"enable_jit_checkpoint": True}, {"parallelism_config": "x"}, {"do_predict": True},
    {"dataloader_in_order": False}, {"label_names": ["x"]}, {"length_column_name": "x"}, {"ddp_backend": "mpi"},
    {"report_to": "wandb"}, {"report_to": "tensorbord"}, {"push_to_hub": True}, {"resume_from_checkpoint": "gone"},
    {"accelerator_config": {"split_batches": True}}, {"accelerator_config": {"unknown": 1}},
    {"accelerator_config": "gone.json"}, {"fsdp": True}, {"fsdp_config": {"cpu_offload": True}},
    {"deepspeed": {"zero_optimization": {"stage": 2}}},
    {"lr_scheduler_type": "cosine_with_min_lr"}, {"lr_scheduler_type": "warmup_stable_decay"},
    {"lr_scheduler_type": "reduce_lr_on_plateau"}, {"lr_scheduler_kwargs": {"cycles": 2}},
    {"lr_scheduler_kwargs": "min_lr=0"}, {"lr_scheduler_type": "polynomial", "warmup_steps": len(ROWS)},
    {"optim": "galore_adamw"}, {"optim": "lomo"}, {"optim": "adamw_torch_xla"}, {"optim_args": "amsgrad=True"},
    {"optim_args": "amsgrad"}, {"optim_args": "momentum=much", "optim": "sgd"},
    {"optim_args": "nesterov=true", "optim": "sgd"}, {"optim_args": "weight_decay=0.1", "optim": "sgd"},
    {"adam_beta1": 1}, {"adam_beta2": -0.1}, {"adam_epsilon": -1}, {"warmup_steps": -1}, {"log_level": "loud"},
    {"log_level_replica": "loud"}, {"include_num_input_tokens_seen": "some"}, {"debug": "tpu_metrics_debug"},
    {"save_strategy": "best"}, {"metric_for_best_model": "accuracy"}, {"logging_steps": 0}, {"ddp_bucket_cap_mb": 0},
    {"dataloader_multiprocessing_context": "thread"}, {"dataloader_prefetch_factor": 2},
    {"activation_checkpointing_kwargs": {"reentrant": True}}, {"torch_empty_cache_steps": 0},
    {"activation_checkpointing_kwargs": {"every_n_layers": 0}}, {"load_best_model_at_end": True, **EVALUATING},
]
# Each of these is named in a warning, and the run is the same without it.
IDLE = {
    "prediction_loss_only": True, "eval_do_concat_batches": False, "eval_use_gather_object": True,
    "eval_accumulation_steps": 2, "remove_unused_columns": False, "logging_nan_inf_filter": True,
    "save_on_each_node": True, "restore_callback_states_from_checkpoint": True, "ddp_static_graph": True,
    "optim_target_modules": "mlp", "project": "x", "trackio_space_id": "x", "trackio_bucket_id": "x",
    "trackio_static_space_id": "x", "hub_token": "x", "hub_private_repo": True, "hub_model_id": "x",
    "hub_strategy": "end", "hub_always_push": True, "hub_revision": "x",
    "dataloader_multiprocessing_context": "spawn", "dataloader_persistent_workers": True, "eval_steps": 2,
    "bf16_full_eval": True, "fp16_full_eval": True,
}
# fmt: on


def test_every_field_is_accounted_for():
    known = {*CHANGES, *KEEPS, *IDLE, *(next(iter(settings)) for settings in REFUSALS), *RENAMED}
    assert {field.name for field in fields(TrainingArguments)} - known == {"local_rank"}  # a launcher's, never read
    assert IGNORED_FIELDS.keys() <= IDLE.keys()


@pytest.fixture
def refusal(run_options, monkeypatch):
    """Of a run that would overwrite an earlier one. It must load no weights, and leave every file as it is."""
    folder, earlier = Path(run_options["output_dir"]), ("trainer_log.jsonl", "all_results.json", "checkpoint-1/x")
    for name in earlier:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    monkeypatch.setattr(assembly, "load_weights", None)
    monkeypatch.setattr(check_arguments, "get_token", lambda: None)

    def refuse(settings):
        options = run_options | {"overwrite_output_dir": True} | settings
        with pytest.raises(llamafactory_sp.UserError) as error:
            llamafactory_sp.train(options, train_dataset=ROWS, eval_dataset=HELD_OUT)
        files = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}
        assert files == {name: name for name in earlier}
        return str(error.value)

    return refuse


@pytest.mark.parametrize("settings", REFUSALS, ids=str)
def test_a_value_that_cannot_work_is_refused_by_name_before_any_harm(refusal, settings):
    assert next(iter(settings)) in refusal(settings)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        swept({"deepspeed": {"optimizer": {"type": "AdamX"}}}, "AdamX"),
        swept({"deepspeed": {"scheduler": {"type": "WarmupLr"}}}, "WarmupLr"),
        ({"deepspeed": {"zero_optimization": {"stage": 2, "overlap": True}}}, "overlap"),
        swept({"deepspeed": {"scheduler": {"type": "WarmupLR", "params": {"warmup": 2}}}}, "'warmup'"),
        swept({"deepspeed": {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 9}}}}, "make it 5"),
        ({"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED"}}, "state_dict_type"),
        swept({"deepspeed": {"optimizer": {"type": "AdamW", "params": {"beta": 0.9}}}}, "no beta"),
        ({"fsdp": True, "optim": "lomo"}, "inside the backward pass"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_so_is_one_that_an_engine_cannot_take(refusal, settings, named):
    assert named in run_ranks(1, lambda: refusal(settings))[0]


@pytest.mark.sweep
def test_the_keys_of_fsdp_config_are_checked(run_options, caplog):
    def messages():
        config = {"fsdp_offload_params": True, "transformer_layer_cls_to_wrap": "Block"}
        with pytest.raises(llamafactory_sp.UserError, match=r"fsdp_config cannot be used: .* class Block"):
            llamafactory_sp.train(run_options | {"fsdp": True, "fsdp_config": config}, train_dataset=ROWS)
        return caplog.text

    assert "Without effect in fsdp_config: offload_params." in run_ranks(1, messages)[0]


def test_a_hub_that_turns_the_token_down_is_found_out_first(refusal, monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(401)

        def do_GET(self):
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(check_arguments, "create_repo", HfApi().create_repo)
        message = refusal({"push_to_hub": True, "hub_token": "made-up"})
        server.shutdown()
    assert re.match("push_to_hub cannot be used: .*401", message)


@pytest.mark.parametrize("name", IDLE)
def test_a_field_without_effect_is_pointed_out(caplog, name):
    parse_options({name: IDLE[name]})
    assert re.fullmatch(f"Without effect .*: {name}.", *caplog.messages)


@pytest.fixture(scope="module")
def outcomes():
    return {}


@pytest.fixture
def outcome(run_options, tmp_path, outcomes):
    """Of a run on a group of two ranks: its weights, its log without the clock, and its files."""
    numbers = count()

    def run(settings):
        if (key := repr(settings)) in outcomes:
            return outcomes[key]
        folder = tmp_path / str(next(numbers))
        options = run_options | {"sequence_parallel_size": 2, "learning_rate": 0.01, "output_dir": folder} | settings
        metrics = run_ranks(2, lambda: llamafactory_sp.train(options, train_dataset=ROWS, eval_dataset=HELD_OUT))[0]
        lines = [json.loads(line) for line in (folder / "trainer_log.jsonl").read_text().splitlines()]
        saved = [path.read_bytes() for path in folder.glob("model.safetensors")]
        log = [
            round(line[name], 5) for line in lines for name in ("current_steps", "loss", "eval_loss") if name in line
        ]
        files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
        arguments = [torch.load(path, weights_only=False) for path in folder.glob("training_args.bin")]
        outcomes[key] = (saved, log, files, metrics.keys() - {"total_flos"}), arguments
        return outcomes[key]

    return run


@pytest.mark.sweep
@pytest.mark.parametrize("name", CHANGES)
def test_a_field_has_its_effect(outcome, name):
    value, among = CHANGES[name]
    assert outcome(among | {name: value})[0] != outcome(among)[0]


@pytest.mark.sweep
def test_the_other_fields_reach_the_trainer_and_change_no_result(outcome):
    results, (arguments,) = outcome(KEEPS)
    assert {name: getattr(arguments, name) for name in KEEPS} == KEEPS
    assert results == outcome({})[0]


@pytest.mark.sweep
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_the_fields_without_effect_have_none(outcome, engine):
    among = ENGINES[engine] | {"gradient_accumulation_steps": 2}
    assert outcome(among | IDLE)[0] == outcome(among)[0]


@pytest.mark.sweep
def test_debug_works_in_one_process_and_is_passed_over_on_more(outcome, run_options, monkeypatch):
    assert outcome({"debug": "underflow_overflow"})[0] == outcome({})[0]
    monkeypatch.setattr(torch.nn.functional, "silu", lambda values, **_: values / 0)
    with pytest.raises(ValueError, match="DebugUnderflowOverflow"):
        llamafactory_sp.train(run_options | {"debug": "underflow_overflow"}, train_dataset=ROWS)


@pytest.fixture(scope="module")
def untrained_loss(tiny_model):
    return stock_loss(load_stock(tiny_model()), ROWS).item()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "choice"),
    [*(("optim", one.value) for one in OptimizerNames), *(("lr_scheduler_type", one.value) for one in SchedulerType)],
)
def test_every_optimizer_and_schedule_trains_or_is_refused_before_loading(
    run_options, monkeypatch, untrained_loss, name, choice
):
    loaded, load = [], assembly.load_weights
    monkeypatch.setattr(assembly, "load_weights", lambda *args, **named: loaded.append(True) or load(*args, **named))
    options = run_options | EVALUATING | {name: choice, "max_steps": 3, "learning_rate": 1e-3}
    try:
        after = llamafactory_sp.train(options, train_dataset=ROWS, eval_dataset=ROWS)["eval_loss"]
    except llamafactory_sp.UserError as error:
        is_sound = choice in str(error) and not loaded
    else:
        is_sound = after < untrained_loss - 1e-5  # by more than rounding
    assert is_sound


def test_max_length_in_place_of_cutoff_len_is_refused():
    options = {"dataset": "chats.jsonl", "max_length": 32768}
    with pytest.raises(llamafactory_sp.UserError, match="samples would be cut to 2048 tokens"):
        parse_options(options)
    assert parse_options(options | {"cutoff_len": 4096}).data.cutoff_len == 4096
