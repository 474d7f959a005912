"""Finding, before the first step, whatever would stop the final save or the loading of its result."""

import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from transformers import PreTrainedConfig, TrainingArguments
from transformers.utils import CONFIG_NAME

from llamafactory_sp.errors import UserError
from llamafactory_sp.models.anatomy import without_adapter
from llamafactory_sp.models.expert_stacks import whole_shape
from llamafactory_sp.models.saving.form import State
from llamafactory_sp.models.saving.writer import ModelWriter

_WEIGHT_FILES = ("model*.safetensors", "adapter_model.safetensors")


def try_saving(writer: ModelWriter, arguments: TrainingArguments) -> None:
    """Save everything but the weights' values to a temporary folder, and check that the output folder can take it."""
    base = without_adapter(writer.model)
    with tempfile.TemporaryDirectory() as name:
        draft = Path(name)
        try:
            state = _meta_state(writer)
            writer.write_processing(draft)
            pickle.dumps(arguments)
            if not getattr(base, "is_quantized", False):  # an adapter's base is tried too, if `export` can take it
                _try_settings(writer, base.config, draft)
        except Exception as error:  # each library and family raises its own kinds
            raise UserError(
                f"The trained model could not be saved and loaded again: {' '.join(str(error).split())}\n"
                f"Correct that in the options or in the files of {base.name_or_path}."
            ) from None
        file_names = [path.name for path in draft.iterdir()]
    tensors = [*state.values(), *writer.carried_over.values()]
    _check_folder(Path(arguments.output_dir or ""), file_names, sum(tensor.nbytes for tensor in tensors))


def _try_settings(writer: ModelWriter, config: PreTrainedConfig, draft: Path) -> None:
    """Write the config, and check that reading it gives the rotary settings that we train with."""
    writer.write_settings(draft, is_final=True)
    reloaded = _rope(type(config).from_json_file(draft / CONFIG_NAME))
    if not _rope(config).items() <= reloaded.items():
        raise ValueError("its config would be read with other rotary positions.")


def _rope(config: PreTrainedConfig) -> dict[str, object]:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return json.loads(json.dumps({name: value for name, value in rope.items() if name != "type"}))


def _meta_state(writer: ModelWriter) -> State:
    """Return the tensors of the final save on the meta device, with their names, shapes and dtypes."""
    model = writer.model
    state = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad or not isinstance(model, PeftModel):
            state[name] = torch.empty(whole_shape(weight), dtype=writer.form.dtype or weight.dtype, device="meta")
    if isinstance(model, PeftModel):
        return state
    return writer.form.of(model, state, is_final=True)


def _check_folder(folder: Path, names: list[str], size: int) -> None:
    """Refuse a folder in which these files cannot be written, or which has no room for `size` bytes."""
    earlier = [path for pattern in _WEIGHT_FILES for path in folder.glob(pattern)]
    for path in (*(folder / name for name in names), *earlier):
        if path.exists() and (path.is_dir() or not os.access(path, os.W_OK)):
            raise UserError(
                f"{path} could not be overwritten by the final save. Move it, or choose another output_dir."
            )
    check_room(folder, size)


def check_room(folder: Path, size: int) -> None:
    """Refuse a save of this many bytes if the folder's disk cannot take it."""
    nearest_existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    disk = shutil.disk_usage(nearest_existing)
    # Some mounted object stores report no size at all. Earlier weights stay until the new ones are whole.
    if disk.total and disk.free < size:
        raise UserError(
            f"The save needs {size / 2**20:,.1f} MiB, and {folder} has room for {disk.free / 2**20:,.1f}. "
            "Free some space, or choose another output_dir."
        )
