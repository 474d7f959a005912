"""Telling from its config, before any weight loads, whether a model trains exactly."""

import logging
import math
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

from transformers import PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from llamafactory_sp.config.options import LoraOptions, ModelOptions, Options, VisionOptions
from llamafactory_sp.data.media.processor import FAMILY_OPTIONS
from llamafactory_sp.errors import UserError, refuse
from llamafactory_sp.families import decoder_of, family_of
from llamafactory_sp.models.checks.probe import UNCHECKED, obstacle
from llamafactory_sp.models.forward.rope import stretching_starts_at
from llamafactory_sp.models.loading.dequantising import dequantised_format, stored_quantisation
from llamafactory_sp.models.loading.pretrained import has_foreign_code
from llamafactory_sp.models.support import Support
from llamafactory_sp.models.tuning.adapters import check_adapter

logger = logging.getLogger(__name__)

ATTENTION_DROPOUT = ("attention_dropout", "attn_pdrop")
_TWO_WAY = "two-way attention"
_FEATURE_OF_SETTING = {
    "add_cross_attention": "cross-attention",
    "cross_attention_layers": "cross-attention",
    "alibi": "ALiBi positions",
}


class Architecture(NamedTuple):
    """What a model's config and code tell about sharding it."""

    obstacles: str
    """The features that cannot be sharded exactly, in words. It is empty if there are none."""
    is_tested: bool
    is_foreign: bool
    """Whether it brings code of its own."""


def examine_architecture(config: PreTrainedConfig, name: str, *, trust_remote_code: bool) -> Architecture:
    """Look for what cannot be sharded: in the config and, unless we test the family, by probing a small model."""
    is_foreign = has_foreign_code(config, trust_remote_code)
    is_decoder_known = decoder_of(config).is_tested and not is_foreign
    is_tested = family_of(config).is_tested and is_decoder_known
    obstacles = ", ".join(_inexact_features(config, is_decoder_known=is_decoder_known))
    if not obstacles and not is_tested:
        obstacles = obstacle(config, trust_remote_code) or ""
        if not obstacles:
            kind = "brings its own code" if is_foreign else "is of an untested family"
            logger.warning("%s %s, and passed a structural check. Run `verify` on it once.", name, kind)
    return Architecture(obstacles, is_tested, is_foreign)


def check_model(
    config: PreTrainedConfig, options: Options, vocabulary_size: int, *, takes_pairs: bool = False
) -> Support:
    """Refuse a model that cannot be trained exactly with these options, and otherwise return how it can be trained.

    This also sets the config's attention dropout to 0.
    """
    name = f"{options.model.model_name_or_path} ({config.model_type})"
    if config.is_encoder_decoder:
        raise UserError(f"{name} has an encoder, and only decoder-only models can be trained. Choose one of those.")
    problems = list(_size_problems(config, options.model, options.lora, options.data.cutoff_len, vocabulary_size))
    problems += _quantisation_problems(config, options.model, options.lora, options.run.finetuning_type)
    refuse(problems)
    for adapter in options.lora.adapter_name_or_path:
        check_adapter(adapter)
    _warn_of_long_samples(config, options.model, options.data.cutoff_len)
    _disable_attention_dropout(config)
    _warn_of_idle_vision_options(config, options.vision)

    architecture = examine_architecture(config, name, trust_remote_code=options.model.trust_remote_code)
    is_shardable = not architecture.obstacles
    if not is_shardable:
        _check_stock_attention(config, name, architecture, options.parallel.sequence_parallel_size)
    coef = _aux_loss_coef(config, options.model, takes_pairs=takes_pairs)
    refuse(_option_problems(config, options.model, coef, is_shardable=is_shardable))

    cause = sharing_obstacle(config, options.data.cutoff_len, coef, is_shardable=is_shardable)
    notice = ""
    if cause and options.parallel.share_prefixes:
        notice = f"{name} cannot share the starts of sequences, because of {cause}. Each sequence runs whole."
    expects_trees = takes_pairs or options.data.group_by_prefix or options.data.split_turns
    if notice and expects_trees:
        logger.warning("%s", notice)
        notice = ""
    return Support(
        is_shardable=is_shardable,
        is_tested=architecture.is_tested,
        can_share=not cause,
        shares_prefixes=options.parallel.share_prefixes and not cause,
        sharing_notice=notice,
        aux_loss_coef=coef,
        trains_tower=bool(family_of(config).media) and not options.vision.freeze_vision_tower,
    )


def _check_stock_attention(config: PreTrainedConfig, name: str, architecture: Architecture, group_size: int) -> None:
    """Let a model that cannot be sharded run on its own attention with a warning, or else refuse it."""
    family = family_of(config)
    obstacles = architecture.obstacles
    # Stock attention gets no media. Some multimodal models cannot do without, or would then see their own labels.
    needs_media = family.is_multimodal and obstacles.startswith((UNCHECKED, _TWO_WAY))
    runs_alone = not family.media and not needs_media
    if group_size > 1 or not runs_alone:
        remedy = _remedy(config, is_foreign=architecture.is_foreign, runs_alone=runs_alone)
        raise UserError(f"{name} cannot be sharded exactly: it has {obstacles}. {remedy}")
    logger.warning("%s has %s, so it runs on its own attention, one sample at a time.", name, obstacles)


def _aux_loss_coef(config: PreTrainedConfig, model: ModelOptions, *, takes_pairs: bool) -> float:
    """Return the weight of the balancing loss: the option's, or else the config's if the config asks for that loss."""
    if model.moe_aux_loss_coef is not None:
        return model.moe_aux_loss_coef
    text = config.get_text_config()
    if getattr(text, "output_router_logits", False) and not takes_pairs and decoder_of(config).has_balancing_loss:
        return text.router_aux_loss_coef
    return 0.0


def _remedy(config: PreTrainedConfig, *, is_foreign: bool, runs_alone: bool) -> str:
    remedy = "With sequence_parallel_size: 1 it trains on its own attention, one sample at a time."
    if not runs_alone:
        remedy = "Save its language model as a checkpoint of its own, and train that."
    if is_foreign and config.model_type in CONFIG_MAPPING_NAMES:
        return f"That is the repository's code: remove trust_remote_code to use transformers' own. {remedy}"
    return remedy


def sharing_obstacle(
    config: PreTrainedConfig, longest_sample: int, coef: float = 0.0, *, is_shardable: bool = True
) -> str | None:
    """Return what keeps sequences from sharing their starts, if anything does. `coef` weighs the balancing loss."""
    obstacles = {
        "its own attention": not is_shardable,
        "rotary positions that depend on a sequence's length": (
            (stretching_starts_at(config) or math.inf) < longest_sample
        ),
        "the experts' balancing loss": coef,
    }
    return next((cause for cause, applies in obstacles.items() if applies), None)


def _inexact_features(config: PreTrainedConfig, *, is_decoder_known: bool) -> Iterator[str]:
    """Yield the features that the config states and that cannot be sharded exactly."""
    family = family_of(config)
    text = family.text
    for setting, feature in _FEATURE_OF_SETTING.items():
        if getattr(text, setting, None):
            yield feature
    if not getattr(text, "is_causal", True) or getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        yield _TWO_WAY
    if is_decoder_known:
        yield from decoder_of(config).inexact_features
    else:
        others = set(family.layer_types) - {"full_attention", "sliding_attention", "chunked_attention", "attention"}
        for kind in sorted(others):
            yield f"{kind} layers"


def _warn_of_long_samples(config: PreTrainedConfig, model: ModelOptions, cutoff_len: int) -> None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None) or cutoff_len
    if cutoff_len > length and stretching_starts_at(config) != length:  # dynamic RoPE reaches any length
        logger.warning(
            "cutoff_len=%d exceeds the %d positions that %s was trained on. Consider rope_scaling or rope_theta.",
            cutoff_len,
            length,
            model.model_name_or_path,
        )


def _disable_attention_dropout(config: PreTrainedConfig) -> None:
    text = config.get_text_config()
    for setting in ATTENTION_DROPOUT:
        if getattr(text, setting, 0):
            logger.warning("Attention dropout (%s=%g) is set to 0.", setting, getattr(text, setting))
            setattr(text, setting, 0.0)


def _warn_of_idle_vision_options(config: PreTrainedConfig, vision: VisionOptions) -> None:
    changed = [name for name in vision.changed() if name != "freeze_language_model"]
    media = family_of(config).media
    if media:
        for name in changed:
            if name in FAMILY_OPTIONS and name not in media.own_options:
                logger.warning("%s is without effect on %s.", name, config.model_type)
    elif changed:
        logger.warning("Without effect, as the model trains on text only: %s.", ", ".join(changed))


def _option_problems(
    config: PreTrainedConfig, model: ModelOptions, coef: float, *, is_shardable: bool
) -> Iterator[str]:
    if model.moe_aux_loss_coef and not decoder_of(config).has_balancing_loss:
        yield f"moe_aux_loss_coef needs a balancing loss, which {config.model_type} lacks. Remove it."
    elif coef and (model.tiled_mlp or not is_shardable):
        yield "The experts' balancing loss needs our attention and no tiled_mlp. Set moe_aux_loss_coef: 0."
    asked = {
        "tiled_mlp": model.tiled_mlp,
        "activation_budget_gib": model.activation_budget_gib,
        "fused_kernels": model.fused_kernels == "true",
    }
    for name, value in asked.items():
        if value and not is_shardable:
            yield f"{name} needs our attention, which {config.model_type} cannot use. Remove it."


def _size_problems(
    config: PreTrainedConfig, model: ModelOptions, lora: LoraOptions, cutoff_len: int, vocabulary_size: int
) -> Iterator[str]:
    text = config.get_text_config()
    if decoder_of(config).has_learned_positions and cutoff_len > text.max_position_embeddings:
        yield (
            f"cutoff_len={cutoff_len} is past the {text.max_position_embeddings} learned positions of "
            f"{model.model_name_or_path}. Set cutoff_len: {text.max_position_embeddings} or less."
        )
    may_grow = model.may_grow_vocabulary or lora.adapter_name_or_path
    if vocabulary_size > text.vocab_size and not may_grow:
        yield (
            f"With the template's special tokens the tokenizer has {vocabulary_size} tokens, but the model only "
            f"{text.vocab_size}. Choose the model's own template, or set resize_vocab: true."
        )


def is_quantised(config: PreTrainedConfig, lora: LoraOptions) -> bool:
    """Return whether the model's weights will be quantised once it is loaded."""
    return bool(lora.quantization_bit or (stored_quantisation(config) and not dequantised_format(config)))


def _quantisation_problems(
    config: PreTrainedConfig, model: ModelOptions, lora: LoraOptions, finetuning_type: str
) -> Iterator[str]:
    if not is_quantised(config, lora):
        return
    name = model.model_name_or_path
    stored = {} if dequantised_format(config) else stored_quantisation(config)
    if stored and (stored.get("quant_method") != "bitsandbytes" or finetuning_type != "lora"):
        yield (
            f"{name} holds weights quantised by {stored.get('quant_method')}. Only FP8 and MXFP4 weights can be "
            "trained, and bitsandbytes weights with LoRA. Use a 16-bit copy of the model."
        )
    elif stored and lora.quantization_bit:
        yield f"{name} is quantised already. Remove quantization_bit."
    elif find_spec("bitsandbytes") is None:
        yield "Quantised weights need bitsandbytes. Install the qlora extra."
    if lora.adapters_to_merge:
        yield "Adapters cannot be merged into quantised weights. Merge them with `export` first."
