"""A structural check for a family that we have never tested.

A small random model of it runs two packed samples with their tokens shuffled, and only our attention is told the
order. If every token's loss is that of stock transformers, nothing else mixes tokens or depends on their places.
"""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from llamafactory_sp.attention.kernels.interface import Qkv, Softmax
from llamafactory_sp.attention.micro_batch import AttentionSettings, MicroBatchAttention
from llamafactory_sp.data.samples import Sample
from llamafactory_sp.data.shards import ShardBuilder
from llamafactory_sp.distributed.world import CpGroup
from llamafactory_sp.errors import UserError, first_line
from llamafactory_sp.models.bridge import ShardTask, connect
from llamafactory_sp.models.shrinking import narrow_windows, shrunk
from llamafactory_sp.sharding.planner import Planner

_LENGTHS, _WINDOW, _VOCABULARY, _MOST_WEIGHTS = (37, 12), 8, 128, 300_000_000


class _Unshuffling(MicroBatchAttention):
    order: Tensor
    was_called = False

    def __call__(
        self, layer: Hashable, inputs: Qkv, softmax: Softmax, window: int | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        self.was_called = True
        in_order = Qkv(*(tensor[self.order.argsort()] for tensor in inputs))
        return super().__call__(layer, in_order, softmax, window, sinks)[self.order]


def obstacle(config: PreTrainedConfig, trust_remote_code: bool) -> str | None:
    """What keeps this architecture from being sharded exactly, if anything does."""
    random = np.random.default_rng(0)
    samples = [random.integers(1, _VOCABULARY, length) for length in _LENGTHS]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        try:
            model = _small_model(config, trust_remote_code)
            expected = torch.cat([_stock_losses(model, torch.from_numpy(ids)) for ids in samples])
        except Exception as error:  # the code of an unknown model may raise anything
            return f"an architecture that could not be checked ({first_line(error)})"
        try:
            losses, was_called = _shuffled_losses(model, samples)
        except UserError as error:
            return str(error)
        except Exception:
            was_called = False
    if not was_called:
        return "attention of its own, outside transformers' attention interface"
    if not torch.allclose(losses, expected, atol=1e-4, rtol=1e-4):
        return "something besides plain attention that mixes its tokens or changes its logits"
    return None


def _small_model(config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    small = shrunk(config, _VOCABULARY)
    narrow_windows(small, _WINDOW)
    settings = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": trust_remote_code}
    with init_empty_weights():
        if AutoModelForCausalLM.from_config(small, **settings).num_parameters() > _MOST_WEIGHTS:
            raise ValueError("it cannot be made small")
    model = AutoModelForCausalLM.from_config(small, **settings).eval()
    for weight in model.parameters():
        weight += 0.02 * torch.randn_like(weight)  # a part that starts at zero would hide
    return model


def _stock_losses(model: PreTrainedModel, ids: Tensor) -> Tensor:
    return functional.cross_entropy(
        model(input_ids=ids[None], use_cache=False).logits[0, :-1], ids[1:], reduction="none"
    )


def _shuffled_losses(model: PreTrainedModel, samples: list[np.ndarray]) -> tuple[Tensor, bool]:
    connect(model)
    builder = ShardBuilder(planner=Planner(size=1, crossover=1), shares_prefixes=False)
    shard = builder.build([Sample(ids, ids) for ids in samples], 0)
    attention = _Unshuffling(shard.plan, CpGroup(), AttentionSettings())
    attention.order = order = torch.randperm(sum(_LENGTHS))
    shard = replace(shard, position_ids=shard.position_ids[:, order], spans=shard.spans[order])
    task = ShardTask(replace(shard, labelled=order.argsort()[shard.labelled]), attention, per_token=True)
    return model(input_ids=shard.input_ids[:, order], shard_task=task), attention.was_called
