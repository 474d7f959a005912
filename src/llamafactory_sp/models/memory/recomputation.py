"""What each layer leaves for the backward pass: all its activations, or a checkpoint and the chosen results.

`Recomputation` stands where transformers calls `checkpoint`. Beside a checkpoint it can hold attention's output and
log-sum-exp, on the device or the host, so that the second pass repeats neither the kernels nor the ring.
"""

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
from llamafactory_sp.models.internals import current_saved_tensors_hooks, viewed_tensor
from llamafactory_sp.models.memory.activation_budget import ActivationBudget, Footprint, Keeping
from llamafactory_sp.models.memory.first_pass import FirstPass
from llamafactory_sp.models.memory.kept_products import LayerProducts, Product

logger = logging.getLogger(__name__)

R = TypeVar("R")


class _ForwardPass(NamedTuple):
    """What the layers of the running forward pass need to know, and what they report."""

    attention: MicroBatchAttention
    keeping: list[Keeping]
    is_measured: bool
    footprints: list[Footprint]


class Recomputation:
    """Stands where transformers checkpoints a layer, and decides what that layer keeps for the backward pass."""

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
        self._pass: _ForwardPass | None = None

    def connect(self, model: PreTrainedModel) -> None:
        """Wrap the function that transformers runs each layer through. Call this once checkpointing is on."""
        modules = [module for module in model.modules() if getattr(module, "gradient_checkpointing", False)]
        layers = [layer for layer in decoder_layers(model) if layer in modules] if self.budget else []
        self._layer_count = len(layers)
        # A repository's own kernels may write into a product's result without torch noticing.
        if not all(is_transformers_code(layer) for layer in layers):
            self._may_keep_products = False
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
        """Choose what each layer keeps in one forward pass, and measure it. All ranks enter this together."""
        if not torch.is_grad_enabled():
            yield
            return
        if self.host:
            self.host.clear()
        budget = self.budget if self._layer_count else None
        keeping = budget.keeping(shard.largest.tokens) if budget else None
        is_measured = budget is not None and budget.wants_measuring(shard.largest.tokens)
        footprints = [Footprint(0, 0)] * self._layer_count
        self._pass = _ForwardPass(attention, keeping or [Keeping()] * self._layer_count, is_measured, footprints)
        try:
            yield
        finally:
            self._pass = None
        if budget:
            budget.note_checkpoints(sum(footprint.checkpointed for footprint in footprints))
            if is_measured:
                budget.record(shard.input_ids.shape[1], footprints)

    def _run(
        self,
        number: int | None,
        checkpoint: Callable[..., R],
        forward: Callable[..., R],
        *inputs: object,
        **kwargs: object,
    ) -> R:
        """Run one layer. `number` counts the layers that the budget covers."""
        current = self._pass
        if current is None:
            return checkpoint(forward, *inputs, **kwargs)
        attention = current.attention
        attention.keeps_results = self.keeps_attention
        kept_before = attention.kept_bytes
        keeping = Keeping() if number is None else current.keeping[number]
        is_measured = current.is_measured and number is not None
        call = _LayerCall(forward, LayerProducts(keeping.products), is_measured=is_measured)
        if keeping.is_whole:
            output = call(*inputs, **kwargs)
        else:
            attention.stash = self.host.stash if self.host else _on_device
            with self.host.layer() if self.host else nullcontext():
                output = checkpoint(call, *inputs, **kwargs)
            attention.stash = None

        hidden = output[0] if isinstance(output, tuple) else output
        if isinstance(hidden, Tensor) and not hidden.requires_grad:  # no backward pass will reach it
            if self.host and not keeping.is_whole:
                self.host.forget_layer()
        elif number is not None:
            checkpointed = sum(tensor.nbytes for tensor in inputs if isinstance(tensor, Tensor))
            checkpointed += attention.kept_bytes - kept_before
            products = call.recomputed_products if self._may_keep_products else ()
            if self.host:  # the checkpoint takes no memory on the device
                checkpointed = 0
            footprint = Footprint(call.saved_bytes, checkpointed, products)
            current.footprints[number] = _added(current.footprints[number], footprint)
        return output


def _added(earlier: Footprint, later: Footprint) -> Footprint:
    """Add up the footprints of a layer that runs twice. It keeps no products, as each call would keep its own."""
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
        self._first_pass = FirstPass()
        self._is_measured = is_measured
        self.saved_bytes = 0
        """The bytes that the layer saves for the backward pass, even if a checkpoint drops them."""
        self.recomputed_products: tuple[Product, ...] = ()
        """The products before the last tensor that the layer saves, which is where a recomputation stops."""

    def __call__(self, *inputs: object, **kwargs: object) -> R:
        surroundings: AbstractContextManager[object] = nullcontext()
        if self._products.is_recomputing:
            surroundings = phase("recomputation")
        elif self._is_measured:
            surroundings = self._measuring()
        with surroundings, self._products.running(), self._first_pass.running():
            return self._forward(*inputs, **kwargs)

    def _measuring(self) -> saved_tensors_hooks:
        """Return hooks that count the bytes which the layer saves for the backward pass."""
        # Torch calls only the innermost hooks, so ours passes each tensor on to those around it.
        pack, unpack = current_saved_tensors_hooks() or (_without_graph, lambda kept: kept)
        seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

        def count(tensor: Tensor) -> object:
            self.recomputed_products = tuple(self._products.computed)
            if not _is_weight(tensor):
                storage = tensor.untyped_storage()
                if storage not in seen and storage not in _weight_storages:
                    seen.add(storage)
                    self.saved_bytes += storage.nbytes()
            return pack(tensor)

        return saved_tensors_hooks(count, unpack)


_weight_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def count_as_weight(tensor: Tensor) -> None:
    """Leave a weight that is no `nn.Parameter`, such as the local part of a DTensor, out of the layers' footprints."""
    _weight_storages.add(tensor.untyped_storage())


def _is_weight(tensor: Tensor) -> bool:
    """Return whether saving the tensor takes no memory of its own.

    That holds for a weight and for its views, unless a view keeps alive the copy that ZeRO-3 gathered.
    """
    base = viewed_tensor(tensor)
    return isinstance(tensor, nn.Parameter) or (isinstance(base, nn.Parameter) and not hasattr(base, "ds_id"))


def _without_graph(tensor: Tensor) -> Tensor:
    """Detach a saved tensor, which its own graph would keep alive. Weights stay as they are, for ZeRO-3 to refill."""
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach()
