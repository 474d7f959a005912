"""transformers renames and reshapes some tensors on loading, and undoes that on saving. ZeRO-3 misleads it in both."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import Transpose


class _WholeShapes:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    def get_parameter(self, name: str) -> Tensor:
        weight = self._model.get_parameter(name)
        return torch.empty(getattr(weight, "ds_shape", weight.shape), device="meta")


@contextmanager
def converting_by_whole_shapes() -> Iterator[None]:
    """Some experts are transposed unless they have the model's shape, and under ZeRO-3 every weight looks empty."""
    stock: Callable[..., object] = Transpose.convert

    def convert(self: Transpose, *args: object, model: PreTrainedModel | None = None, **settings: object) -> object:
        return stock(self, *args, model=model and _WholeShapes(model), **settings)

    with patch.object(Transpose, "convert", convert):
        yield


def forget_unused_conversions(model: PreTrainedModel) -> None:
    """Loading does that by itself, except under ZeRO-3, where saving would then undo what was never done."""
    if conversions := getattr(model, "_weight_conversions", None):
        vars(model)["_weight_conversions"] = [conversion for conversion in conversions if conversion.was_used()]
