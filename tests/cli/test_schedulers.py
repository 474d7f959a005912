"""Processes that have the variables of SLURM, mpirun or a Kubernetes operator, on loopback."""

import json
import os
import re
import signal
import sys
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator

import llamafactory_sp
from llamafactory_sp.cli import launch
from llamafactory_sp.cli.main import main
from llamafactory_sp.distributed import placement
from llamafactory_sp.distributed.joining import join_world
from llamafactory_sp.training.engines.fsdp import Fsdp
from llamafactory_sp.training.engines.prepared import make_accelerator
from llamafactory_sp.training.setup import assembly
from tests.support.commands import ROOT, TRAIN_SCRIPT, finish, started
from tests.support.engines import ENGINES
from tests.support.jobs import ZERO2, Job, wait_for_a_step
from tests.support.ranks import free_port, run_ranks
from tests.support.sweep import in_turns, swept, swept_except

NO_LAUNCHER = dict.fromkeys(("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
MEETING = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29511}
BATCH_SCRIPT = {"ENVIRONMENT": "BATCH", "SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS": 8}


def srun(task, tasks=2, nodes=1):
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_NTASKS": tasks, "SLURM_STEP_NUM_TASKS": tasks}
    place = {"SLURM_PROCID": task, "SLURM_LOCALID": task % (tasks // nodes), "SLURM_NODEID": task // (tasks // nodes)}
    return step | place | {"SLURM_NNODES": nodes, "SLURM_STEP_NUM_NODES": nodes}


def pytorch_job(pod, pods, ranks):
    """Kubeflow's. WORLD_SIZE counts ranks, though RANK counts pods."""
    return {
        "RANK": pod,
        "WORLD_SIZE": pods * ranks,
        "PET_NODE_RANK": pod,
        "PET_NNODES": pods,
        "PET_NPROC_PER_NODE": ranks,
    }


ONE_TASK_A_RANK = {
    "srun": srun,
    "srun's least": lambda task: {"SLURM_PROCID": task, "SLURM_LOCALID": task, "SLURM_NTASKS": 2},
    "no LOCAL_RANK": lambda task: {"RANK": task, "WORLD_SIZE": 2},
    "mpirun": lambda task: {
        f"OMPI_COMM_WORLD_{k}": v for k, v in {"RANK": task, "LOCAL_RANK": task, "SIZE": 2}.items()
    },
    "a batch script's RANK": lambda task: srun(task) | {"RANK": 0, "WORLD_SIZE": 2},
}


@pytest.fixture
def job(run_options, tmp_path):
    return Job(run_options, tmp_path)


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda descriptor: False)

    def use(variables):
        monkeypatch.setattr(os, "environ", os.environ | {name: str(value) for name, value in variables.items()})

    return use


def run_tasks(scheduler, function, count=2):
    return run_ranks(count, function, variables=lambda task: NO_LAUNCHER | scheduler(task))


# DeepSpeed and accelerate each look for a scheduler in their own way, so every scheduler meets both.
SCHEDULED = in_turns(ONE_TASK_A_RANK, ("zero2", "zero3")) + in_turns(ONE_TASK_A_RANK, ("fsdp2", "ddp"))


@pytest.mark.parametrize(
    ("scheduler", "engine"), swept_except(SCHEDULED, ("srun's least", "ddp"), ("no LOCAL_RANK", "zero2"))
)
def test_a_task_for_each_rank_trains_one_job(job, capfd, scheduler, engine):
    arguments = ["train", str(job.config), *(f"{name}={value}" for name, value in ENGINES[engine].items())]
    assert run_tasks(ONE_TASK_A_RANK[scheduler], lambda: main(arguments)) == [0, 0]
    job.check()
    assert capfd.readouterr().out.count("First sample") == 1


@pytest.mark.sweep
def test_the_api_under_srun_keeps_two_groups_in_step(job):
    options = job.options | {"per_device_train_batch_size": 1, "template": None}
    run_tasks(srun, lambda: llamafactory_sp.train(options))
    job.check()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (srun(1, tasks=2, nodes=2), (2, 1, 8)),
        (srun(1, tasks=2, nodes=2) | {"NNODES": 2, "NODE_RANK": 0}, (2, 1, 8)),  # as a batch script exports them
        (BATCH_SCRIPT, (1, 0, 8)),  # with no srun
        (srun(0, tasks=1), (1, 0, 8)),
        (pytorch_job(2, pods=3, ranks=4), (3, 2, 4)),
        (pytorch_job(2, pods=3, ranks=1) | {"PET_NPROC_PER_NODE": "auto"}, (3, 2, 8)),
        ({"PET_NNODES": 4, "PET_NODE_RANK": 3, "PET_NPROC_PER_NODE": "gpu"}, (4, 3, 8)),
        ({"RANK": 1, "WORLD_SIZE": 2, "FORCE_TORCHRUN": 1}, (2, 1, 8)),
        ({"RANK": 1, "WORLD_SIZE": 2, "NPROC_PER_NODE": 4}, (2, 1, 4)),
        ({"RANK": 0, "WORLD_SIZE": 1}, (1, 0, 8)),
        ({"NNODES": 2, "NODE_RANK": 1}, (2, 1, 8)),
    ],
)
def test_a_task_for_each_machine_starts_its_ranks(job, environment, monkeypatch, variables, expected):
    asked = []
    environment(MEETING | variables)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(launch.torchrun, "run", lambda flags: asked.append(launch.torchrun.config_from_args(flags)[0]))
    assert main(["train", str(job.config)]) == 0
    (config,) = asked
    assert (config.max_nodes, config.rdzv_configs["rank"], config.nproc_per_node) == expected
    assert config.rdzv_endpoint == "127.0.0.1:29511"


def test_an_operators_elastic_job_keeps_its_own_rendezvous(job, environment, monkeypatch):
    asked = []
    environment({"PET_NNODES": "2:4", "PET_RDZV_ENDPOINT": "127.0.0.1:29511", "PET_RDZV_BACKEND": "c10d"})
    monkeypatch.setattr(launch.torchrun, "run", lambda flags: asked.append(launch.torchrun.config_from_args(flags)[0]))
    assert main(["train", str(job.config)]) == 0
    assert [(one.min_nodes, one.max_nodes, one.rdzv_backend) for one in asked] == [(2, 4, "c10d")]


@pytest.mark.parametrize(("variables", "is_terminal"), [(BATCH_SCRIPT, False), (srun(0, tasks=8), True)])
def test_a_batch_script_or_a_shell_waits_for_no_other_task(environment, monkeypatch, variables, is_terminal):
    environment(variables)
    monkeypatch.setattr(os, "isatty", lambda descriptor: is_terminal)
    assert (placement.may_start_ranks(), placement.machines(gpus=8, group_size=2)) == (True, (1, 0, 8))


def test_a_rank_under_a_launcher_ignores_the_scheduler(environment):
    environment(srun(1, nodes=2) | pytorch_job(1, 2, 8) | {"RANK": 11, "LOCAL_RANK": 3, "FORCE_TORCHRUN": 1})
    placement.become_rank()
    assert (placement.may_start_ranks(), os.environ["RANK"], os.environ["WORLD_SIZE"]) == (False, "11", "16")


@pytest.mark.parametrize(
    ("variables", "may_launch", "message"),
    [
        (srun(0), True, "MASTER_ADDR and MASTER_PORT are not set.*scontrol show hostnames"),
        (srun(0) | {"SLURM_PTY_PORT": 33661}, True, "task 0 of 2, but MASTER_ADDR"),  # typed into salloc's shell
        (srun(0, nodes=2) | {"MASTER_PORT": 29511}, True, "2 machines, but MASTER_ADDR is not set"),
        ({"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}, True, "MASTER_PORT is not set"),
        ({"RANK": 1}, True, "RANK is 1, but WORLD_SIZE is 1"),
        ({"RANK": "first", "WORLD_SIZE": 2}, True, "variable RANK must be a whole number"),
        (MEETING | {"NNODES": 2, "NODE_RANK": 2}, True, "machine 2, but NNODES is 2"),
        (MEETING | pytorch_job(0, 2, 8), False, "Run `llamafactory-sp train` or torchrun on each machine"),
        (MEETING | {"PET_NNODES": 2, "PET_NODE_RANK": 1}, False, "Run `llamafactory-sp train` or torchrun"),
        ({"USE_MODELSCOPE_HUB": 1}, True, "USE_MODELSCOPE_HUB is set.*Download some/adapter yourself"),
        ({"USE_RAY": 1}, True, "USE_RAY asks for"),
    ],
)
def test_a_launch_that_cannot_work_gives_the_remedy(job, environment, capsys, variables, may_launch, message):
    environment(variables)
    adapter = ["finetuning_type=lora", "adapter_name_or_path=some/adapter"] * ("USE_MODELSCOPE_HUB" in variables)
    assert main(["train", str(job.config), *adapter], may_launch=may_launch) == 2
    assert re.match(f"Error: .*{message}", capsys.readouterr().err)
    assert not Path(job.options["output_dir"]).exists()


def test_another_hub_does_not_matter_to_a_local_model(job, environment, caplog):
    environment({"USE_MODELSCOPE_HUB": 1})
    assert main(["inspect", str(job.config)]) == 0
    assert "always come from Hugging Face: USE_MODELSCOPE_HUB" in caplog.text


@pytest.fixture
def join_on_cards(monkeypatch):
    """Joins over gloo, as a task that sees those cards. Gives the card that it takes, or the refusal."""
    connect = dist.init_process_group

    def join(cards):
        taken = []
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=cards[index]))
        monkeypatch.setattr(torch.cuda, "set_device", lambda index: taken.append(cards[index]))
        monkeypatch.setattr(dist, "init_process_group", lambda backend, timeout: connect("gloo", timeout=timeout))
        try:
            join_world(use_cpu=False, timeout=timedelta(seconds=60))
        except llamafactory_sp.UserError as error:
            return str(error)
        return taken[0], int(os.environ["LOCAL_RANK"])

    return join


def bare(count):
    return lambda task: {"RANK": task, "WORLD_SIZE": count}


def test_without_local_rank_each_task_finds_a_card_of_its_own(join_on_cards):
    taken = run_tasks(bare(3), lambda: join_on_cards(["ab", "ab", "c"][int(os.environ["RANK"])]), 3)
    assert taken == [("a", 0), ("b", 1), ("c", 0)]


def test_idle_cards_are_pointed_out(join_on_cards, caplog):
    logs = run_tasks(bare(2), lambda: join_on_cards(["abcd", "efgh"][int(os.environ["RANK"])]) and caplog.text)
    assert "Only 1 of this machine's 4 GPUs" in logs[0]


def test_tasks_that_see_one_card_each_are_told_the_flag(join_on_cards):
    messages = run_tasks(srun, lambda: join_on_cards("ab"[int(os.environ["SLURM_PROCID"])]))
    assert all("--gpus-per-node=2 in place of --gpus-per-task" in message for message in messages)


def test_tasks_dealt_round_the_machines_are_refused(join_on_cards):
    messages = run_tasks(lambda task: srun(task, 4, 2) | {"SLURM_LOCALID": task // 2}, lambda: join_on_cards("ab"), 4)
    assert all("--distribution=block" in message for message in messages)


def refusal_of(options):
    with pytest.raises(llamafactory_sp.UserError) as refusal:
        llamafactory_sp.train(options)
    return str(refusal.value)


def test_ranks_that_accelerate_takes_for_lone_processes_load_no_weights(job, monkeypatch):
    monkeypatch.setattr("accelerate.PartialState._prepare_backend", lambda *_: (None, "NO"))
    monkeypatch.setattr(assembly, "load_weights", None)
    assert all("accelerate sees 1" in message for message in run_ranks(2, lambda: refusal_of(job.options)))


@pytest.mark.parametrize(("engine", "found"), [("ddp", "DDP on 1"), swept("fsdp2", "MULTI_CPU")])
def test_a_model_that_the_engine_has_not_wrapped_does_not_train(job, monkeypatch, engine, found):
    if engine == "ddp":
        monkeypatch.setattr(Accelerator, "prepare_model", lambda self, model, **_: model)
    else:
        monkeypatch.setattr(Fsdp, "_accelerator", staticmethod(make_accelerator))
        job.options["fsdp_config"] = {"cpu_ram_efficient_loading": False}
    options = job.options | ENGINES[engine] | {"overwrite_output_dir": True}
    (earlier := Path(options["output_dir"], "trainer_log.jsonl")).parent.mkdir()
    earlier.write_text("of an earlier run")
    assert all(f"is under {found}" in message for message in run_ranks(2, lambda: refusal_of(options)))
    assert earlier.read_text() == "of an earlier run"


@pytest.mark.parametrize("engine", ["zero2", swept("zero3"), swept("fsdp2")])
def test_ddp_timeout_reaches_every_group(job, engine):
    def timeouts():
        llamafactory_sp.train(job.options | ENGINES[engine] | {"ddp_timeout": 77, "sequence_parallel_size": 2})
        groups = dist.distributed_c10d._world.pg_map
        return sorted(group._get_backend(torch.device("cpu")).options._timeout for group in groups)

    for *others, control in run_ranks(2, timeouts):
        assert set(others) == {timedelta(seconds=77)}
        assert control.days == 14  # on which ranks wait while one of them tokenises


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("command", "tasks"),
    [
        # Each machine reads only its own variables, so one job serves for two schedulers.
        (("llamafactory-sp", "train"), [pytorch_job(0, pods=2, ranks=1), srun(1, nodes=2)]),
        (("python", TRAIN_SCRIPT), [ONE_TASK_A_RANK["srun's least"](task) for task in range(2)]),
    ],
    ids=["a pod and a node", "a task a rank"],
)
def test_real_processes(job, command, tasks):
    meeting = MEETING | {"MASTER_PORT": free_port()}
    with ExitStack() as stack:
        processes = [
            stack.enter_context(started(*command, job.config, "--deepspeed", ZERO2, **meeting, **task))
            for task in tasks
        ]
        assert "".join(map(finish, processes)).count("First sample") == 1
    job.check()


SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
for task in 0 1; do
    SLURM_STEP_ID=0 SLURM_PROCID=$task SLURM_LOCALID=$task "$@" &
    tasks+=($!)
done
highest=0
for task in "${tasks[@]}"; do wait "$task"; status=$?; ((status > highest)) && highest=$status; done
exit $highest
"""
SCONTROL = """#!/bin/bash
if [ "$1" = show ]; then echo 127.0.0.1; else echo "scontrol $*"; fi
"""


@pytest.mark.sweep
def test_the_sbatch_example_requeues_and_resumes(job, tmp_path):
    for name, script in (("srun", SRUN), ("scontrol", SCONTROL)):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    allocation = {"PATH": path, "SLURM_JOB_ID": 7, "SLURM_NTASKS": 2, "SLURM_NNODES": 1, "SLURM_PROCID": 0}
    command = "/bin/bash", ROOT / "configs" / "slurm.sbatch", job.config, "learning_rate=0.01"
    with started(*command, "max_steps=100000", MASTER_PORT=free_port(), **allocation) as process:
        wait_for_a_step(job, process)
        for task in psutil.Process(process.pid).children()[0].children():
            task.terminate()
        output = finish(process, 128 + signal.SIGTERM)
    assert output.endswith("scontrol requeue 7\n")
    step = int(re.search(r"Stopped after saving checkpoint-(\d+)", output)[1])

    with started(*command, f"max_steps={step + 1}", MASTER_PORT=free_port(), **allocation) as process:
        output = finish(process)
    assert ("Resuming from" in output, "requeue" in output) == (True, False)
    assert json.loads(Path(job.options["output_dir"], "trainer_state.json").read_text())["global_step"] == step + 1
