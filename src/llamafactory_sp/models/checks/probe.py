"""A structural check for a family that we have never tested, and for any code but transformers' own.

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
from transformers import PreTrainedConfig, PreTrainedModel

from llamafactory_sp.attention.kernels.interface import Qkv, Softmax
from llamafactory_sp.attention.micro_batch import AttentionSettings, MicroBatchAttention
from llamafactory_sp.data.batching.shards import ShardBuilder
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.distributed.mesh import CpGroup
from llamafactory_sp.errors import first_line
from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.anatomy import with_head_exposed
from llamafactory_sp.models.bridge import ShardTask, connect
from llamafactory_sp.models.checks.shrinking import narrow_windows, shrunk
from llamafactory_sp.models.forward.reach import Unshardable
from llamafactory_sp.models.loading.pretrained import has_foreign_code, model_class
from llamafactory_sp.models.parts import Parts
from llamafactory_sp.sharding.mask import CAUSAL, Mask
from llamafactory_sp.sharding.planner import Planner

UNCHECKED = "an architecture that could not be checked"

_LENGTHS = (37, 12)
_WINDOW = 8
_VOCABULARY = 128
_MAX_WEIGHTS = 300_000_000


class _Unshuffling(MicroBatchAttention):
    """Puts the shuffled tokens in order for attention, and shuffles the result again."""

    order: Tensor

    def __call__(
        self, layer: Hashable, inputs: Qkv, softmax: Softmax, mask: Mask = CAUSAL, sinks: Tensor | None = None
    ) -> Tensor:
        in_order = Qkv(*(tensor[self.order.argsort()] for tensor in inputs))
        return super().__call__(layer, in_order, softmax, mask, sinks)[self.order]


def obstacle(config: PreTrainedConfig, trust_remote_code: bool) -> str | None:
    """Return what keeps this architecture from being sharded exactly, or None if the check finds nothing."""
    is_foreign = has_foreign_code(config, trust_remote_code)
    random = np.random.default_rng(0)
    samples = [random.integers(1, _VOCABULARY, length) for length in _LENGTHS]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.random.default_generator.manual_seed(0)  # the GPUs' generators are not forked
        # Some configs tie other sizes to their width. Foreign code may treat any layer in its own way, and not say so.
        for keeps_width in (False, True):
            try:
                small = shrunk(config, _VOCABULARY, keeps_depth=is_foreign, keeps_width=keeps_width)
                model = _small_model(small, trust_remote_code)
                expected = torch.cat([_stock_losses(model, torch.from_numpy(ids)) for ids in samples])
                break
            except Exception as error:  # the code of an unknown model may raise anything
                cause = first_line(error)
        else:
            return f"{UNCHECKED} ({cause})"
        # If we test the decoder, only its wrapper is in doubt. The tokens then stay in order, as recurrent layers need.
        is_known = decoder_of(config).is_tested and not is_foreign
        order = torch.arange(sum(_LENGTHS)) if is_known else torch.randperm(sum(_LENGTHS))
        try:
            losses = _shuffled_losses(model, samples, order)
        except Unshardable as error:
            return error.feature
        except Exception:
            return "attention of its own, outside transformers' attention interface"
    if not torch.allclose(losses, expected, atol=1e-4, rtol=1e-4):
        return "something besides plain attention that mixes its tokens or changes its logits"
    return None


def _small_model(config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """Build the model in float32, with eager attention and random weights."""
    narrow_windows(config, _WINDOW)
    settings = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": trust_remote_code}
    with init_empty_weights(include_buffers=False):
        model = with_head_exposed(model_class(config).from_config(config, **settings).eval())
    parts = Parts(model)
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    language_names = {name for name in shapes if parts.of(name).serves_text}
    if sum(shapes[name].numel() for name in language_names) > _MAX_WEIGHTS:
        raise ValueError("it cannot be made small")
    state = {}
    for name, shape in shapes.items():
        if name in language_names:
            state[name] = _random(shape)
        else:  # text never reaches a tower, so its weights need no memory
            state[name] = torch.zeros(()).expand(shape)
    model.load_state_dict(state, strict=False, assign=True)
    return model


def _random(shape: torch.Size) -> Tensor:
    """Return weights that are large enough for every part to matter, even one that a new model starts at zero."""
    if len(shape) > 1:
        return torch.randn(shape) * max(shape[-2:]) ** -0.5
    return 0.5 + 0.2 * torch.randn(shape)


def _stock_losses(model: PreTrainedModel, ids: Tensor) -> Tensor:
    logits = model(input_ids=ids[None], use_cache=False).logits[0]
    return functional.cross_entropy(logits[:-1], ids[1:], reduction="none")


def _shuffled_losses(model: PreTrainedModel, samples: list[np.ndarray], order: Tensor) -> Tensor:
    """Return each token's loss from our forward pass, with the packed samples' tokens laid out in `order`."""
    connect(model)
    builder = ShardBuilder(planner=Planner(size=1, crossover=1), shares_prefixes=False)
    shard = builder.build([Sample(ids, ids) for ids in samples], 0)
    attention = _Unshuffling(shard.plan, CpGroup(), AttentionSettings())
    attention.order = order
    shard = replace(shard, position_ids=shard.position_ids[:, order], spans=shard.spans[order])
    task = ShardTask(replace(shard, labelled=order.argsort()[shard.labelled]), attention, per_token=True)
    return model(input_ids=shard.input_ids[:, order], shard_task=task)
