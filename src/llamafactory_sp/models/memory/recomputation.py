"""What each layer leaves for the backward pass: all its activations, or a checkpoint and the chosen results."""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedModel

from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.data.batching.shards import Shard
from llamafactory_sp.devices.offload import Handle, HostStore
from llamafactory_sp.devices.phases import phase
from llamafactory_sp.models.anatomy import decoder_layers, is_transformers_code
from llamafactory_sp.models.memory.activation_budget import ActivationBudget, Footprint, Keeping
from llamafactory_sp.models.memory.kept_products import LayerProducts, Product

logger = logging.getLogger(__name__)

R = TypeVar("R")


class _Pass(NamedTuple):
    attention: MicroBatchAttention
    keeping: list[Keeping]
    is_measured: bool
    footprints: list[Footprint]


class Recomputation:
    def __init__(
        self,
        *,
        keeps_attention: bool,
        host: HostStore | None,
        budget: ActivationBudget | None,
        may_keep_products: bool = True,
    ) -> None:
        self.keeps_attention = keeps_attention
        self.host = host
        self.budget = budget
        self._may_keep_products = may_keep_products
        self._layer_count = 0
        self._pass: _Pass | None = None

    def connect(self, model: PreTrainedModel) -> None:
        """Call this once checkpointing is on. transformers then runs each layer through a function that we surround."""
        modules = [module for module in model.modules() if getattr(module, "gradient_checkpointing", False)]
        layers = [layer for layer in decoder_layers(model) if layer in modules] if self.budget else []
        self._layer_count = len(layers)
        # A repository's own kernels may write into a product's result without torch noticing.
        self._may_keep_products &= all(is_transformers_code(layer) for layer in layers)
        if self.budget and self.budget.bytes and not layers:
            logger.warning("activation_budget_gib has no effect, as this model checkpoints its layers in its own way.")
        for module in modules:
            checkpoint = getattr(module, "_gradient_checkpointing_func", None)
            is_connected = isinstance(checkpoint, partial) and checkpoint.func == self._run
            if checkpoint and not is_connected:
                number = layers.index(module) if module in layers else None
                vars(module)["_gradient_checkpointing_func"] = partial(self._run, number, checkpoint)

    @contextmanager
    def forward_pass(self, shard: Shard, attention: MicroBatchAttention) -> Iterator[None]:
        """All ranks enter this together."""
        if not torch.is_grad_enabled():
            yield
            return
        if self.host:
            self.host.clear()
        budget = self.budget if self._layer_count else None
        keeping = budget.keeping(shard.largest.tokens) if budget else None
        is_measured = budget is not None and budget.wants_measuring(shard.largest.tokens)
        footprints = [Footprint(0, 0)] * self._layer_count
        self._pass = _Pass(attention, keeping or [Keeping()] * self._layer_count, is_measured, footprints)
        try:
            yield
        finally:
            self._pass = None
        if budget:
            budget.note_checkpoints(sum(footprint.checkpointed for footprint in footprints))
            if is_measured:
                budget.record(shard.input_ids.shape[1], footprints)

    def _run(
        self, number: int | None, checkpoint: Callable[..., R], forward: Callable[..., R], *inputs: object, **kw: object
    ) -> R:
        """Run one layer. `number` counts the layers that the budget covers."""
        this = self._pass
        if this is None:
            return checkpoint(forward, *inputs, **kw)
        attention = this.attention
        results_before = attention.result_bytes
        keeping = Keeping() if number is None else this.keeping[number]
        call = _LayerCall(forward, LayerProducts(keeping.products), is_measured=this.is_measured and number is not None)
        if keeping.is_whole:
            output = call(*inputs, **kw)
        else:
            attention.stash = (self.host.stash if self.host else _on_device) if self.keeps_attention else None
            with self.host.layer() if self.host else nullcontext():
                output = checkpoint(call, *inputs, **kw)
            attention.stash = None

        hidden = output[0] if isinstance(output, tuple) else output
        if isinstance(hidden, Tensor) and not hidden.requires_grad:  # no backward pass will reach it
            if self.host and not keeping.is_whole:
                self.host.forget_layer()
        elif number is not None:
            checkpointed = sum(tensor.nbytes for tensor in inputs if isinstance(tensor, Tensor))
            if self.keeps_attention:
                checkpointed += attention.result_bytes - results_before
            products = call.recomputed_products if self._may_keep_products else ()
            footprint = Footprint(call.saved_bytes, 0 if self.host else checkpointed, products)
            this.footprints[number] = _added(this.footprints[number], footprint)
        return output


def _added(earlier: Footprint, later: Footprint) -> Footprint:
    """A model may run a layer twice. Such a layer keeps no products, as each call would keep its own."""
    if earlier == Footprint(0, 0):
        return later
    return Footprint(earlier.whole + later.whole, earlier.checkpointed + later.checkpointed)


def _on_device(tensor: Tensor) -> Handle:
    return lambda: tensor


class _LayerCall(Generic[R]):
    """A layer's forward pass, which a checkpoint calls a second time to recompute it."""

    def __init__(self, forward: Callable[..., R], products: LayerProducts, *, is_measured: bool) -> None:
        self._forward = forward
        self._products = products
        self._is_measured = is_measured
        self.saved_bytes = 0
        """What it saves for the backward pass, even if a checkpoint drops that."""
        self.recomputed_products: tuple[Product, ...] = ()
        """Those before the last tensor that it saves, which is where a recomputation stops."""

    def __call__(self, *inputs: object, **named: object) -> R:
        surroundings: AbstractContextManager[object] = nullcontext()
        if self._products.is_recomputing:
            surroundings = phase("recomputation")
        elif self._is_measured:
            surroundings = self._measuring()
        with surroundings, self._products.running():
            return self._forward(*inputs, **named)

    def _measuring(self) -> saved_tensors_hooks:
        # Only the innermost hooks are called, so ours hands each tensor on.
        pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(False) or (_without_graph, lambda kept: kept)
        seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

        def count(tensor: Tensor) -> object:
            self.recomputed_products = tuple(self._products.computed)
            if not _is_weight(tensor) and (storage := tensor.untyped_storage()) not in seen:
                seen.add(storage)
                self.saved_bytes += storage.nbytes()
            return pack(tensor)

        return saved_tensors_hooks(count, unpack)


def _is_weight(tensor: Tensor) -> bool:
    """A view of a weight costs nothing, unless it holds on to the copy that ZeRO-3 gathered."""
    base = tensor._base
    return isinstance(tensor, nn.Parameter) or (isinstance(base, nn.Parameter) and not hasattr(base, "ds_id"))


def _without_graph(tensor: Tensor) -> Tensor:
    """A result that kept its graph would never be freed. ZeRO-3 needs its weights as they are, to refill them."""
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach()
