"""Every private name of torch that the traced card needs. A new torch that moves one fails here."""

import ctypes
import sys
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

__all__ = ["FakeTensor", "TorchDispatchMode", "tree_map_only"]

TO_COPY = torch.ops.aten._to_copy.default
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention
_FIRST_ARGUMENT = object()
_kept_alive = []


class FakeOperators:
    """Runs operators on fake CUDA tensors. It remembers the shapes of results, as torch is slow to find them."""

    def __init__(self):
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._results = {}

    def __call__(self, operator, args, kwargs):
        if operator.is_view and isinstance(args[0], FakeTensor):
            with fake_tensor.in_kernel_invocation_manager(self._mode):
                views = operator(*args, **kwargs)
            return list(map(self._on_card, views)) if isinstance(views, list) else self._on_card(views)
        if operator.namespace != "aten" or torch.Tag.inplace_view in operator.tags:
            return self._run(operator, args, kwargs)
        key = (operator, signature_of(args), signature_of(kwargs))
        if (remembered := self._results.get(key)) is _FIRST_ARGUMENT:
            return args[0]
        if remembered is not None:
            return self._on_card(torch.empty_strided(*remembered[:2], dtype=remembered[2], device="meta"))
        result = self._run(operator, args, kwargs)
        if args and result is args[0]:
            self._results[key] = _FIRST_ARGUMENT
        elif isinstance(result, FakeTensor) and _is_new(result, args, kwargs):
            self._results[key] = signature_of(result)
        return result

    def _run(self, operator, args, kwargs):
        with self._mode:
            return operator(*args, **kwargs)

    def _on_card(self, tensor):
        return tensor if isinstance(tensor, FakeTensor) else FakeTensor(self._mode, tensor, torch.device("cuda", 0))


def _is_new(result, *arguments):
    earlier = [storage_id(one.untyped_storage()) for one in tensors_in(arguments)]
    return result.fake_device.type == "cuda" and storage_id(result.untyped_storage()) not in earlier


def signature_of(value):
    """All of an argument that decides the shapes of an operator's results, in a form that can be hashed."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, isinstance(value, FakeTensor)
    if type(value) in (list, tuple):
        return tuple(map(signature_of, value))
    if isinstance(value, dict):
        return tuple(value), signature_of(tuple(value.values()))
    return type(value), value


def tensors_in(*values):
    """The tensors among these values, and in their lists and dicts."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
        elif isinstance(value, dict):
            found += tensors_in(*value.values())
    return found


def is_under_another_fake_mode():
    """DTensor works out shapes under one of its own."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def name_of(operator):
    return operator._opname


def named_arguments(operator, args, kwargs):
    return dict(zip(_argument_names(operator), args, strict=False)) | kwargs


@cache
def _argument_names(operator):
    return [argument.name for argument in operator._schema.arguments]


@cache
def written_arguments(operator):
    arguments = operator._schema.arguments
    return [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]


def has_result(operator):
    return bool(operator._schema.returns)


def storage_id(storage):
    return storage._cdata


def version_of(tensor):
    """A number that grows whenever the tensor is written to."""
    return tensor._version


def is_backward_frame(frame):
    return frame.f_code.co_name == "_engine_run_backward"


def is_asked_by_autograd():
    """Whether autograd's C++ engine called the dispatch mode that calls this, with no Python in between."""
    frame = sys._getframe(2)
    while frame.f_code.co_filename.endswith(("_compile.py", "eval_frame.py")):
        frame = frame.f_back
    return is_backward_frame(frame)


def pretend_to_have_a_driver():
    """Lets fake CUDA tensors be made and differentiated. It changes the process for good."""
    if torch.version.cuda:
        _claim_a_cuda_context()
    else:
        _borrow_a_device_guard()
    torch._C._get_accelerator = lambda *_, **__: torch.device("cuda")
    torch._C._accelerator_setAllocatorSettings = lambda settings: None
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.cuda._lazy_init = lambda: None
    torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda device: 0
    fake_tensor.init_gpu_context = lambda device: None
    FakeTensorMode.avoid_device_init = True
    FakeTensor.__reduce_ex__ = lambda tensor, protocol: tensor.cpu().__reduce_ex__(protocol)  # for `torch.save`


def _claim_a_cuda_context():
    """Autograd puts one question to the driver, `CUDAHooks::hasPrimaryContext`, so we answer it in the C++ object."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    get_hooks = library._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks = get_hooks()
    header, method, word = 2, 4, ctypes.sizeof(ctypes.c_void_p)
    table = (ctypes.c_void_p * 100).from_buffer_copy(ctypes.string_at(hooks[0] - header * word, 100 * word))
    answer = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    table[header + method] = ctypes.cast(answer, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + header * word
    _kept_alive.extend([table, answer])


def _borrow_a_device_guard():
    """A build without CUDA has no guard for it, so it gets that of a made-up accelerator."""

    class Guard(torch._C._acc.DeviceGuard):
        def type_(self):
            return torch._C._autograd.DeviceType.CUDA

    _kept_alive.append(Guard())
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("traced", device_guard=_kept_alive[-1])
    library = ctypes.CDLL(torch._C.__file__)
    guards = (ctypes.c_void_p * 21).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    cuda, private_use = 1, 20
    guards[cuda] = guards[private_use]


def join_fake_world(size, rank):
    """Every group gets the backend that sends nothing."""
    from torch.distributed._tools import fake_collectives  # noqa: F401 (gives the collectives their shapes)
    from torch.testing._internal.distributed.fake_pg import FakeStore

    c10d = dist.distributed_c10d
    new_group = c10d._new_process_group_helper

    def new_fake_group(group_size, group_rank, members, backend, *args, **settings):
        return new_group(group_size, group_rank, members, "fake", *args, **settings | {"backend_options": None})

    c10d._new_process_group_helper = new_fake_group
    dist._verify_params_across_processes = lambda *_: None
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())


def group_among(args):
    """The process group of a collective's operator. The functional ones name it by a string, last."""
    boxed = next((one for one in args if isinstance(one, torch.ScriptObject)), None)
    if boxed is not None:
        return dist.ProcessGroup.unbox(boxed)
    return dist.distributed_c10d._resolve_process_group(args[-1]) if isinstance(args[-1], str) else args[-1]
