"""Writing a model or an adapter, and its tokenizer, the same way after every engine."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from peft import PeftModel
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from llamafactory_sp.config.options import Options
from llamafactory_sp.config.resolved import RESOLVED_CONFIG, resolved_yaml
from llamafactory_sp.models.anatomy import Model, without_adapter
from llamafactory_sp.models.saving.base_files import BaseFiles, read_base_files
from llamafactory_sp.models.saving.companions import read_companions
from llamafactory_sp.models.saving.form import State, StoredForm
from llamafactory_sp.models.saving.older_readers import (
    restate_config,
    restate_tied_head,
    restate_tokenizer,
    warn_of_older_readers,
)
from llamafactory_sp.models.saving.streaming import write_tensors
from llamafactory_sp.models.tuning.adapter_files import adapter_file, read_adapter
from llamafactory_sp.models.tuning.adapters import save_base_changes
from llamafactory_sp.models.tuning.expert_adapters import store_by_expert

Processing = PreTrainedTokenizerBase | ProcessorMixin


class ModelWriter:
    """Writes a model's files. Make it on the ranks that write, before an engine wraps the model."""

    def __init__(
        self,
        model: Model,
        config: PreTrainedConfig,
        processing: Processing,
        options: Options,
        *,
        is_export: bool = False,
    ) -> None:
        """Read what saving needs from the base's files. `config` is the base's own, from before loading."""
        warn_of_older_readers(config)
        self._base_config = config
        self._processing = processing
        self._tokenizer = processing.tokenizer if isinstance(processing, ProcessorMixin) else processing
        self._small_files = read_companions(options.model, self._tokenizer)
        if is_export:
            self._small_files |= _config_of_adapter(options.lora.adapter_name_or_path)
        else:
            self._small_files[RESOLVED_CONFIG] = resolved_yaml(options).encode()
        if isinstance(model, PeftModel):
            files = BaseFiles({}, _frozen_in_adapter(model, options.lora.continued_adapter))
        else:
            files = read_base_files(model, config, options.model)
        self.model = model
        self.carried_over = files.unloaded
        """The tensors that are saved as they were read, as the model does not train them."""
        self._base = without_adapter(model)
        # Buffers hold statistics, such as the bias that chooses experts, which no engine computes with in 16 bits.
        buffers = {name for name, _ in model.named_buffers()}
        self.form = StoredForm(
            dtype=_final_dtype(options, is_trained_model=not is_export and not isinstance(model, PeftModel)),
            base_shapes=files.shapes,
            conversions=getattr(self._base, "_weight_conversions", None),
            never_downcast=files.kept_in_float32 | buffers,
        )

    def write_adapter(self, folder: Path, state: State, *, is_final: bool) -> None:
        """Write the adapter with the weights in `state`, in the form that vLLM and older releases of PEFT can read."""
        model = self.model
        assert isinstance(model, PeftModel)
        if is_final:
            state = self.form.downcast(self._base, state)
        state = state | self.carried_over
        model.save_pretrained(str(folder), state_dict=state, save_embedding_layers=bool(self.carried_over))
        store_by_expert(folder, self._base)
        save_base_changes(model, folder)
        restate_tied_head(folder, model)

    def write_settings(self, folder: Path, *, is_final: bool) -> None:
        """Write all files of the base model except its tensors."""
        with tempfile.TemporaryDirectory() as draft:  # in `folder`, transformers would delete the weights' files
            self._save_without_tensors(Path(draft), self.form.dtype if is_final else None)
            for path in Path(draft).iterdir():
                shutil.copyfile(path, folder / path.name)

    def write_processing(self, folder: Path) -> None:
        """Write the tokenizer or the processor, the base's other files, and the options of the run."""
        for name, content in self._small_files.items():
            (folder / name).write_bytes(content)
        self._processing.save_pretrained(folder)
        restate_tokenizer(folder, self._tokenizer)

    def write_whole(self, folder: Path, file_bytes: int) -> None:
        """Write a model that this process has alone, in files of at most this size. Its tensors may be lazy."""
        state = self._base.state_dict(keep_vars=True)
        for name in self._base._keys_to_ignore_on_save or ():
            state.pop(name, None)
        state = self.form.of(self._base, state, is_final=True) | self.carried_over
        split = split_state_dict_into_shards_factory(
            state,
            get_storage_size=lambda tensor: tensor.nbytes,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=file_bytes,
        )
        for file, names in split.filename_to_tensors.items():
            write_tensors(folder / file, {name: state[name] for name in names})
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
        self.write_settings(folder, is_final=True)

    def _save_without_tensors(self, folder: Path, dtype: torch.dtype | None) -> None:
        # transformers saves odd settings, such as a temperature without sampling, only if none changed since loading.
        self._base.generation_config._original_object_hash = hash(self._base.generation_config)
        # It would write on the job's first rank alone, and not on each machine that needs a copy.
        vars(self._base)["should_save_on_this_rank"] = bool
        # Training has turned the cache off, and generating without it is slow. Our passes never go by this setting.
        if hasattr(self._base_config, "use_cache"):
            self._base.config.use_cache = self._base_config.use_cache
        else:
            vars(self._base.config).pop("use_cache", None)
        self._base.save_pretrained(folder, state_dict={}, save_original_format=False)
        restate_config(folder, self._base.config, dtype)


def _final_dtype(options: Options, *, is_trained_model: bool) -> torch.dtype | None:
    """Return the type of the final save, or None if the weights keep their own."""
    if options.run.save_dtype != "auto":
        return getattr(torch, options.run.save_dtype)
    # Servers choose their type by the saved one. SGLang runs a float32 model in float16, where it may overflow.
    if is_trained_model and options.trainer.bf16:
        return torch.bfloat16
    if is_trained_model and options.trainer.fp16:
        return torch.float16
    return None


def _config_of_adapter(adapters: Sequence[str]) -> dict[str, bytes]:
    """Return the file of options that an export's last adapter was trained with, if that adapter is one of ours."""
    path = adapter_file(adapters[-1], RESOLVED_CONFIG) if adapters else None
    return {RESOLVED_CONFIG: path.read_bytes()} if path else {}


def _frozen_in_adapter(model: PeftModel, adapter: str | None) -> State:
    """Return the tensors that a continued adapter brought and does not train, such as resized embeddings."""
    if not adapter:
        return {}
    frozen = {name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad}
    stored = read_adapter(without_adapter(model), adapter).weights
    return {name: tensor.clone() for name, tensor in stored.items() if name in frozen}
