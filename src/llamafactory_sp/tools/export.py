"""Merge adapters into their base model, and save the result as a plain model folder, a piece at a time."""

import logging
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from llamafactory_sp.config.options import LoraOptions, Options
from llamafactory_sp.data.storage.folders import atomic_folder
from llamafactory_sp.data.templates.setup import Tokenisation, set_up_tokenisation
from llamafactory_sp.data.templates.text_encoder import TextEncoder
from llamafactory_sp.errors import refuse
from llamafactory_sp.models.checks.support import is_quantised
from llamafactory_sp.models.loading.pretrained import load_config, load_weights
from llamafactory_sp.models.loading.tokenizer import (
    add_stop_tokens,
    grow_vocabulary,
    load_processor,
    load_tokenizer,
    media_of,
    needed_vocabulary,
)
from llamafactory_sp.models.saving.lazy_merging import LazyMerging
from llamafactory_sp.models.saving.writer import ModelWriter
from llamafactory_sp.models.tuning.adapters import check_adapter, merge_adapters, read_base_changes
from llamafactory_sp.training.stages import STAGES

logger = logging.getLogger(__name__)


def export(options: Options) -> None:
    adapters = options.lora.adapter_name_or_path
    config = load_config(options.model, adapters, options.data.cutoff_len)
    refuse(_problems(config, options.export.export_dir, options.lora))
    for adapter in adapters:
        check_adapter(adapter)
    tokenizer = load_tokenizer(options.model, adapters)
    base_changes = read_base_changes(adapters)
    processor = load_processor(config, tokenizer, options.model)
    vision = media_of(config, processor)
    stage = STAGES[options.run.stage]
    tokenisation = Tokenisation(tokenizer, TextEncoder(tokenizer, False), stage, vision)
    if options.data.template and base_changes:
        logger.info("The export keeps the chat template that the adapter was trained with.")
    elif options.data.template:
        tokenisation = set_up_tokenisation(tokenizer, vision, stage, options.data, options.model)

    uses_gpu = options.export.export_device == "auto" and torch.cuda.is_available()
    merging = LazyMerging(torch.device("cuda" if uses_gpu else "cpu"))
    model = load_weights(config, options.model, "auto", lazily=True)
    grow_vocabulary(model, needed_vocabulary(config, tokenizer, options.model, adapters))
    model = merge_adapters(model, adapters, merging.take_layers)
    if "eos_token_id" in base_changes:
        model.generation_config.eos_token_id = base_changes["eos_token_id"]
    add_stop_tokens(model, tokenisation)

    folder = Path(options.export.export_dir or "").expanduser().resolve()
    with atomic_folder(folder, "Choose another export_dir.") as draft:
        processing = tokenisation._replace(processor=processor).to_save()
        writer = ModelWriter(model, config, processing, options, is_export=True)
        writer.write_whole(draft, options.export.export_size * 10**9)
        writer.write_processing(draft)
    logger.info("The model is in %s.", folder)


def _problems(config: PreTrainedConfig, export_dir: str | None, lora: LoraOptions) -> Iterator[str]:
    folder = Path(export_dir or "").expanduser()
    if not export_dir:
        yield "export_dir is missing. Name a folder for the merged model."
    elif folder.exists() and (folder.is_file() or any(folder.iterdir())):
        yield f"export_dir {folder} is not empty. Choose another, or delete it."
    if is_quantised(config, lora):
        yield "Adapters are merged into unquantised weights. Remove quantization_bit, and name the 16-bit model."
