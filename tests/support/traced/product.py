"""The few places where the product needs values or other processes, which the traced card does not have."""

import math
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from importlib import import_module
from unittest.mock import Mock

import torch
import transformers

import llamafactory_sp.training.run  # noqa: F401 (imported once here, so that each job need not)
from llamafactory_sp.devices import compiling, hardware, self_check
from llamafactory_sp.distributed import heartbeat, links, mesh
from llamafactory_sp.models.loading import pretrained as loading
from llamafactory_sp.models.loading import weight_files
from llamafactory_sp.training.engines import fsdp_weights
from llamafactory_sp.training.engines.expert_exchange import Route
from llamafactory_sp.training.estimate import fitting
from tests.support.traced import triton_kernels

_SLOW_IMPORTS = ("deepspeed.runtime.engine", "peft.tuners.lora.bnb")
_load_weights = loading.load_weights


def install(card):
    transformers.utils.import_utils.is_fake_tensor = lambda tensor: False  # or it builds masks that a real run skips
    for name in _SLOW_IMPORTS:
        import_module(name)
    triton_kernels.install(card)
    import_module("deepspeed.ops.op_builder").CPUAdamBuilder.load = Mock()  # minutes of compiling, for the host's step
    compiling._optimised = cache(card.as_one_kernel)
    fitting.FAR_OVER = math.inf  # this card never runs out, so it traces runs of any size
    _replace(hardware.host_bytes, lambda: 2 * 2**40)
    torch.nn.Module.to = _keeping_ties(torch.nn.Module.to)
    mesh._high_priority = lambda timeout: None
    Route.agreed = _with_even_load(Route.agreed)
    _replace(links.confirmed_speed, lambda expected, *_: expected)
    _replace(heartbeat.heartbeat, nullcontext)
    _replace(self_check.require_agreement, _require_equal_shapes)
    _replace(loading.load_weights, _load_shapes)
    _replace(weight_files.weight_files, lambda options, **_: [])
    _replace(fsdp_weights._read_shard, lambda weight, value: None)


def _replace(old, new):
    """In every module of ours that has imported it."""
    for name, module in list(sys.modules.items()):
        if name.startswith("llamafactory_sp") and getattr(module, old.__name__, None) is old:
            setattr(module, old.__name__, new)


def _keeping_ties(move):
    """Weights that leave the meta device become new objects, one for each module. Real ones move in place."""

    def to(model, *args, **named):
        first_names = {}
        ties = {name: first_names.setdefault(one, name) for name, one in model.named_parameters(remove_duplicate=False)}
        move(model, *args, **named)
        for name, first_name in ties.items():
            if name != first_name:
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, model.get_parameter(first_name))
        return model

    return to


def _with_even_load(agreed):
    """The card knows no picks. So each rank sends as many rows to every other, and gets as many back."""

    def call(picks, num_experts, group):
        counts = [len(part) for part in torch.empty(picks.numel(), device="meta").tensor_split(group.size())]
        return replace(agreed(picks, num_experts, group), sent=counts, received=counts)

    return call


def _require_equal_shapes(results, plain, dtype):
    assert [result.shape for result in results] == [expected.shape for expected in plain]


def _load_shapes(config, options, dtype, *, on_meta=False, **placement):
    """ZeRO-3 cuts each weight up on the card as it is made. Otherwise the weights wait on the meta device."""
    is_sharded = transformers.integrations.is_deepspeed_zero3_enabled()
    model = _load_weights(config, replace(options, train_from_scratch=True), dtype, on_meta=not is_sharded, **placement)
    if transformers.integrations.deepspeed_config() and not is_sharded:
        # DeepSpeed needs the weights to stay the same objects as they move, which those on the meta device cannot.
        model.to("cuda").tie_weights()
    return model
