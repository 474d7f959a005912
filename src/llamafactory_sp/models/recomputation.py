"""What each layer leaves for the backward pass: all its activations, or a checkpoint on the device or the host."""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedModel

from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.data.shards import Shard
from llamafactory_sp.devices.offload import Handle, HostStore
from llamafactory_sp.models.activation_budget import ActivationBudget, Footprint
from llamafactory_sp.models.anatomy import decoder_layers

logger = logging.getLogger(__name__)

R = TypeVar("R")


class _Pass(NamedTuple):
    attention: MicroBatchAttention
    first_kept: int
    is_measured: bool
    footprints: list[Footprint]


class Recomputation:
    def __init__(self, *, keeps_attention: bool, host: HostStore | None, budget: ActivationBudget | None) -> None:
        self.keeps_attention, self.host, self.budget = keeps_attention, host, budget
        self._layer_count = 0
        self._pass: _Pass | None = None

    def connect(self, model: PreTrainedModel) -> None:
        """Once checkpointing is on. transformers then runs each layer through a function, which we surround."""
        modules = [module for module in model.modules() if getattr(module, "gradient_checkpointing", False)]
        layers = [layer for layer in decoder_layers(model) if layer in modules] if self.budget else []
        self._layer_count = len(layers)
        if self.budget and self.budget.bytes and not layers:
            logger.warning("activation_budget_gib has no effect, as this model checkpoints its layers in its own way.")
        for module in modules:
            if checkpoint := getattr(module, "_gradient_checkpointing_func", None):
                number = layers.index(module) if module in layers else None
                vars(module)["_gradient_checkpointing_func"] = partial(self._run, number, checkpoint)

    @contextmanager
    def forward_pass(self, shard: Shard, attention: MicroBatchAttention) -> Iterator[None]:
        """All ranks enter this together."""
        if not torch.is_grad_enabled():
            yield
            return
        budget, tokens = self.budget, shard.largest.tokens
        if self.host:
            self.host.clear()
        first_kept = self._layer_count - (budget.layers_to_keep(tokens) if budget else 0)
        is_measured = bool(budget and budget.wants_measuring(tokens))
        self._pass = this = _Pass(attention, first_kept, is_measured, [Footprint(0, 0)] * self._layer_count)
        try:
            yield
        finally:
            self._pass = None
        if budget and this.footprints:
            budget.note_checkpoints(sum(footprint.checkpointed for footprint in this.footprints))
            if this.is_measured:
                budget.record(shard.input_ids.shape[1], this.footprints)

    def _run(
        self, number: int | None, checkpoint: Callable[..., R], forward: Callable[..., R], *inputs: object, **kw: object
    ) -> R:
        """`number` counts the layers that the budget may keep."""
        if (this := self._pass) is None:
            return checkpoint(forward, *inputs, **kw)
        attention, results_before = this.attention, this.attention.result_bytes
        tally = _Tally(forward, is_on=this.is_measured and number is not None)
        if is_kept := number is not None and number >= this.first_kept:
            output = tally(*inputs, **kw)
        else:
            attention.stash = (self.host.stash if self.host else _on_device) if self.keeps_attention else None
            with self.host.layer() if self.host else nullcontext():
                output = checkpoint(tally, *inputs, **kw)
            attention.stash = None
        hidden = output[0] if isinstance(output, tuple) else output
        is_frozen = isinstance(hidden, Tensor) and not hidden.requires_grad
        if self.host and is_frozen and not is_kept:
            self.host.forget_layer()
        if number is not None and not is_frozen:
            checkpointed = sum(tensor.nbytes for tensor in inputs if isinstance(tensor, Tensor))
            checkpointed += attention.result_bytes - results_before if self.keeps_attention else 0
            earlier = this.footprints[number]  # a model may run a layer twice
            this.footprints[number] = Footprint(
                earlier.kept + tally.bytes, earlier.checkpointed + (0 if self.host else checkpointed)
            )
        return output


def _on_device(tensor: Tensor) -> Handle:
    return lambda: tensor


class _Tally(Generic[R]):
    """Counts the memory that a function's first call saves for the backward pass, even if a checkpoint drops it."""

    def __init__(self, forward: Callable[..., R], *, is_on: bool) -> None:
        self._forward, self._is_on = forward, is_on
        self.bytes = 0

    def __call__(self, *inputs: object, **named: object) -> R:
        if not self._is_on:
            return self._forward(*inputs, **named)
        self._is_on = False
        # Only the innermost hooks are called, so ours hands each tensor on.
        pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(False) or (_without_graph, lambda kept: kept)
        seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

        def count(tensor: Tensor) -> object:
            if not _is_weight(tensor) and (storage := tensor.untyped_storage()) not in seen:
                seen.add(storage)
                self.bytes += storage.nbytes()
            return pack(tensor)

        with saved_tensors_hooks(count, unpack):
            return self._forward(*inputs, **named)


def _is_weight(tensor: Tensor) -> bool:
    """A view of a weight costs nothing, unless it holds on to the copy that ZeRO-3 gathered."""
    base = tensor._base
    return isinstance(tensor, nn.Parameter) or (isinstance(base, nn.Parameter) and not hasattr(base, "ds_id"))


def _without_graph(tensor: Tensor) -> Tensor:
    """A result that kept its graph would never be freed. ZeRO-3 needs its weights as they are, to refill them."""
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach()
