"""Every way of starting a job, as real processes on loopback."""

import json
import os
import re
import signal
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import yaml
from torch.utils.data._utils import signal_handling

from llamafactory_sp.cli.main import main
from tests.support.commands import TRAIN_SCRIPT, finish, run_command, started
from tests.support.failures import survivors
from tests.support.jobs import ZERO2, Job, wait_for_a_step
from tests.support.ranks import free_port, run_ranks
from tests.support.sweep import swept


@pytest.fixture
def job(run_options, tmp_path):
    return Job(run_options, tmp_path)


def loopback():
    return "--master_addr", "127.0.0.1", "--master_port", free_port()


def test_three_ranks_with_a_flag_over_the_file(job):
    assert run_ranks(3, lambda: main(["train", "--sequence_parallel_size", "3", str(job.config)])) == [0, 0, 0]
    job.check()


def test_a_bare_torchrun_is_told_the_command():
    output = run_command("torchrun", *loopback(), TRAIN_SCRIPT, "--sequence_parallel_size", 2, status=1)
    assert output.count("torchrun --nproc_per_node 2 src/train.py --sequence_parallel_size 2") == 1
    assert "llamafactory_sp/" not in output


def test_a_size_that_does_not_divide_the_ranks_is_reported_once(job, capfd):
    assert run_ranks(3, lambda: main(["train", str(job.config)])) == [2, 2, 2]
    assert (
        capfd.readouterr().err == "Error: sequence_parallel_size=2 does not divide the 3 launched ranks. Use 1 or 3.\n"
    )


def test_the_deepspeed_launcher(job):
    run_command(
        "deepspeed", "--num_gpus", 2, *loopback(), TRAIN_SCRIPT, job.config, "--deepspeed", "--deepspeed_config", ZERO2
    )
    job.check()


def test_accelerate_launch(job):
    ranks = "--multi_gpu", "--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()
    run_command("accelerate", "launch", *ranks, TRAIN_SCRIPT, job.config)
    job.check()


@pytest.mark.parametrize("launcher", ["torchrun", swept("deepspeed")])
def test_a_group_across_two_machines_without_a_shared_folder(job, tmp_path, launcher):
    (tmp_path / "hosts").write_text("first slots=1\nsecond slots=1\n")
    nodes = ("--nnodes", 2) if launcher == "torchrun" else ("--hostfile", tmp_path / "hosts", "--no_ssh")
    command = launcher, *nodes, *loopback()
    own = "output_dir=out", "cache_dir=cache", *(() if launcher == "torchrun" else ("--deepspeed", ZERO2))
    with ExitStack() as stack:
        machines = []
        for node in range(2):
            (folder := tmp_path / f"machine-{node}").mkdir()
            machines.append(
                stack.enter_context(started(*command, "--node_rank", node, TRAIN_SCRIPT, job.config, *own, cwd=folder))
            )
        for machine in machines:
            finish(machine)
    job.check(output_dir=tmp_path / "machine-0" / "out")
    assert len({(tmp_path / f"machine-{node}/out/model.safetensors").read_bytes() for node in range(2)}) == 1


def test_our_launcher_saves_on_sigterm_and_then_finishes_cleanly(job, tmp_path):
    command = "llamafactory-sp", "train", job.config, "learning_rate=0.01", "--log_dir", tmp_path / "logs", "tf32=true"
    with started(*command, "max_steps=100000", "dataloader_num_workers=1") as process:
        wait_for_a_step(job, process)
        process.terminate()
        last_line = finish(process, 128 + signal.SIGTERM).splitlines()[-1]
    step = int(
        re.fullmatch(
            r"Stopped after saving checkpoint-(\d+)\. The same command resumes from checkpoint-\1\.", last_line
        )[1]
    )

    output = run_command(*command, f"max_steps={step + 1}", "disable_tqdm=false")
    assert [output.count(phrase) for phrase in ("Resuming from", "tf32 is ignored", "First sample")] == [1, 1, 1]
    assert not re.search("Traceback|destroy_process_group|nccl|UserWarning", output)
    assert json.loads(Path(job.options["output_dir"], "trainer_state.json").read_text())["global_step"] == step + 1
    assert all("Resuming from" in (tmp_path / "logs" / f"rank-{rank}.log").read_text() for rank in range(2))


@pytest.mark.sweep
def test_our_launcher_ends_with_the_rank_that_died(job, tmp_path):
    command = "llamafactory-sp", "train", job.config, "learning_rate=0.01", "--log_dir", tmp_path / "logs"
    with started(*command, "max_steps=100000") as process:
        wait_for_a_step(job, process)
        os.kill(int(re.search(r"process (\d+)", (tmp_path / "logs" / "rank-1.log").read_text())[1]), signal.SIGKILL)
        output = finish(process, 1)
    assert output.splitlines()[-1].startswith("Error: rank 1 was killed")
    assert "Traceback" not in output


@pytest.mark.sweep
def test_the_ranks_and_their_workers_end_with_our_launcher(job):
    command = "llamafactory-sp", "train", job.config, "max_steps=100000000", "dataloader_num_workers=1"
    with started(*command, "dataloader_persistent_workers=true") as process:  # others pause between two epochs
        wait_for_a_step(job, process)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        assert len(descendants) >= 4
        assert survivors(descendants) == []


def test_a_loader_worker_survives_a_stop_signal_while_it_starts(job, monkeypatch):
    """SLURM signals every process of a step, and workers start anew for each epoch and evaluation."""
    install = signal_handling._set_worker_signal_handlers
    monkeypatch.setattr(
        signal_handling, "_set_worker_signal_handlers", lambda: install() or os.kill(os.getpid(), signal.SIGTERM)
    )
    arguments = ["train", str(job.config), "dataloader_num_workers=1"]
    assert run_ranks(2, lambda: main(arguments)) == [0, 0]
    job.check()


@pytest.mark.sweep
def test_loader_workers_do_not_hold_up_the_exit(job):
    script = (
        "import llamafactory_sp, sys\n"
        "from llamafactory_sp.data.batching.loader import ShardLoader\n"
        "kept, start = [], ShardLoader.__iter__\n"
        "ShardLoader.__iter__ = lambda loader: kept.append(start(loader)) or kept[-1]\n"
        "llamafactory_sp.train(sys.argv[1])"
    )
    workers = {"dataloader_num_workers": 1, "per_device_train_batch_size": 1, "template": None}
    job.config.write_text(yaml.safe_dump(job.options | workers))
    assert "The model and the logs are in" in run_command("python", "-c", script, job.config)


@pytest.mark.sweep
def test_our_launcher_prints_a_mistake_last_and_once(job):
    output = run_command("llamafactory-sp", "train", job.config, "dataset=nowhere", status=2)
    assert output.count("Error") == 1
    assert re.match("Error: .*nowhere", output.splitlines()[-1])


def test_our_launcher_starts_no_absurd_number_of_ranks(job, monkeypatch, capsys):
    monkeypatch.setattr("llamafactory_sp.cli.launch._run_ranks", None)
    assert main(["train", str(job.config), "sequence_parallel_size=100000"]) == 2
    assert "100,000 ranks on one machine are more than the limit of 256" in capsys.readouterr().err


def test_env(capsys):
    assert main(["env"]) == 0
    assert re.search(r"(?s)transformers: +5.*Attention in bfloat16: +torch CPU flash", capsys.readouterr().out)
