"""What a run says, and when it logs, evaluates and saves."""

import gzip
import json
import logging
import re
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import llamafactory_sp
from llamafactory_sp.cli.main import main
from llamafactory_sp.config.options import SECTIONS
from llamafactory_sp.config.reference import entries
from llamafactory_sp.data.batching.shards import ShardBuilder
from llamafactory_sp.devices.phases import PREFIX
from llamafactory_sp.training.checkpoints.saving import Checkpointer
from llamafactory_sp.training.loop import Loop
from llamafactory_sp.training.options import parse_options
from llamafactory_sp.training.reporting import throughput
from tests.support.commands import run_command
from tests.support.data import chat, json_lines
from tests.support.engines import ENGINES
from tests.support.models import token_rows
from tests.support.ranks import run_ranks
from tests.support.sweep import swept
from tests.support.training import load_stock, logged, stock_loss

ROWS = token_rows(*((10 + 10 * number, 5) for number in range(8)))
HELD_OUT = [{"input_ids": [1, 2] * 9}]


def log_lines(options):
    return [json.loads(line) for line in Path(options["output_dir"], "trainer_log.jsonl").read_text().splitlines()]


def block_of(options, ranks, caplog, **settings):
    def one_rank():
        llamafactory_sp.train(options, train_dataset=ROWS)
        return [message for message in caplog.messages if message.startswith("This run")]

    (block,) = run_ranks(ranks, one_rank, **settings)[0]
    return block


@pytest.mark.parametrize(("engine", "name"), [("ddp", "DDP"), swept("zero3", "ZeRO-3")])
def test_the_opening_block(run_options, caplog, engine, name):
    options = run_options | ENGINES[engine] | {"sequence_parallel_size": 2, "gradient_accumulation_steps": 2}
    options |= {"finetuning_type": "lora", "lora_target": "o_proj", "lora_rank": 2}
    base = load_stock(options["model_name_or_path"])
    adapter = sum(2 * sum(layer.self_attn.o_proj.weight.shape) for layer in base.model.layers)
    total = base.num_parameters() + adapter
    assert block_of(options, 4, caplog, ranks_per_machine=2).splitlines() == [
        "This run:",
        "  Ranks: 4 on 2 machines (CPU).",
        "  Groups: 2 of 2 ranks, with a zigzag ring, and other widths where they balance a step.",
        f"  Engine: {name}.",
        "  Attention in float32: torch CPU flash attention.",
        "  Fused: nothing.",
        f"  Parameters: {adapter:,} of {total:,} are trained ({adapter / total:.2%}, lora).",
        "  Training data: 8 samples in 8 packs, 360 tokens.",
        "  A step: 4 packs (batch 1 x accumulation 2 x 2 groups), 180 tokens on average.",
        "  Steps: 2, 2 to an epoch.",
    ]
    assert logged(options, "trained_tokens")[0] + logged(options, "trained_tokens")[1] == 360


@pytest.mark.sweep
def test_the_block_of_a_stream_counts_its_first_step(run_options, caplog):
    options = run_options | {"streaming": True, "max_steps": 1, "per_device_train_batch_size": 2}
    block = block_of(options, 2, caplog)
    assert f"{logged(options, 'trained_tokens')[0]} tokens in the first." in block


@pytest.mark.sweep
def test_the_block_counts_quantised_weights_whole(run_options, caplog):
    options = run_options | {"finetuning_type": "lora", "max_steps": 1, "overwrite_output_dir": True}
    plain, quantised = (block_of(options | more, 1, caplog) for more in ({}, {"quantization_bit": 4}))
    assert quantised == plain


OUR_LINES = (
    r"Tokenising .*|First sample, .*|<\|im_start\|>.*|.*<\|im_end\|>|⟧|This run:|  [A-Z][\w ]+: .*\."
    r"|step \d/\d  .*|(Reading the config|Checking the model|Preparing the data|Loading the weights|Setting up).*"
    r"|Checking the files of .*|Starting step \d of \d.|Saving the model."
    r"|Peak memory .*|(Training|Held-out) loss: .*|The model and the logs are in .*|Resuming from .*"
    r"|There are new tokens.*|vLLM cannot load this adapter.*|The merged model is in .*"
    r"|Loading the teacher .*|The teacher takes .*"
)


@pytest.fixture
def healthy(run_options, tmp_path):
    """Writes the config of a run with evaluation, accumulation and checkpoints."""

    def write(engine, method):
        (tmp_path / "rows.jsonl").write_text(json_lines(chat(f"Question {number}?", "Yes.") for number in range(6)))
        options = run_options | ENGINES[engine] | {"dataset": str(tmp_path / "rows.jsonl"), "val_size": 2, "bf16": True}
        options |= {"finetuning_type": method, "sequence_parallel_size": 2, "gradient_accumulation_steps": 2}
        options |= {"add_special_tokens": "<new>"}
        (tmp_path / "run.json").write_text(json.dumps(options | {"save_strategy": "steps", "max_steps": 1}))
        return str(tmp_path / "run.json")

    return write


def assert_all_is_ours(output):
    assert [line for line in output.splitlines() if not re.fullmatch(OUR_LINES, line)] == []
    assert (output.count("This run:"), output.count(" tokens/s ")) == (1, 1)


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(
    ("engine", "method"),
    [("zero2", "lora"), swept("ddp", "lora"), swept("zero3_offload", "lora"), swept("fsdp2", "full")],
)
def test_a_healthy_run_on_two_machines_says_each_thing_once_and_no_library_speaks(healthy, capfd, engine, method):
    config = healthy(engine, method)

    def outside_pytest(steps):
        logging.root.handlers.clear()
        warnings.showwarning = lambda message, *_, **__: print(message)
        return main(["train", config, f"max_steps={steps}"])

    capfd.readouterr()
    for steps in (1, 2) if method == "full" else (1,):
        assert run_ranks(2, partial(outside_pytest, steps), ranks_per_machine=1) == [0, 0]
        assert_all_is_ours("".join(capfd.readouterr()))


@pytest.mark.sweep
def test_nor_does_one_as_the_real_command_starts_resumes_and_ends(healthy, monkeypatch):
    monkeypatch.delenv("DS_ACCELERATOR")  # which users do not set
    config = healthy("zero2", "full")
    for steps in (1, 2):
        assert_all_is_ours(run_command("llamafactory-sp", "train", config, f"max_steps={steps}"))


def test_a_resumed_run_takes_the_new_cadence(run_options):
    options = run_options | {"save_strategy": "steps", "eval_strategy": "steps"}
    for steps, cadence in ((2, (1, 1, 1)), (8, (3, 4, 0.6))):
        settings = dict(zip(("save_steps", "logging_steps", "eval_steps"), cadence, strict=True), max_steps=steps)
        llamafactory_sp.train(options | settings, train_dataset=ROWS, eval_dataset=HELD_OUT)
    assert sorted(int(path.name[11:]) for path in Path(options["output_dir"]).glob("checkpoint-*")) == [1, 2, 3, 6, 8]
    for name, steps in (("loss", [1, 2, 4, 8]), ("eval_loss", [1, 2, 5, 8])):
        assert [line["current_steps"] for line in log_lines(options) if name in line] == steps


def test_the_best_steps_loss_is_not_logged_as_the_lasts(run_options, caplog):
    options = run_options | {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    options |= {"load_best_model_at_end": True, "learning_rate": 0.05}
    metrics = llamafactory_sp.train(options, train_dataset=ROWS, eval_dataset=HELD_OUT)
    losses = [(line["current_steps"], line["eval_loss"]) for line in log_lines(options) if "eval_loss" in line]
    step, best = min(losses, key=lambda pair: pair[1])
    assert ([step for step, _ in losses], step < 8) == ([2, 4, 6, 8], True)
    assert metrics["eval_loss"] == best == pytest.approx(stock_loss(load_stock(options["output_dir"]), HELD_OUT).item())
    assert f"Held-out loss: {best:.4f}." in caplog.text
    assert f"those of step {step}," in caplog.text


def test_held_out_rows_are_evaluated_unless_that_is_turned_off(run_options, caplog):
    assert "eval_loss" in llamafactory_sp.train(run_options | {"val_size": 2, "max_steps": 1}, train_dataset=ROWS)
    assert not parse_options(run_options | {"val_size": 2, "do_eval": False}).trainer.evaluates
    assert caplog.text.count("val_size holds rows out, but evaluation is off") == 1


@pytest.mark.parametrize(("given", "size"), [({}, 3), ({"per_device_eval_batch_size": 8}, 8)])
def test_evaluation_takes_the_training_batch_size(given, size):
    assert parse_options({"per_device_train_batch_size": 3} | given).trainer.per_device_eval_batch_size == size


@pytest.mark.parametrize(
    ("command", "listed", "left_out"),
    [
        ("train", {"lora_rank", "dataset", "plot_loss"}, {"export_dir", "tiny", "dump"}),
        ("export", {"export_dir", "adapter_name_or_path", "template"}, {"lora_rank", "dataset", "max_tokens"}),
        ("verify", {"tiny", "max_tokens", "sequence_parallel_size"}, {"export_dir", "plot_loss"}),
        ("inspect", {"dump", "dataset", "cutoff_len"}, {"lora_rank", "tiny"}),
        ("env", set(), {"dataset"}),
    ],
)
def test_each_command_lists_its_own_options(capsys, command, listed, left_out):
    assert main([command, "--help"]) == 0
    shown = set(re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE))
    assert (listed - shown, left_out & shown) == (set(), set())


def test_every_option_is_in_some_commands_help(capsys):
    assert [main([command, "--help"]) for command in ("train", "export")] == [0, 0]
    shown = set(re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE))
    assert shown == {name for section in SECTIONS.values() for name, _, _ in entries(section)}


def test_loading_counts_in_the_speed_but_evaluation_and_saving_do_not(run_options, monkeypatch):
    clock = SimpleNamespace(now=0)

    def taking(seconds, function):
        def slow(*args, **named):
            clock.now += seconds
            return function(*args, **named)

        return slow

    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(ShardBuilder, "build", taking(4, ShardBuilder.build))
    monkeypatch.setattr(Loop, "compute_loss", taking(1, Loop.compute_loss))
    monkeypatch.setattr(Checkpointer, "save", taking(100, Checkpointer.save))
    options = run_options | {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}
    options |= {"save_strategy": "steps", "save_steps": 3}
    llamafactory_sp.train(options, train_dataset=token_rows(*[(30, 5)] * 4), eval_dataset=HELD_OUT)
    # Each step loads the next one, so the first loads two and the last none.
    assert logged(options, "tokens_per_second") == [round(30 / seconds, 1) for seconds in (9, 5, 5, 1)]
    assert not any("mfu" in line for line in log_lines(options))  # a CPU has no data sheet


@pytest.mark.parametrize(
    ("engine", "ranks", "steps", "first"), [("ddp", 1, 6, 4), swept("ddp", 1, 2, 1), swept("zero3", 2, 4, 3)]
)
def test_a_profile_names_the_phases_of_its_steps(run_options, engine, ranks, steps, first):
    options = run_options | ENGINES[engine] | {"max_steps": steps, "profile_steps": 2, "sequence_parallel_size": ranks}
    run_ranks(ranks, lambda: llamafactory_sp.train(options, train_dataset=ROWS))
    paths = sorted(Path(options["output_dir"], "profile").iterdir())
    assert [path.name for path in paths] == [f"from-step-{first}-rank-{rank}.json.gz" for rank in range(ranks)]
    events = json.loads(gzip.decompress(paths[-1].read_bytes()))["traceEvents"]
    phases = Counter(event["name"].removeprefix(PREFIX) for event in events if event["name"].startswith(PREFIX))
    assert [phases[name] for name in ("forward", "backward", "optimizer step")] == [2, 2, 2]
    assert phases["loading the batch"] == 6  # agreeing on it, moving it to the device, and reading the next


def test_a_profile_that_cannot_be_written_stops_no_run(run_options, caplog):
    Path(run_options["output_dir"]).mkdir(exist_ok=True)
    Path(run_options["output_dir"], "profile").touch()
    assert llamafactory_sp.train(run_options | {"max_steps": 1, "profile_steps": 1}, train_dataset=ROWS)["train_loss"]
    assert "The profile could not be written" in caplog.text
