"""From names and values to options that fit each other and their stage."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from llamafactory_sp.config.idle import idle_options
from llamafactory_sp.config.options import Options
from llamafactory_sp.config.parsing import read_options
from llamafactory_sp.config.validation import DISTILLATION_FIGURES, option_problems
from llamafactory_sp.errors import refuse
from llamafactory_sp.training.stages import STAGES

logger = logging.getLogger(__name__)


def parse_options(raw: Mapping[str, object]) -> Options:
    options = _with_implied(read_options(raw))
    refuse([*STAGES[options.run.stage].problems(options), *option_problems(options)])
    _warn_of_unused_sections(options)
    if "buffer_size" in options.data.changed() and not options.data.streaming:
        logger.warning("Without effect unless streaming is set: buffer_size.")
    for notice in idle_options(options):
        logger.warning("%s", notice)
    return options


def _warn_of_unused_sections(options: Options) -> None:
    """LLaMA-Factory configs often keep the settings of another method, so these are pointed out and not refused."""
    stage = STAGES[options.run.stage]
    method = options.run.finetuning_type
    causes = {section: f"finetuning_type: {method}" for section in ("lora", "freeze") if section != method}
    for other in STAGES.values():
        for section in other.own_sections:
            if section not in stage.own_sections:
                causes[section] = f"stage: {stage.name}"
    for section, cause in causes.items():
        if changed := getattr(options, section).changed():
            logger.warning("Without effect under %s: %s.", cause, ", ".join(changed))


def _with_implied(options: Options) -> Options:
    """Return the options with the defaults that follow from other options."""
    trainer = replace(options.trainer)
    data = options.data
    if "per_device_eval_batch_size" not in options.given:  # transformers' 8 long samples would not fit
        trainer.per_device_eval_batch_size = trainer.per_device_train_batch_size
    is_held_out = (data.val_size or data.eval_dataset) and not data.tokenized_path  # which may have been saved without
    may_lack_do_train = data.dataset and "do_train" not in options.given  # that mistake must still be refused
    if "do_eval" not in options.given and is_held_out and not may_lack_do_train:
        trainer.do_eval = True
    if trainer.save_strategy == "best":
        trainer.metric_for_best_model = trainer.metric_for_best_model or "loss"
    if trainer.greater_is_better is None and (trainer.metric_for_best_model or "").endswith(DISTILLATION_FIGURES):
        trainer.greater_is_better = False  # transformers assumes that only for a name that ends in "loss"
    return replace(options, trainer=trainer)
