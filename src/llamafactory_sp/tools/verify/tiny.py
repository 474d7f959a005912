"""Replace the user's model by a tiny one of the same architecture, with random weights."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedConfig, set_seed

from llamafactory_sp.config.options import Options
from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.checks.shrinking import fit_experts, shrunk
from llamafactory_sp.models.checks.teacher import load_teacher_config
from llamafactory_sp.models.loading.description import ModelDescription
from llamafactory_sp.models.loading.pretrained import model_class
from llamafactory_sp.tools.verify.samples import Chosen

_MEDIA_IDS = ("image_token_id", "video_token_id", "audio_token_id", "vision_start_token_id", "vision_end_token_id")


def make_tiny(
    description: ModelDescription, options: Options, chosen: Chosen, folder: Path, world: World
) -> tuple[ModelDescription, Options, Chosen]:
    """Save the tiny model in `folder`, and return the description, the options and the samples that go with it.

    Its vocabulary holds only the tokens that occur in the samples.
    """
    used_tokens = [np.array([0, *_media_ids(description.config).values()])]
    for sample in chosen.samples:
        used_tokens += [sample.input_ids, sample.labels.clip(0)]
    vocabulary = np.unique(np.concatenate(used_tokens))

    config = _tiny_config(description.config, vocabulary, options)
    tokenisation = description.tokenisation
    if tokenisation.vision:
        vision = type(tokenisation.vision)(config, tokenisation.vision.processor)
        tokenisation = tokenisation._replace(vision=vision)
    if world.local_rank == 0:
        set_seed(options.trainer.seed)
        _save_random_model(config, folder, options.model.trust_remote_code)
    if options.distillation.teacher_model:
        options = _with_tiny_teacher(options, vocabulary, folder.with_name(f"{folder.name}-teacher"), world)

    trainable_layers = int(np.clip(options.freeze.freeze_trainable_layers, -2, 2))
    options = replace(
        options,
        model=replace(options.model, model_name_or_path=str(folder), model_revision="main"),
        lora=replace(options.lora, adapter_name_or_path=()),
        freeze=replace(options.freeze, freeze_trainable_layers=trainable_layers),
    )
    return ModelDescription(config, tokenisation, len(vocabulary)), options, chosen.renumbered(vocabulary)


def _with_tiny_teacher(options: Options, vocabulary: np.ndarray, folder: Path, world: World) -> Options:
    """Save a tiny teacher of the real one's family in `folder`, and return the options that name it."""
    if world.local_rank == 0:
        config = _tiny_config(load_teacher_config(options), vocabulary, options)
        _save_random_model(config, folder, options.model.trust_remote_code)
    distillation = replace(
        options.distillation,
        teacher_model=str(folder),
        teacher_model_revision="main",
        teacher_adapter=None,
        teacher_rope_scaling=None,  # the saved config has it already
    )
    return replace(options, distillation=distillation)


def _media_ids(config: PreTrainedConfig) -> dict[str, int]:
    return {name: token for name in _MEDIA_IDS if (token := getattr(config, name, None))}


def _tiny_config(original: PreTrainedConfig, vocabulary: np.ndarray, options: Options) -> PreTrainedConfig:
    config = shrunk(original, len(vocabulary))
    fit_experts(config, original, options.sharding.expert_parallel_size)
    for name, token in _media_ids(original).items():
        setattr(config, name, int(vocabulary.searchsorted(token)))
    return config


def _save_random_model(config: PreTrainedConfig, folder: Path, trust_remote_code: bool) -> None:
    model = model_class(config).from_config(
        copy.deepcopy(config), dtype=torch.float32, trust_remote_code=trust_remote_code
    )
    for weight in model.parameters():
        # A matrix that starts as zeros, such as Gemma 3's projector, would hide everything before it.
        if weight.ndim == 2 and not weight.any():
            torch.nn.init.normal_(weight, std=len(weight) ** -0.5)
    for attention in model.modules():
        # Gemma 4 learns the scale of its scores. Unscaled ones are so sharp that rounding would look like a fault.
        if getattr(attention, "scaling", None) == 1 and hasattr(attention, "q_norm"):
            attention.q_norm.weight.data /= len(attention.q_norm.weight) ** 0.5
    model.save_pretrained(folder)
