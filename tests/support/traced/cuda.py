"""Makes torch's public CUDA functions answer for the traced card."""

import os
import shutil
import warnings
from functools import wraps
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn import functional

from tests.support.traced import private
from tests.support.traced.card import Card, is_on_card
from tests.support.traced.streams import Event, Stream

TOTAL_BYTES = int(79.2 * 2**30)
OUTSIDE_TORCH_BYTES = 2 * 2**30
"""What CUDA's context and NCCL's buffers take of the card."""
_DISK = SimpleNamespace(total=2**44, used=0, free=2**44)
_H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=TOTAL_BYTES,
    uuid="0",
    warp_size=32,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    memory_clock_rate=2619000,
    memory_bus_width=5120,
)
_ATEN = torch.library.Library("aten", "IMPL")
_ANSWERS = {
    "is_available": True,
    "is_initialized": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "current_device": 0,
    "get_device_properties": _H100,
    "get_device_capability": (9, 0),
    "get_device_name": _H100.name,
    "get_per_process_memory_fraction": 1.0,
    "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    **dict.fromkeys(("init", "set_device", "set_rng_state", "manual_seed", "manual_seed_all", "empty_cache")),
}


def install():
    """Returns the card, which counts while it is entered. Call this before transformers is imported."""
    card = Card()
    warnings.filterwarnings("ignore", "'pin_memory' argument")  # the loader finds no driver to pin with
    private.pretend_to_have_a_driver()
    torch.autograd.set_multithreading_enabled(False)  # the card is a dispatch mode of this thread
    for name, answer in _ANSWERS.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.device_count = lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
    shutil.disk_usage = lambda path: _DISK  # a run checks that its weights will have room
    torch.accelerator.is_available = lambda: False
    torch.backends.cuda.can_use_cudnn_attention = lambda *_: True
    torch.backends.cudnn.version = lambda: 92400
    functional.scaled_dot_product_attention = _choosing_as_on_an_h100(functional.scaled_dot_product_attention)
    _install_streams(card)
    _install_memory(card)
    _install_tensor_methods()
    _install_missing_shapes()
    return card


def join_ranks(size):
    """This process becomes the first of `size` ranks, in machines of up to 8. The others do as it does."""
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(min(size, 8))}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    private.join_fake_world(size, 0)

    def gather_objects(gathered, mine, group=None):
        gathered[:] = [mine] * len(gathered)

    dist.all_gather_object = gather_objects
    dist.broadcast_object_list = dist.barrier = lambda *_, **__: None
    # DDP's reducer times itself through the driver. So its buckets are held, but its transfers are not counted.
    torch.nn.parallel.DistributedDataParallel.forward = lambda ddp, *args, **named: ddp.module(*args, **named)


def _install_streams(card):
    torch.cuda.Stream, torch.cuda.Event = Stream, Event
    torch.cuda.stream = card.timeline.on
    torch.cuda.current_stream = lambda device=None: card.timeline.current
    torch.accelerator.current_stream = torch.cuda.current_stream
    torch.cuda.default_stream = lambda device=None: card.timeline.compute
    torch.cuda.synchronize = lambda device=None: card.wait("synchronize")


def _install_memory(card):
    def reset_peak(device=None):
        card.most_bytes = card.live_bytes

    def resize(storage, size):
        """FSDP2 frees and refills its weights in this way."""
        stock_resize(storage, size)
        if card.holds(storage):
            card.hold(storage)
        return storage

    torch.cuda.reset_peak_memory_stats = reset_peak
    torch.cuda.max_memory_allocated = torch.cuda.max_memory_reserved = lambda device=None: card.most_bytes
    torch.cuda.memory_allocated = torch.cuda.memory_reserved = lambda device=None: card.live_bytes
    torch.cuda.mem_get_info = lambda device=None: (TOTAL_BYTES - OUTSIDE_TORCH_BYTES - card.live_bytes, TOTAL_BYTES)
    stock_resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = resize


def _install_tensor_methods():
    def make_tensor(values, *args, **named):
        """Torch reads a list of the card's scalars behind the card's back."""
        if isinstance(values, list) and any(map(is_on_card, values)):
            values = [value.item() if is_on_card(value) else value for value in values]
        return stock_make_tensor(values, *args, **named)

    def swap_tensors(old, new):
        """Fake weights cannot be swapped, but the DTensors around them can."""
        if isinstance(new, DTensor):
            stock_swap_tensors(old, new)
        else:
            old.data = new

    stock_swap_tensors = torch.utils.swap_tensors
    stock_make_tensor = torch.tensor
    torch.tensor = wraps(stock_make_tensor)(make_tensor)
    torch.Tensor.pin_memory = lambda tensor, *_: tensor
    torch.Tensor.record_stream = lambda tensor, stream: None
    private.FakeTensor.tolist = lambda tensor: tensor.cpu().tolist()
    torch.utils.swap_tensors = swap_tensors


def _install_missing_shapes():
    """Torch's own rule for the shapes of this operator does not take the operator's arguments."""

    def efficient_attention_backward(grad_output, query, key, value, *args, **named):
        return *(tensor.new_empty(tensor.shape) for tensor in (query, key, value)), query.new_empty(())

    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        _ATEN.impl("_efficient_attention_backward", efficient_attention_backward, "Meta", allow_override=True)


def _choosing_as_on_an_h100(stock):
    """Torch asks the driver which kernel to take: cuDNN's if it fits, and else the memory-efficient one."""

    @wraps(stock)  # torch's context parallelism replaces the function by its name
    def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
        if not query.is_cuda:
            return stock(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
        query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
        bias = attn_mask
        if bias is not None:
            bias = torch.where(bias, 0.0, -torch.inf) if bias.dtype == torch.bool else bias
            bias = bias.to(dtype).expand(*query.shape[:-1], key.shape[-2])
        if dtype != torch.float32 and query.shape[-1] <= 256 and query.shape[-1] % 8 == 0:
            return private.cudnn_attention(query, key, value, bias, True, dropout_p, is_causal, False, scale=scale)[0]
        if (sharing := query.shape[1] // key.shape[1]) > 1:
            key, value = (tensor.repeat_interleave(sharing, 1) for tensor in (key, value))
        return private.efficient_attention(query, key, value, bias, True, dropout_p, is_causal, scale=scale)[0]

    return attention
