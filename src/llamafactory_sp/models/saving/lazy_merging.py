"""Merging an adapter into weights that are still in their files, so that `export` never holds the whole model.

An adapted weight becomes a lazy tensor, which merges the part that is asked for as that part is written.
"""

from functools import partial
from typing import cast

import torch
from peft import PeftModel
from peft.tuners import lora
from torch import Tensor, nn

from llamafactory_sp.models.fused.adapted_experts import low_rank_of
from llamafactory_sp.models.loading.boxes import Box
from llamafactory_sp.models.loading.lazy import LazyTensor, Reader, read_box, read_whole


class LazyMerging:
    """Takes an adapter's layers out of a model, and leaves lazily merged weights. The products run on `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last_merged: dict[lora.Linear, Tensor] = {}  # a matrix is written in consecutive pieces

    def take_layers(self, model: PeftModel) -> None:
        """Merge the linear layers and the experts. Whatever else the adapter holds is small, and is left to PEFT."""
        self._take_from(model, model.active_adapter)

    def _take_from(self, parent: nn.Module, adapter: str) -> None:
        for name, child in list(parent.named_children()):
            self._take_from(child, adapter)  # first, since the wrappers of experts are nested
            if type(child) is lora.Linear and not child.lora_bias[adapter]:
                base = child.base_layer
                del child.base_layer
                _replace(base, "weight", partial(self._read_matrix, child, cast(Tensor, base.weight)))
                setattr(parent, name, base)
            elif isinstance(child, lora.ParamWrapper) and child.get_param().ndim == 3:
                _replace(child.get_base_layer(), child.parameter_name, self._stack_reader(child, adapter))
                setattr(parent, name, child.base_layer)

    def _read_matrix(self, layer: lora.Linear, weight: Tensor, box: Box) -> Tensor:
        if layer not in self._last_merged:
            self._last_merged = {layer: self._merge_matrix(layer, weight)}
        return self._last_merged[layer][box]

    def _merge_matrix(self, layer: lora.Linear, weight: Tensor) -> Tensor:
        """Let PEFT merge a copy of the weight, since it knows each kind of adapter, such as DoRA."""
        holder = nn.Module()
        holder.weight = nn.Parameter(read_whole(weight).clone(), requires_grad=False)
        layer.base_layer = holder
        layer.merged_adapters.clear()
        layer.to(self._device).merge()
        del layer.base_layer
        return holder.weight.detach().cpu()

    def _stack_reader(self, wrapper: lora.ParamWrapper, adapter: str) -> Reader:
        """Return what merges any part of a stack. PEFT would form the update of all experts at once."""
        weight = wrapper.get_param()
        with torch.no_grad():
            update = low_rank_of(wrapper, adapter)
        if getattr(wrapper.get_base_layer(), "is_transposed", False):
            update = update.transposed()

        @torch.no_grad()
        def read(box: Box) -> Tensor:
            experts, rows, columns = box
            left = update.lora_b[experts, rows].to(self._device, torch.float32)
            right = update.lora_a[experts, :, columns].to(self._device, torch.float32)
            merged = read_box(weight, box).to(self._device, torch.float32, copy=True)
            return merged.baddbmm_(left, right, alpha=update.scale).to("cpu", weight.dtype)

        return read


def _replace(module: nn.Module, name: str, read: Reader) -> None:
    weight = module.get_parameter(name)
    setattr(module, name, nn.Parameter(LazyTensor(weight.shape, weight.dtype, read), requires_grad=False))
