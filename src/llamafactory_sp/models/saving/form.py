"""The names, shapes and types that tensors take in the saved files."""

import re
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightTransform, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from llamafactory_sp.models.loading.conversions import converting_by_whole_shapes

State = dict[str, Tensor]


class StoredForm(NamedTuple):
    """It can be sent to ranks that have never seen the base's files."""

    dtype: torch.dtype | None
    """Of the final save. A checkpoint keeps the weights' own."""
    base_shapes: dict[str, torch.Size]
    conversions: list[WeightTransform] | None
    """What loading did to the base's tensors."""
    never_downcast: frozenset[str]
    """The names of tensors that keep their type even in the final save."""

    def of(self, model: PreTrainedModel, state: State, *, is_final: bool) -> State:
        """`state` holds whole layers of the model, and all names of a tied weight."""
        state = remove_tied_weights_from_state_dict(dict(state), model)
        vars(model)["_weight_conversions"] = self.conversions
        with converting_by_whole_shapes():
            state = revert_weight_conversion(model, self.downcast(model, state) if is_final else state)
        # transformers takes some experts either way round and never turns them back. Other readers take one way.
        return {name: tensor.mT if self._is_turned(name, tensor) else tensor for name, tensor in state.items()}

    def downcast(self, model: PreTrainedModel, state: State) -> State:
        """Cast the tensors to the type of the final save."""
        if self.dtype is None:
            return state
        float32_patterns = model._get_dtype_plan(self.dtype)  # what loading in that type leaves in float32
        cast = dict(state)
        for name, tensor in state.items():
            is_spared = name in self.never_downcast or any(re.search(pattern, name) for pattern in float32_patterns)
            if tensor.is_floating_point() and not is_spared:
                cast[name] = tensor.to("meta" if tensor.is_meta else "cpu", self.dtype)
        return cast

    def _is_turned(self, name: str, tensor: Tensor) -> bool:
        return tensor.dim() == 3 and tensor.shape != self.base_shapes.get(name) == tensor.mT.shape
