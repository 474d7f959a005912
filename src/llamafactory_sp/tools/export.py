"""A base model and its adapters as one plain model folder."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.storage.folders import atomic_folder
from llamafactory_sp.data.templates.setup import Tokenisation, set_up_tokenisation
from llamafactory_sp.data.templates.text_encoder import TextEncoder
from llamafactory_sp.errors import refuse
from llamafactory_sp.models.checks.support import is_quantised
from llamafactory_sp.models.loading import pretrained as loading
from llamafactory_sp.models.saving.writer import ModelWriter
from llamafactory_sp.models.tuning.adapters import check_adapter, merge_adapters, read_base_changes
from llamafactory_sp.training.stages import STAGES

logger = logging.getLogger(__name__)


def export(options: Options) -> None:
    adapters = options.lora.adapter_name_or_path
    config = loading.load_config(options.model, adapters, options.data.cutoff_len)
    refuse(_problems(config, options))
    for adapter in adapters:
        check_adapter(adapter)
    tokenizer, changes = loading.load_tokenizer(options.model, adapters), read_base_changes(adapters)
    processor = loading.load_processor(config, tokenizer, options.model)
    vision, stage = loading.media_of(config, processor), STAGES[options.run.stage]
    tokenisation = Tokenisation(tokenizer, TextEncoder(tokenizer, False), stage, vision)
    if options.data.template and changes:
        logger.info("The export keeps the chat template that the adapter was trained with.")
    elif options.data.template:
        tokenisation = set_up_tokenisation(tokenizer, vision, stage, options.data, options.model)

    placement: dict[str, Any] = {"device_map": "auto"} if options.export.export_device == "auto" else {}
    model = loading.load_weights(config, options.model, options.run.save_dtype if placement else "auto", **placement)
    loading.grow_vocabulary(model, loading.needed_vocabulary(config, tokenizer, options.model, adapters))
    model = merge_adapters(model, adapters)
    model.generation_config.eos_token_id = changes.get("eos_token_id", model.generation_config.eos_token_id)
    loading.add_stop_tokens(model, tokenisation)

    folder = Path(options.export.export_dir or "").expanduser().resolve()
    with atomic_folder(folder, "Choose another export_dir.") as draft:
        writer = ModelWriter(
            model, config, tokenisation._replace(processor=processor).to_save(), options, is_export=True
        )
        writer.write_whole(draft, f"{options.export.export_size}GB")
        writer.write_processing(draft)
    logger.info("The model is in %s.", folder)


def _problems(config: PreTrainedConfig, options: Options) -> Iterator[str]:
    folder = Path(options.export.export_dir or "").expanduser()
    if not options.export.export_dir:
        yield "export_dir is missing. Name a folder for the merged model."
    elif folder.exists() and (folder.is_file() or any(folder.iterdir())):
        yield f"export_dir {folder} is not empty. Choose another, or delete it."
    if is_quantised(config, options.lora):
        yield "Adapters are merged into unquantised weights. Remove quantization_bit, and name the 16-bit model."
