"""The names, shapes and types that tensors take in the saved files."""

import re
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightTransform, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from llamafactory_sp.models.loading.conversions import converting_by_whole_shapes

State = dict[str, Tensor]


class StoredForm(NamedTuple):
    """How a model's tensors are to be stored. It can be sent to ranks that have never seen the base's files."""

    dtype: torch.dtype | None
    """The dtype of the final save. A checkpoint keeps the weights' own."""
    base_shapes: dict[str, torch.Size]
    conversions: list[WeightTransform] | None
    """What loading did to the base's tensors."""
    never_downcast: frozenset[str]
    """The names of tensors that keep their type even in the final save."""

    def of(self, model: PreTrainedModel, state: State, *, is_final: bool) -> State:
        """Return the tensors as the files will hold them. `state` has whole layers, and all names of a tied weight."""
        state = _without_tied_names(model, state)
        vars(model)["_weight_conversions"] = self.conversions
        with converting_by_whole_shapes():
            state = revert_weight_conversion(model, self.downcast(model, state) if is_final else state)
        return {name: self._oriented_as_in_base(name, tensor) for name, tensor in state.items()}

    def downcast(self, model: PreTrainedModel, state: State) -> State:
        """Cast the tensors to the type of the final save."""
        if self.dtype is None:
            return state
        float32_patterns = model._get_dtype_plan(self.dtype)  # what loading in that type leaves in float32
        cast = dict(state)
        for name, tensor in state.items():
            keeps_dtype = name in self.never_downcast or any(re.search(pattern, name) for pattern in float32_patterns)
            if tensor.is_floating_point() and not keeps_dtype:
                cast[name] = tensor.to("meta" if tensor.is_meta else "cpu", self.dtype)
        return cast

    def _oriented_as_in_base(self, name: str, tensor: Tensor) -> Tensor:
        """Undo a transposition of stacked experts. transformers loads them either way, but other readers do not."""
        base_shape = self.base_shapes.get(name)
        if tensor.dim() == 3 and tensor.shape != base_shape and tensor.mT.shape == base_shape:
            return tensor.mT
        return tensor


def _without_tied_names(model: PreTrainedModel, state: State) -> State:
    """Keep the one name of each tied weight that transformers would keep."""
    num_names = Counter(map(id, state.values()))
    # A lazy tensor has no storage to tell it by. For tensors on the meta device, transformers asks the model.
    tied = {name: tensor.to("meta") for name, tensor in state.items() if num_names[id(tensor)] > 1}
    kept = remove_tied_weights_from_state_dict(dict(tied), model)
    return {name: tensor for name, tensor in state.items() if name in kept or name not in tied}
