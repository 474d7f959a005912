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
    media_ids = {name: token for name in _MEDIA_IDS if (token := getattr(description.config, name, None))}
    used_tokens = [np.array([0, *media_ids.values()])]
    for sample in chosen.samples:
        used_tokens += [sample.input_ids, sample.labels.clip(0)]
    vocabulary = np.unique(np.concatenate(used_tokens))

    config = shrunk(description.config, len(vocabulary))
    fit_experts(config, description.config, options.sharding.expert_parallel_size)
    for name, token in media_ids.items():
        setattr(config, name, int(vocabulary.searchsorted(token)))
    tokenisation = description.tokenisation
    if tokenisation.vision:
        vision = type(tokenisation.vision)(config, tokenisation.vision.processor)
        tokenisation = tokenisation._replace(vision=vision)
    if world.local_rank == 0:
        set_seed(options.trainer.seed)
        _save_random_model(config, folder, options.model.trust_remote_code)

    trainable_layers = int(np.clip(options.freeze.freeze_trainable_layers, -2, 2))
    options = replace(
        options,
        model=replace(options.model, model_name_or_path=str(folder), model_revision="main"),
        lora=replace(options.lora, adapter_name_or_path=()),
        freeze=replace(options.freeze, freeze_trainable_layers=trainable_layers),
    )
    return ModelDescription(config, tokenisation, len(vocabulary)), options, chosen.renumbered(vocabulary)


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
