"""The traced card itself: it sees every operator, sends those of CUDA to fake tensors, and keeps the ledger."""

import math
import sys
import weakref
from collections import Counter
from functools import cache, partial, wraps
from pathlib import Path

import torch

from tests.support.traced import private
from tests.support.traced.costs import FUSED_IN_TWO_PASSES, arithmetic, bytes_of, bytes_sent, memory_traffic
from tests.support.traced.ledger import HOST_LINK_RATE, LINK_RATE, Kernel, Step, Wait
from tests.support.traced.private import FakeTensor, storage_id, tensors_in
from tests.support.traced.streams import Stream, Timeline

CUDA = torch.device("cuda", 0)
_BLOCK_BYTES = 512
_MOST_KNOWN_VALUES = 2**22
_MOST_GUESSED_VALUES = 16
_PLUMBING = (str(Path(__file__).parent), "/torch/_", "/torch/utils/", "/torch/nn/", "/torch/overrides", "compiling.py")
_PLUMBING += ("/triton/runtime/",)
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


def is_on_card(tensor):
    return isinstance(tensor, FakeTensor)


def values_of(tensor):
    """What is known of a tensor's values. Unknown ones read as 1."""
    if not is_on_card(tensor):
        return tensor
    return tensor.known if hasattr(tensor, "known") else torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu")


class Card(private.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.timeline = Timeline()
        self.step = Step()
        self.live_bytes = self.most_bytes = 0
        self._fake = private.FakeOperators()
        self._fused_results = {}
        self._held = {}
        self._held_by_place = Counter()
        self._is_fusing = False
        Stream.card = self

    def next_step(self):
        """Returns the step that has ended."""
        ended, self.step = self.step, Step(peak_bytes=self.live_bytes)
        ended.exposed_seconds, self.timeline.stalled_seconds = self.timeline.stalled_seconds, 0
        return ended

    def launch(self, name, traffic, tensors=(), *, kind="memory", flops=0, is_float32=False):
        """Counts one kernel, which moves `traffic` bytes and uses these tensors."""
        kernel = Kernel(name, _caller(), kind, traffic, flops, is_float32, _is_in_layer())
        self.step.kernels.append(kernel)
        self.timeline.run(kernel.seconds, tensors)

    def wait(self, cause):
        self.step.waits.append(Wait(cause, _caller(), _is_in_layer()))

    def hold(self, storage):
        """Counts a new storage until it is freed, or one that has been resized."""
        key = storage_id(storage)
        if key not in self._held:
            weakref.finalize(storage, self._free, key).atexit = False
        self._free(key)
        size, place = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES, _caller()
        self._held[key] = size, place
        self._held_by_place[place] += size
        self.live_bytes += size
        self.most_bytes = max(self.most_bytes, self.live_bytes)
        if self.live_bytes > self.step.peak_bytes:
            self.step.peak_bytes, self.step.peak_place = self.live_bytes, place
            self.step.held_at_peak = self._held_by_place.copy()

    def holds(self, storage):
        return storage_id(storage) in self._held

    def _free(self, key):
        size, place = self._held.pop(key, (0, ""))
        self._held_by_place[place] -= size
        self.live_bytes -= size
        self.timeline.forget(key)

    def as_one_kernel(self, function):
        """Stands for `torch.compile`: the function reads its inputs and writes its results, once."""

        @wraps(function)
        def call(*args, **settings):
            key = (function, private.signature_of(args), private.signature_of(settings))
            if key not in self._fused_results:
                self._fused_results[key] = self._effects_of(function, args, settings)
            shapes, places_written = self._fused_results[key]
            result = private.tree_map_only(torch.Tensor, partial(torch.empty_like, device=CUDA), shapes)
            inputs = tensors_in(args, settings)
            distinct = list({_memory_of(tensor): tensor for tensor in inputs}.values())
            written = [inputs[place] for place in places_written]
            read_again = inputs[:1] if function.__name__ in FUSED_IN_TWO_PASSES else []
            traffic = bytes_of(distinct + read_again + written + tensors_in(result))
            self.launch(f"fused {function.__name__}", traffic, inputs)
            return result

        return call

    def _effects_of(self, function, args, settings):
        """Returns its results as meta tensors, and which of its input tensors it writes to."""
        inputs = tensors_in(args, settings)
        versions = list(map(private.version_of, inputs))
        self._is_fusing = True
        try:
            result = function(*args, **settings)
        finally:
            self._is_fusing = False
        written = [place for place, tensor in enumerate(inputs) if private.version_of(tensor) != versions[place]]
        return private.tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), result), written

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = private.name_of(operator)
        # A build without CUDA has no stream to give autograd for a gradient, so it must not see the device.
        if name == "device" and is_on_card(args[0]):
            is_hidden = not torch.version.cuda and private.is_asked_by_autograd()
            return torch.device("meta") if is_hidden else args[0].fake_device
        if kwargs.get("device") == torch.device("meta") and private.is_asked_by_autograd():
            kwargs["device"] = CUDA
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # it comes back as operators on the local shards
        if operator.namespace == "prim" or private.is_under_another_fake_mode():
            return operator(*args, **kwargs)
        if name == "add" and private.is_asked_by_autograd() and _are_gradients_of_a_matrix(*args):
            return self._on_card(torch.ops.aten.add_.Tensor, args, kwargs)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        inputs = tensors_in(args, kwargs)
        target = getattr(kwargs.get("device"), "type", None)
        if target != "cuda" and not any(map(is_on_card, inputs)):
            return _on_host_alone(operator, args, kwargs, inputs)
        if target == "meta":
            return operator(*private.tree_map_only(FakeTensor, _on_meta, args), **kwargs)
        if name in ("_local_scalar_dense", "equal") or target == "cpu" or (name == "copy_" and not is_on_card(args[0])):
            return self._on_host(operator, args, kwargs)
        return self._on_card(operator, args, kwargs)

    def _on_host(self, operator, args, kwargs):
        """An operator whose result the host gets."""
        name = private.name_of(operator)
        if name.startswith("new_") or name.endswith("_like"):
            return _with_values(operator, args, kwargs)
        source = tensors_in(args)[-1]
        self._copy_between(operator, args, kwargs, source, "read")
        if source.numel() > _MOST_KNOWN_VALUES:
            return _without_values(operator, args, kwargs)
        return _with_values(operator, args, kwargs)

    def _copy_between(self, operator, args, kwargs, source, cause):
        if not private.named_arguments(operator, args, kwargs).get("non_blocking"):
            self.wait(cause)
        self.timeline.transfer(cause, source.nbytes / HOST_LINK_RATE, [], blocks=True)

    def _on_card(self, operator, args, kwargs):
        name = private.name_of(operator)
        if name in _INDEXING:
            args = (args[0], self._as_positions(args[1]), *args[2:])
        elif torch.Tag.dynamic_output_shape in operator.tags and kwargs.get("output_size") is None:
            self.wait(name)  # for the size of the result
            return private.tree_map_only(torch.Tensor, self._placed, _with_values(operator, args, kwargs))
        if name == "copy_" and _memory_of(args[0]) == _memory_of(args[1]):
            return args[0]  # torch skips a copy of a tensor onto itself
        if name == "_grouped_mm":
            self._check_grouped_product(*args[:2])
        result = self._fake(operator, args, kwargs)
        inputs = tensors_in(args, kwargs)
        outputs = [tensor for tensor in tensors_in(result) if is_on_card(tensor)]
        if "c10d" in operator.namespace:
            self._hold_fresh(outputs, inputs)
            self._collective(operator, args, kwargs, outputs)
            return result
        _follow_values(operator, args, kwargs, outputs)
        if self._is_fusing:
            return result
        fresh = self._hold_fresh(outputs, inputs)
        if name in ("_to_copy", "copy_") and not is_on_card(inputs[-1]):
            if not inputs[-1].is_meta:
                self._copy_between(operator, args, kwargs, inputs[-1], "upload")
        elif _launches_kernel(operator, fresh):
            self._count(operator, private.named_arguments(operator, args, kwargs), outputs, fresh)
        return result

    def _as_positions(self, indices):
        """Torch turns a mask into positions, whose count the host must learn. It uploads the host's own indices."""
        positions = []
        for index in indices:
            if index is not None and index.dtype == torch.bool:
                self.wait("mask")
                positions += map(self._placed, values_of(index).nonzero().T)
                continue
            if index is not None and not is_on_card(index):
                self.wait("upload")
            positions.append(index)
        return positions

    def _placed(self, tensor):
        return self._on_card(private.TO_COPY, (tensor,), {"device": CUDA, "non_blocking": True})

    def _check_grouped_product(self, left, right):
        for tensor in (left, right):
            if tensor.storage_offset() * tensor.element_size() % 16:
                raise RuntimeError("expected data_ptr to be aligned to 16 bytes")
        if left.dtype != torch.bfloat16:
            self.wait("a grouped product outside bfloat16")  # torch reads the offsets, and loops

    def _hold_fresh(self, outputs, inputs):
        earlier = set(_storages(inputs))
        fresh = [tensor for tensor in outputs if storage_id(tensor.untyped_storage()) not in earlier]
        for tensor in fresh:
            self.hold(tensor.untyped_storage())
        return fresh

    def _count(self, operator, named, outputs, fresh):
        name, traffic = private.name_of(operator), memory_traffic(operator, named, fresh)
        kind, flops, dtype = arithmetic(operator, named, outputs, values_of) or ("memory", 0, None)
        self.launch(name, traffic, tensors_in(named), kind=kind, flops=flops, is_float32=dtype == torch.float32)

    def _collective(self, operator, args, kwargs, outputs):
        name = private.name_of(operator)
        if "wait" in name or "wrap" in name:  # a real card returns the same memory, and a fake one does not
            self.timeline.pass_on(tensors_in(args), outputs)
            return
        if not tensors_in(args):
            return
        group = private.group_among(args)
        tensors = tensors_in(args)
        if name == "recv_":  # beside the send that was posted with it
            seconds = tensors[0].nbytes / LINK_RATE
            self.timeline.transfer((group.group_name, "in"), seconds, tensors, blocks=False)
            return
        sent = bytes_sent(name, tensors, group.size())
        self.step.sent_bytes += sent
        blocks = not private.named_arguments(operator, args, kwargs).get("async_op", True)
        if name == "send":
            self.timeline.transfer(group.group_name, sent / LINK_RATE, [], blocks=False)
        else:
            self.timeline.transfer(group.group_name, sent / LINK_RATE, tensors + outputs, blocks=blocks)


def _are_gradients_of_a_matrix(total, part):
    """Autograd adds those of a tied weight in place, but never under a dispatch mode such as the card."""
    if not (is_on_card(total) and is_on_card(part)):
        return False
    return total.ndim == 2 and total.is_contiguous() and (total.shape, total.dtype) == (part.shape, part.dtype)


def _storages(tensors):
    return [storage_id(tensor.untyped_storage()) for tensor in tensors if is_on_card(tensor)]


def _memory_of(tensor):
    return storage_id(tensor.untyped_storage()), tensor.storage_offset(), private.signature_of(tensor)


def _launches_kernel(operator, fresh):
    if "empty" in private.name_of(operator) or torch.Tag.inplace_view in operator.tags:
        return False
    return any(tensor.numel() for tensor in fresh) or bool(private.written_arguments(operator))


def _with_values(operator, args, kwargs):
    """Runs the operator on the host."""
    args, kwargs = private.tree_map_only(FakeTensor, values_of, (args, kwargs))
    if kwargs.get("device") is not None:
        kwargs["device"] = torch.device("cpu")
    return operator(*args, **kwargs)


def _on_host_alone(operator, args, kwargs, inputs):
    """Offloaded weights and their optimizer are not computed either."""
    sizes = [tensor.numel() for tensor in inputs if tensor.is_floating_point() and not tensor.is_meta]
    if private.name_of(operator) == "zeros":
        sizes.append(math.prod(args[0]))
    goes_to_meta = kwargs.get("device") == torch.device("meta")
    if max(sizes, default=0) <= _MOST_KNOWN_VALUES or operator.is_view or goes_to_meta or operator.namespace != "aten":
        return operator(*args, **kwargs)
    return _without_values(operator, args, kwargs)


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _without_values(operator, args, kwargs):
    """Gives the host results whose pages stay untouched, so that they take neither time nor real memory."""

    def on_host(tensor):
        make = torch.empty if tensor.numel() > _MOST_KNOWN_VALUES else torch.ones
        return make(tensor.shape, dtype=tensor.dtype, device="cpu")

    if torch.Tag.inplace_view in operator.tags:
        return operator(*args, **kwargs)
    if private.name_of(operator).endswith("_"):
        return args[0] if private.has_result(operator) else None
    if "out" in kwargs:
        return kwargs["out"]
    if "device" in kwargs:
        kwargs = kwargs | {"device": torch.device("meta")}
    args, kwargs = private.tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
    return private.tree_map_only(torch.Tensor, on_host, operator(*args, **kwargs))


def _follow_values(operator, args, kwargs, outputs):
    """Gives the outputs their values where the host may come to depend on them, as on lengths and positions."""
    name = private.name_of(operator)
    inputs = tensors_in(args, kwargs)
    is_large = not operator.is_view and any(one.numel() > _MOST_KNOWN_VALUES for one in outputs)
    if not outputs or "empty" in name or is_large:
        return
    unknown = [one for one in inputs if (not hasattr(one, "known") if is_on_card(one) else one.is_meta)]
    if all(one.numel() == 1 or not one.is_floating_point() for one in outputs):
        follows = all(is_on_card(one) and one.numel() <= _MOST_GUESSED_VALUES for one in unknown)
    else:  # a tower may work its masks out in floats
        follows = not unknown and any(map(is_on_card, inputs)) and not _is_in_layer()
    if name == "any" and outputs[0].ndim == 0 and unknown:
        outputs[0].known = torch.tensor(False)  # or DeepSpeed would find an overflow, and skip the step
    elif follows and not any(one.numel() > 1 and one.is_floating_point() for one in unknown):
        for output, known in zip(outputs, tensors_in(_with_values(operator, args, kwargs)), strict=True):
            output.known = known


@cache
def _is_plumbing(filename):
    return any(part in filename for part in _PLUMBING)


def _caller():
    """The file and line that asked for the present operator."""
    frame = sys._getframe(1)
    while frame.f_back and _is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"


def _is_in_layer():
    """Whether a layer of the decoder or of a tower is running, or the backward pass."""
    frame = sys._getframe(1)
    while frame:
        if frame.f_code.co_name == "forward_with_checkpointing" or private.is_backward_frame(frame):
            return True
        frame = frame.f_back
    return False
