"""`llamafactory-sp export`: a base model and its adapters as one plain model folder."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llamafactory_sp.config.command_line import read_command_line
from llamafactory_sp.config.options import Options
from llamafactory_sp.config.parsing import parse_options
from llamafactory_sp.data.folders import atomic_folder
from llamafactory_sp.data.templates.setup import Tokenisation, set_up_tokenisation
from llamafactory_sp.data.templates.text_encoder import TextEncoder
from llamafactory_sp.errors import refuse
from llamafactory_sp.models.adapters import check_adapter, merge_adapters, read_base_changes
from llamafactory_sp.models.loading import (
    add_stop_tokens,
    grow_vocabulary,
    load_config,
    load_tokenizer,
    load_vision,
    load_weights,
    needed_vocabulary,
)
from llamafactory_sp.models.support import is_quantised

logger = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    options = parse_options(read_command_line(arguments))
    config, adapters = load_config(options), options.lora.adapter_name_or_path
    refuse(_problems(config, options))
    for adapter in adapters:
        check_adapter(adapter)
    tokenizer, changes = load_tokenizer(options), read_base_changes(adapters)
    vision = load_vision(config, tokenizer, options.model)
    tokenisation = Tokenisation(tokenizer, TextEncoder(tokenizer, False), None, vision)
    if options.data.template and changes:
        logger.info("The export keeps the chat template that the adapter was trained with.")
    elif options.data.template:
        tokenisation = set_up_tokenisation(tokenizer, options, vision)

    placement: dict[str, Any] = {"device_map": "auto"} if options.export.export_device == "auto" else {}
    model = load_weights(config, options.model, "auto", **placement)
    grow_vocabulary(model, needed_vocabulary(config, tokenizer, options))
    model = merge_adapters(model, adapters)
    model.generation_config.eos_token_id = changes.get("eos_token_id", model.generation_config.eos_token_id)
    add_stop_tokens(model, tokenisation)

    folder = Path(options.export.export_dir or "").expanduser().resolve()
    with atomic_folder(folder, "Choose another export_dir.") as draft:
        model.save_pretrained(draft, max_shard_size=f"{options.export.export_size}GB")
        tokenisation.to_save().save_pretrained(draft)
    logger.info("The model is in %s.", folder)
    return 0


def _problems(config: Any, options: Options) -> Iterator[str]:
    folder = Path(options.export.export_dir or "").expanduser()
    if not options.export.export_dir:
        yield "export_dir is missing. Name a folder for the merged model."
    elif folder.exists() and (folder.is_file() or any(folder.iterdir())):
        yield f"export_dir {folder} is not empty. Choose another, or delete it."
    if is_quantised(config, options):
        yield "Adapters are merged into unquantised weights. Remove quantization_bit, and name the 16-bit model."
