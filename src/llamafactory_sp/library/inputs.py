"""Checking the samples that a program passes to `log_probs`, and turning them into ours."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import xxhash
from transformers import PreTrainedConfig

from llamafactory_sp.data.samples.sample import IGNORED, Sample
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, refuse
from llamafactory_sp.families import decoder_of

# Any other key, such as a reward, is the caller's own. These would change what the stock model computes.
_UNSUPPORTED_INPUTS = ("position_ids", "inputs_embeds", "pixel_values", "pixel_values_videos", "input_features")


def read_samples(rows: object, config: PreTrainedConfig, world: World, group_size: int) -> list[Sample]:
    """Return the rows as samples. All ranks call this together, and a mistake on any of them is raised on all."""
    samples = []
    problem = ""
    try:
        samples = _read_rows(rows, config)
    except UserError as error:
        problem = str(error)
    by_rank = world.gather((problem, _digest(samples)))
    refuse(dict.fromkeys(their_problem for their_problem, _ in by_rank if their_problem))

    digests = [digest for _, digest in by_rank]
    for rank, digest in enumerate(digests):
        first_rank = rank - rank % group_size
        if digest != digests[first_rank]:
            raise UserError(
                f"Ranks {first_rank} and {rank} passed different samples to log_probs. Each group of {group_size} "
                "consecutive ranks must pass the same ones, in one order. Gather or broadcast them first."
            )
    return samples


def _digest(samples: Sequence[Sample]) -> int:
    hasher = xxhash.xxh3_64()
    for sample in samples:
        hasher.update(len(sample.input_ids).to_bytes(8))
        hasher.update(sample.input_ids.tobytes())
        hasher.update(sample.labels.tobytes())
    return hasher.intdigest()


def _read_rows(rows: object, config: PreTrainedConfig) -> list[Sample]:
    if not isinstance(rows, Sequence) or isinstance(rows, str):
        raise UserError(f"samples must be a list with a dict for each sample, not a {type(rows).__name__}.")
    if not rows:
        raise UserError("samples is empty. A group with nothing to learn must pass a sample whose labels are all -100.")
    return [_read_row(row, f"samples[{index}]", config) for index, row in enumerate(rows)]


def _read_row(row: object, name: str, config: PreTrainedConfig) -> Sample:
    if not isinstance(row, Mapping) or "input_ids" not in row or "labels" not in row:
        raise UserError(f"{name} must be a dict with input_ids and labels.")
    for key in _UNSUPPORTED_INPUTS:
        if row.get(key) is not None:
            raise UserError(f"{name} has {key}, but log_probs takes only the token ids of one text. Remove it.")
    if row.get("attention_mask") is not None:
        attention_mask = _to_array(row["attention_mask"])
        if not (attention_mask == 1).all():
            raise UserError(f"{name} has an attention_mask that is not all 1. Remove the padding: lengths may differ.")

    input_ids = _read_integers(row["input_ids"], f"input_ids of {name}")
    labels = _read_integers(row["labels"], f"labels of {name}")
    if len(labels) != len(input_ids):
        raise UserError(
            f"{name} has {len(labels)} labels for {len(input_ids)} input_ids. "
            f"Give one label for each token, not shifted, with {IGNORED} where no log-probability is wanted."
        )

    text_config = config.get_text_config()
    vocabulary_size = text_config.vocab_size
    for key, token_ids in (("input_ids", input_ids), ("labels", labels[labels != IGNORED])):
        unknown = token_ids[(token_ids < 0) | (token_ids >= vocabulary_size)]
        if len(unknown):
            raise UserError(f"{key} of {name} holds {unknown[0]}, outside the model's {vocabulary_size} tokens.")
    if decoder_of(config).has_learned_positions and len(input_ids) > text_config.max_position_embeddings:
        raise UserError(
            f"{name} has {len(input_ids)} tokens, but the model has only "
            f"{text_config.max_position_embeddings} learned positions. Shorten it."
        )
    return Sample(input_ids, labels)


def _read_integers(values: object, name: str) -> np.ndarray:
    array = _to_array(values)
    if array.ndim != 1 or not len(array) or array.dtype.kind not in "iu":
        raise UserError(f"{name} must be a list or a 1-D tensor of one or more integers.")
    return array.astype(np.int64)


def _to_array(values: object) -> np.ndarray:
    """Return the values on the host. What no array can hold, such as ragged lists, becomes one that no check admits."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
    try:
        return np.asarray(values)
    except (TypeError, ValueError, RuntimeError):
        return np.array(None)
