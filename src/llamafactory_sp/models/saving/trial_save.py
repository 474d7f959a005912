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
from llamafactory_sp.models.saving.form import State
from llamafactory_sp.models.saving.writer import ModelWriter

_WEIGHTS = ("model*.safetensors", "adapter_model.safetensors")


def try_saving(writer: ModelWriter, arguments: TrainingArguments) -> None:
    """All of it but the weights' values."""
    base, folder = without_adapter(writer.model), Path(arguments.output_dir or "")
    with tempfile.TemporaryDirectory() as name:
        draft = Path(name)
        try:
            state = _shapes(writer)
            writer.write_processing(draft)
            pickle.dumps(arguments)
            if not getattr(base, "is_quantized", False):  # an adapter's base too, if `export` can take it
                _try_settings(writer, base.config, draft)
        except Exception as error:  # each library and family has its own
            raise UserError(
                f"The trained model could not be saved and loaded again: {' '.join(str(error).split())}\n"
                f"Correct that in the options or in the files of {base.name_or_path}."
            ) from None
        names = [path.name for path in draft.iterdir()]
    _check_folder(folder, names, sum(tensor.nbytes for tensor in (*state.values(), *writer.carried_over.values())))


def _try_settings(writer: ModelWriter, config: PreTrainedConfig, draft: Path) -> None:
    writer.write_settings(draft, is_final=True)
    read = _rope(type(config).from_json_file(draft / CONFIG_NAME))
    if read | _rope(config) != read:
        raise ValueError("its config would be read with other rotary positions.")


def _rope(config: PreTrainedConfig) -> dict[str, object]:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return json.loads(json.dumps({name: value for name, value in rope.items() if name != "type"}))


def _shapes(writer: ModelWriter) -> State:
    model, form = writer.model, writer.form
    weights = dict(model.named_parameters())
    if isinstance(model, PeftModel):
        weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
    state = {
        name: torch.empty(getattr(weight, "ds_shape", weight.shape), dtype=form.dtype or weight.dtype, device="meta")
        for name, weight in weights.items()
    }
    return state if isinstance(model, PeftModel) else form.of(model, state, is_final=True)


def _check_folder(folder: Path, names: list[str], size: int) -> None:
    earlier = [path for pattern in _WEIGHTS for path in folder.glob(pattern)]
    for path in (*(folder / name for name in names), *earlier):
        if path.exists() and (path.is_dir() or not os.access(path, os.W_OK)):
            raise UserError(
                f"{path} could not be overwritten by the final save. Move it, or choose another output_dir."
            )
    check_room(folder, size)


def check_room(folder: Path, size: int) -> None:
    """Refuse a save of this many bytes if the folder's disk cannot take it."""
    disk = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists()))
    # Some mounted object stores report no size at all. Earlier weights stay until the new ones are whole.
    if disk.total and (free := disk.free) < size:
        raise UserError(
            f"The save needs {size / 2**20:,.1f} MiB, and {folder} has room for {free / 2**20:,.1f}. "
            "Free some space, or choose another output_dir."
        )
