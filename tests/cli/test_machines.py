"""What a job makes of a GPU machine's network, driver and cores, and how it leaves after a failure."""

import os
import socket
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest
import torch

import llamafactory_sp
from llamafactory_sp.cli.main import main
from llamafactory_sp.distributed import cores, joining
from llamafactory_sp.distributed.network import follow_nccl_interface
from llamafactory_sp.training import building
from llamafactory_sp.training.setup import wrapping
from tests.support.commands import finish, started
from tests.support.engines import ENGINES
from tests.support.models import token_rows
from tests.support.ranks import free_port, join_cpu_world, run_ranks
from tests.support.sweep import swept

INTERFACES = {  # each one's address, and whether it is up
    "lo": ("127.0.0.1", True),
    "docker0": ("172.17.0.1", True),
    "veth1": ("fe80::1", True),
    "eno1": ("192.0.2.1", False),
    "eth10": ("192.0.2.2", True),
    "eth1": ("192.0.2.3", True),
    "ib0": (None, True),
    "ib1": ("2001:db8::1", True),
}


@pytest.fixture
def interfaces(monkeypatch):
    """Describe a machine's interfaces. Nothing connects to them."""
    addresses = {}
    states = {}
    for name, (address, is_up) in INTERFACES.items():
        states[name] = SimpleNamespace(isup=is_up, flags="up,loopback" if name == "lo" else "up")
        if address:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            addresses[name] = [SimpleNamespace(family=family, address=address)]
    monkeypatch.setattr(socket, "if_nameindex", lambda: list(enumerate(INTERFACES, 1)))
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: states)
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize(
    ("nccl", "gloo"),
    [
        ("^docker,lo", "eth10"),
        ("^lo,docker,eth", "ib1"),
        ("^docker", "eth10"),
        ("^=docker0,eth10,eth", "eth1"),
        ("^=docker", "docker0"),
        ("eth", "eth10"),
        ("eth1", "eth1"),
        ("ib,eth", "ib1"),
        ("eno,eth1", "eth1"),
        ("=eth,eth1", "eth1"),
        ("=eth", None),
        ("lo", "lo"),
        ("", None),
    ],
)
def test_gloo_gets_an_interface_that_nccl_may_use(interfaces, nccl, gloo):
    os.environ["NCCL_SOCKET_IFNAME"] = nccl
    follow_nccl_interface()
    assert os.environ.get("GLOO_SOCKET_IFNAME") == gloo


def test_the_users_own_interface_for_gloo_stands(interfaces):
    os.environ |= {"NCCL_SOCKET_IFNAME": "ib", "GLOO_SOCKET_IFNAME": "eth1"}
    follow_nccl_interface()
    assert os.environ["GLOO_SOCKET_IFNAME"] == "eth1"


@pytest.fixture
def unusable_gpus(monkeypatch, tmp_path):
    """Eight cards that NVML counts and CUDA cannot start, under a driver of some version."""

    def fail(*arguments):
        raise RuntimeError("Error 802: system not yet initialized")

    def install(driver):
        tool = tmp_path / "nvidia-smi"
        tool.write_text(f"#!/bin/sh\necho {driver}\necho {driver}\n")
        tool.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # as after importing DeepSpeed
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
        for name in ("init", "set_device", "get_device_properties"):
            monkeypatch.setattr(torch.cuda, name, fail)

    return install


@pytest.mark.parametrize("command", ["train", "verify", "needle", "score"])
def test_an_old_driver_is_refused_before_launching(unusable_gpus, run_options, capsys, command):
    unusable_gpus("570.124.06")
    arguments = [f"{name}={value}" for name, value in run_options.items()]
    assert main([command, *arguments, "dataset=rows.jsonl"]) == 2
    error = capsys.readouterr().err
    assert error.count("The NVIDIA driver is 570.124.06") == 1
    assert "needs driver 580" in error
    assert f"torch=={torch.__version__.partition('+')[0]} torchvision" in error
    assert "cu126" in error


@pytest.mark.parametrize(
    ("driver", "message"),
    [
        ("535.1", "CUDA 12:\n  pip install"),
        ("470.2", r"Upgrade the driver\.$"),
        ("580.65", "cannot start CUDA on driver 580.65: Error 802"),
    ],
)
def test_from_python_unusable_gpus_are_refused_with_their_cause(unusable_gpus, run_options, driver, message):
    unusable_gpus(driver)
    with pytest.raises(llamafactory_sp.UserError, match=message):
        llamafactory_sp.train(run_options, train_dataset=token_rows((9, 9)))
    assert not joining.join_world(use_cpu=True, timeout=timedelta(seconds=9)).uses_gpu


def test_env_works_under_an_old_driver(unusable_gpus, capsys):
    unusable_gpus("570.124.06")
    assert main(["env"]) == 0
    output = capsys.readouterr().out
    assert "NVIDIA driver:          570.124.06" in output
    assert "needs driver 580" in output


def test_plan_works_under_an_old_driver(unusable_gpus, run_options, capsys):
    unusable_gpus("570.124.06")
    assert main(["plan", f"model_name_or_path={run_options['model_name_or_path']}", "bf16=true"]) == 0
    assert "h100" in capsys.readouterr().out.lower()


@pytest.fixture
def big_machine(monkeypatch, tmp_path):
    """64 cores of two logical CPUs each. Returns the file of its container's quota."""
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 128 if logical else 64)
    monkeypatch.setattr(cores, "_CPU_QUOTA", tmp_path / "cpu.max")
    return tmp_path / "cpu.max"


@pytest.mark.parametrize(
    ("cpus_of", "quota", "expected"),
    [
        (lambda rank: range(128), "max 100000", 8),
        (lambda rank: range(16 * rank, 16 * rank + 16), "max 100000", 8),
        (lambda rank: range(64) if rank < 4 else range(64, 128), "max 100000", 8),
        (lambda rank: range(128), "2400000 100000", 3),
        (lambda rank: range(4), "max 100000", 1),
    ],
    ids=["unbound", "bound to cores", "bound to sockets", "in a container", "too few"],
)
def test_a_ranks_share_of_the_cores(big_machine, cpus_of, quota, expected):
    big_machine.write_text(quota)
    on_machine = [frozenset(cpus_of(rank)) for rank in range(8)]
    assert cores.share_of_cores(on_machine[5], on_machine) == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"OMP_NUM_THREADS": "1", "TORCHELASTIC_RUN_ID": "none"}, [32, 32, 64]),
        ({"OMP_NUM_THREADS": ""}, [32, 32, 64]),
        ({"OMP_NUM_THREADS": "5", "TORCHELASTIC_RUN_ID": "none"}, [None] * 3),
        ({"OMP_NUM_THREADS": "1"}, [None] * 3),
    ],
    ids=["torchrun's default", "unset", "the user's", "the user's 1"],
)
def test_the_ranks_of_each_machine_share_its_cores(big_machine, monkeypatch, variables, expected):
    threads = [None]
    monkeypatch.setattr(joining, "own_cpus", lambda: frozenset(range(128)))
    monkeypatch.setattr(torch, "set_num_threads", threads.append)

    def one_rank():
        joined = join_cpu_world()
        os.environ |= variables
        joining.take_share_of_cores(joined)
        return threads[-1]

    assert run_ranks(3, one_rank, ranks_per_machine=2) == expected


@pytest.mark.parametrize(
    ("engine", "takes_cores"),
    [
        (ENGINES["zero2_offload"], True),
        swept({"fsdp": True, "fsdp_config": {"cpu_offload": True}}, True),
        swept(ENGINES["zero2"], False),
    ],
    ids=["zero2_offload", "fsdp2 offload", "zero2"],
)
def test_only_an_optimizer_on_the_host_takes_the_cores(run_options, monkeypatch, engine, takes_cores):
    calls = []

    def prepare_as_on_gpus(model, tokenizer, layout, *arguments):
        layout.engine.prepare_for_training = stop_before_wrapping
        layout = replace(layout, world=replace(layout.world, uses_gpu=True))
        return wrapping.prepare_for_training(model, tokenizer, layout, *arguments)

    def stop_before_wrapping(*arguments):
        raise llamafactory_sp.UserError("far enough")

    def one_rank():
        with pytest.raises(llamafactory_sp.UserError, match="far enough"):
            llamafactory_sp.train(run_options | engine, train_dataset=token_rows((9, 9)))
        return len(calls)

    monkeypatch.setattr(building, "prepare_for_training", prepare_as_on_gpus)
    monkeypatch.setattr(wrapping, "take_share_of_cores", calls.append)
    assert run_ranks(1, one_rank) == [takes_cores]


FAILING_RANK = """
import os, sys, time
from datetime import timedelta
import torch.distributed as dist
from llamafactory_sp.distributed.heartbeat import heartbeat
from llamafactory_sp.distributed.joining import join_world

dist.destroy_process_group = lambda: time.sleep(1000)  # as NCCL's does while another rank is in a collective


def work():
    world = join_world(use_cpu=True, timeout=timedelta(seconds=100))
    with heartbeat(world):
        if world.rank == 1:
            raise KeyError("unexpected")
        time.sleep(1000)


{call}
"""
CALLS = {
    "python": "work()",
    "command": "from llamafactory_sp.cli.outcome import run_and_report\nrun_and_report(work)",
    "caught": "import traceback\ntry:\n    work()\nexcept KeyError:\n    traceback.print_exc()\n    sys.exit(1)",
}


@pytest.mark.sweep
@pytest.mark.parametrize("call", CALLS)
def test_an_unexpected_exception_ends_its_rank_at_once_under_any_launcher(call):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    program = FAILING_RANK.format(call=CALLS[call])
    with ExitStack() as stack:
        peer, failing = (
            stack.enter_context(started("python", "-c", program, RANK=rank, LOCAL_RANK=rank, **job)) for rank in (0, 1)
        )
        output = finish(failing, status=1)
        assert "Traceback" in output
        assert "KeyError: 'unexpected'" in output
        assert "another rank has died" in finish(peer, status=3)
