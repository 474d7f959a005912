"""The few places where we look into Python functions or patch a library, because it offers no public way.

tests/models/test_internals.py fails when a library moves something that these depend on.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

PackHook = Callable[[Tensor], Any]
UnpackHook = Callable[[Any], Tensor]
TensorT = TypeVar("TensorT", bound=Tensor)


def has_same_definition(function: object, example: Callable[..., object]) -> bool:
    """Return whether both functions come from one `def`, as all closures that one factory makes do."""
    return inspect.isfunction(function) and function.__code__ is example.__code__


def captured_variable(closure: Callable[..., object], name: str) -> Any:
    """Return the value that a closure took from the function that made it."""
    return inspect.getclosurevars(closure).nonlocals[name]


def global_used_by(function: FunctionType, name: str) -> Any:
    """Return what a global name means in the function, or None if the function does not use that name."""
    if name not in function.__code__.co_names:
        return None
    return function.__globals__[name]


def with_global_replaced(function: FunctionType, name: str, value: object) -> FunctionType:
    """Return a copy of the function in which a global name means `value`. Its module stays as it is."""
    names = function.__globals__ | {name: value}
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def patched(owner: object, name: str, value: object) -> AbstractContextManager[object]:
    """Replace an attribute of a class or a module inside a `with` block. The attribute must exist."""
    return mock.patch.object(owner, name, value)


def current_saved_tensors_hooks() -> tuple[PackHook, UnpackHook] | None:
    """Return the hooks of the innermost `saved_tensors_hooks` block, such as a checkpoint's, if there is one."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def write_count(tensor: Tensor) -> int:
    """Return a number that torch raises whenever the tensor is written to in place."""
    return tensor._version


def viewed_tensor(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, or None if it is no view."""
    return tensor._base


def tensor_without_storage(kind: type[TensorT], shape: Sequence[int], dtype: torch.dtype) -> TensorT:
    """Return a tensor on the CPU whose class answers every operation on it, in `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=torch.device("cpu"))


def map_tensors(kind: type[TensorT], function: Callable[[TensorT], Tensor], nested: Any) -> Any:
    """Apply the function to each tensor of this kind inside lists, tuples and dicts."""
    return tree_map_only(kind, function, nested)


def writes_first_argument(operation: Any) -> bool:
    """Return whether an operator of torch, such as `aten.add_.Tensor`, works in place."""
    alias = operation._schema.arguments[0].alias_info
    return alias is not None and alias.is_write
