"""The few places where the product needs values or other processes, which the traced card does not have."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from importlib import import_module

import transformers

import llamafactory_sp.training.run  # noqa: F401 (imported once here, so that each job need not)
from llamafactory_sp.devices import compiling, self_check
from llamafactory_sp.distributed import heartbeat, world
from llamafactory_sp.models import loading
from tests.support.traced import triton_kernels

_load_weights = loading.load_weights


def install(card):
    transformers.utils.import_utils.is_fake_tensor = lambda tensor: False  # or it builds masks that a real run skips
    import_module("deepspeed.runtime.engine")
    triton_kernels.install(card)
    compiling._optimised = cache(card.as_one_kernel)
    world._high_priority = lambda timeout: None
    _replace(heartbeat.heartbeat, nullcontext)
    _replace(self_check.require_agreement, _require_equal_shapes)
    _replace(loading.load_weights, _load_shapes)


def _replace(old, new):
    """In every module of ours that has imported it."""
    for name, module in list(sys.modules.items()):
        if name.startswith("llamafactory_sp") and getattr(module, old.__name__, None) is old:
            setattr(module, old.__name__, new)


def _require_equal_shapes(results, plain, dtype):
    assert [result.shape for result in results] == [expected.shape for expected in plain]


def _load_shapes(config, options, dtype, *, on_meta=False, **placement):
    """ZeRO-3 cuts each weight up on the card as it is made. Otherwise the weights wait on the meta device."""
    is_sharded = transformers.integrations.is_deepspeed_zero3_enabled()
    return _load_weights(config, replace(options, train_from_scratch=True), dtype, on_meta=not is_sharded, **placement)
