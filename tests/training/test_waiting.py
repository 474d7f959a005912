"""The measured wait, on a made-up clock."""

import json
import os
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from transformers import TrainerCallback

import llamafactory_sp
from llamafactory_sp.distributed import stopwatch
from tests.support.engines import ENGINES
from tests.support.models import token_rows
from tests.support.ranks import run_ranks
from tests.support.sweep import swept
from tests.support.training import logged


def train_on_a_made_up_clock(options):
    """In each micro-batch one rank's MLPs take 3 s and the other's 1 s. Every transfer takes the first rank 1,000 s."""
    clock = SimpleNamespace(now=0, mlp=0, transfers=0)
    stopwatch.time = SimpleNamespace(perf_counter=lambda: clock.now)
    rank = int(os.environ["RANK"])
    mlp_seconds = cycle((1, 3) if rank else (3, 1))

    def transfer(*_):
        clock.transfers += 1
        clock.now += 0 if rank else 1000

    def slowly(function):
        return lambda *args, **named: transfer() or function(*args, **named)

    def work(*_):
        clock.now += clock.mlp if torch.is_grad_enabled() else 500

    class Slowing(TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            for layer in model.model.layers:
                layer.mlp.register_forward_hook(work)

        def on_step_begin(self, *_, **__):
            clock.mlp = next(mlp_seconds)

        on_substep_end = on_step_begin

    start = dist.batch_isend_irecv
    dist.batch_isend_irecv = lambda transfers: [SimpleNamespace(wait=slowly(own.wait)) for own in start(transfers)]
    dist.all_to_all_single = slowly(dist.all_to_all_single)
    if options.get("fsdp"):
        from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

        FSDPParamGroup.wait_for_unshard = slowly(FSDPParamGroup.wait_for_unshard)
    if options.get("deepspeed"):
        from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator as Coordinator

        Coordinator.fetch_sub_module = slowly(Coordinator.fetch_sub_module)
    rows = token_rows(*[(40, 9)] * 4)
    llamafactory_sp.train(options, train_dataset=rows, eval_dataset=rows[:1], callbacks=[Slowing()])
    return clock.transfers


@pytest.mark.parametrize("engine", ["fsdp2", swept("zero3")])
def test_only_a_ranks_own_work_counts_in_each_micro_batch(run_options, tiny_model, engine):
    options = run_options | ENGINES[engine] | {"sequence_parallel_size": 2, "gradient_accumulation_steps": 2}
    if engine == "fsdp2":
        options |= {"model_name_or_path": str(tiny_model("mixtral")), "expert_parallel_size": 2}
    options |= {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    assert all(run_ranks(2, lambda: train_on_a_made_up_clock(options)))
    assert logged(options, "wait") == [0.3333] * 2  # the mean rank works for 2 s of 3
    first_line = Path(options["output_dir"], "trainer_log.jsonl").read_text().splitlines()[0]
    assert json.loads(first_line)["wait"] == 0.3333
