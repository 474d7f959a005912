"""transformers renames and reshapes some tensors on loading, and undoes that on saving. ZeRO-3 misleads it in both."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import Transpose

from llamafactory_sp.models.internals import patched


class _WholeShapes:
    """Stands in for a model, and gives each parameter the shape that it has before ZeRO-3 shards it."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    def get_parameter(self, name: str) -> Tensor:
        weight = self._model.get_parameter(name)
        return torch.empty(getattr(weight, "ds_shape", weight.shape), device="meta")


@contextmanager
def converting_by_whole_shapes() -> Iterator[None]:
    """Show transformers the unsharded shapes of the weights while it converts tensors inside this block.

    It transposes some experts unless they have the model's shape, and under ZeRO-3 every weight looks empty.
    """
    stock: Callable[..., object] = Transpose.convert

    def convert(self: Transpose, *args: object, model: PreTrainedModel | None = None, **kwargs: object) -> object:
        return stock(self, *args, model=model and _WholeShapes(model), **kwargs)

    with patched(Transpose, "convert", convert):
        yield


def forget_unused_conversions(model: PreTrainedModel) -> None:
    """Drop the conversions that loading did not apply, or saving would undo what was never done.

    transformers drops them by itself, except under ZeRO-3.
    """
    if conversions := getattr(model, "_weight_conversions", None):
        vars(model)["_weight_conversions"] = [conversion for conversion in conversions if conversion.was_used()]
