"""`parallelize` and `log_probs` over NCCL, with the real kernels. Without a GPU it is a rehearsal over gloo."""

import os
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel

import llamafactory_sp as sp
from llamafactory_sp.distributed.joining import adopt_world
from tests.library import test_log_probs as on_cpu
from tests.support.ranks import run_ranks_on_gpus

pytestmark = [pytest.mark.on_gpus_too, pytest.mark.sweep]
TIMEOUT = timedelta(seconds=200)


def tiny():
    return on_cpu.tiny(initializer_range=0.05, head_dim=64)


def one_rank(wrapper):
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        # A group that is bound to its device makes torch split our groups off it.
        dist.init_process_group("nccl", timeout=TIMEOUT, device_id=device if wrapper == "fsdp2" else None)
    else:
        dist.init_process_group("gloo", timeout=TIMEOUT)
    model = sp.parallelize(tiny(), dtype=torch.bfloat16)  # still on the host
    assert adopt_world().timeout == TIMEOUT
    model.activation_checkpointing_enable()
    if wrapper == "fsdp2":
        wrapped = on_cpu.with_fsdp(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    else:
        wrapped = DistributedDataParallel(model.to(device))

    with torch.autocast(device.type, torch.bfloat16, enabled=wrapper == "ddp"):
        values = [each.cpu() for each in sp.log_probs(wrapped, on_cpu.SAMPLES)]
        on_cpu.loss_on(values).backward()
        gradients = {name: gradient.cpu() for name, gradient in on_cpu.gradients(model).items()}
        prompts = torch.tensor([on_cpu.PROMPT] * 2, device=device)
        generated = model.eval().generate(prompts, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    return [each.detach() for each in values], gradients, generated.logits[0][0].cpu()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_values_gradients_and_generation_match_stock_transformers(wrapper):
    values, gradients, next_logits = run_ranks_on_gpus(2, partial(one_rank, wrapper))[0]
    stock = tiny()
    stock_values = partial(on_cpu.stock_log_probs, samples=on_cpu.SAMPLES)
    on_cpu.assert_values_close(values, stock_values(stock), tolerance=0.03)
    on_cpu.assert_stock_gradients(gradients, stock, lambda model: on_cpu.loss_on(stock_values(model)), tolerance=0.05)
    on_cpu.assert_values_close(next_logits, stock(torch.tensor([on_cpu.PROMPT])).logits[0, -1], tolerance=0.03)
