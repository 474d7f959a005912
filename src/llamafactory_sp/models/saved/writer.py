"""Writing a model or an adapter, and its tokenizer, the same way after every engine."""

import copy
import re
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from llamafactory_sp.config.options import Options
from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.adapter_files import read_adapter
from llamafactory_sp.models.adapters import save_base_changes
from llamafactory_sp.models.anatomy import Model, without_adapter
from llamafactory_sp.models.conversions import converting_by_whole_shapes
from llamafactory_sp.models.saved.base_files import BaseFiles, read_base_files
from llamafactory_sp.models.saved.older_readers import restate_config, restate_tied_head, restate_tokenizer

Processing = PreTrainedTokenizerBase | ProcessorMixin
State = dict[str, Tensor]


class ModelWriter:
    """Made on the ranks that write, before an engine wraps the model."""

    def __init__(self, model: Model, config: PreTrainedConfig, options: Options) -> None:
        """`config` is the base's, from before loading."""
        self.model, name = model, options.run.save_dtype
        self.dtype: torch.dtype | None = None if name == "auto" else getattr(torch, name)
        if isinstance(model, PeftModel):
            self.base = BaseFiles({}, _frozen_in_adapter(model, options))
        else:
            self.base = read_base_files(model, config, options.model)

    def write(self, folder: Path, state: State | None = None, *, is_final: bool, shard_size: str = "50GB") -> None:
        """`state` is the weights, if an engine has gathered them. A checkpoint keeps their type and their shapes."""
        model, dtype = self.model, self.dtype if is_final else None
        state = dict(model.state_dict() if state is None else state)
        if isinstance(model, PeftModel):
            trained = {name for name, weight in model.named_parameters(remove_duplicate=False) if weight.requires_grad}
            state |= self._narrowed({name: state[name] for name in trained & state.keys()}, dtype) | self.base.unloaded
            model.save_pretrained(str(folder), state_dict=state, save_embedding_layers=bool(self.base.unloaded))
            save_base_changes(model, folder)
            restate_tied_head(folder, model)
            return
        # Offloaded weights are fetched by their names in the model, so save_pretrained must do the renaming.
        is_offloaded = any(tensor.is_meta for tensor in state.values())
        if not is_offloaded:
            state = self.as_stored(state, is_final=is_final)
        accept_generation_settings(model)
        state |= self.base.unloaded
        model.save_pretrained(folder, state_dict=state, max_shard_size=shard_size, save_original_format=is_offloaded)
        restate_config(folder, model.config, dtype)

    def as_stored(self, state: State, *, is_final: bool) -> State:
        model = without_adapter(self.model)
        for name, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
            if model.get_parameter_or_buffer(name) is model.get_parameter_or_buffer(source):
                state.pop(name, None)  # FSDP2 gathers a copy for each name
        state = self._narrowed(remove_tied_weights_from_state_dict(state, model), self.dtype if is_final else None)
        with converting_by_whole_shapes():
            state = revert_weight_conversion(model, state)
        for name, tensor in state.items():
            # transformers takes some experts either way round and never turns them back. Other readers take one way.
            if is_final and tensor.dim() == 3 and tensor.shape != self.base.shapes.get(name) == tensor.mT.shape:
                state[name] = tensor.mT
        return state

    def _narrowed(self, state: State, dtype: torch.dtype | None) -> State:
        if dtype is None:
            return state
        wide = without_adapter(self.model)._get_dtype_plan(dtype)  # what loading in that type leaves in float32
        return {
            name: tensor.to("meta" if tensor.is_meta else "cpu", dtype)
            if tensor.is_floating_point() and not any(re.search(part, name) for part in wide)
            else tensor
            for name, tensor in state.items()
        }


def writer_for_parts(writer: ModelWriter | None, model: PreTrainedModel, world: World) -> ModelWriter:
    """The first rank's on all ranks, less the unloaded tensors. It may be alone in having seen the base's files."""
    if writer:
        writer = copy.copy(writer)
        writer.base = writer.base._replace(unloaded={})
        del writer.model
    writer, model._weight_conversions = world.broadcast((writer, getattr(model, "_weight_conversions", None)))
    assert writer
    writer.model = model
    return writer


def write_processing(processing: Processing, folder: Path) -> None:
    processing.save_pretrained(folder)
    restate_tokenizer(folder, processing.tokenizer if isinstance(processing, ProcessorMixin) else processing)


def accept_generation_settings(model: PreTrainedModel) -> None:
    """transformers saves odd ones, such as a temperature without sampling, only if nothing changed since loading."""
    model.generation_config._original_object_hash = hash(model.generation_config)


def _frozen_in_adapter(model: PeftModel, options: Options) -> State:
    """An adapter that goes on training may have brought embeddings that it does not train."""
    if not (adapter := options.lora.continued_adapter):
        return {}
    frozen = {name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad}
    stored = read_adapter(without_adapter(model), adapter).weights
    return {name: tensor.clone() for name, tensor in stored.items() if name in frozen}
