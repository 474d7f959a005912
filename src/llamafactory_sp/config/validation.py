"""Checks that need the options alone: no model, no data and no devices."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from llamafactory_sp.config.options import SECTIONS, Options, ParallelOptions, PreferenceOptions

_MINIMUMS = {
    "sequence_parallel_size": 1,
    "cutoff_len": 2,
    "max_samples": 1,
    "val_size": 0,
    "preprocessing_num_workers": 0,
    "preprocessing_batch_size": 1,
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "dataloader_num_workers": 0,
    "learning_rate": 0,
    "weight_decay": 0,
    "num_train_epochs": 0,
    "label_smoothing_factor": 0,
    "ddp_timeout": 1,
    "seed": 0,
    "data_seed": 0,
    "lora_rank": 1,
    "lora_dropout": 0,
    "export_size": 1,
    "ulysses_size": 1,
    "moe_aux_loss_coef": 0,
    "activation_budget_gib": 0,
    "pref_ftx": 0,
    "dpo_label_smoothing": 0,
    **dict.fromkeys(
        ("image_max_pixels", "image_min_pixels", "video_max_pixels", "video_min_pixels", "video_maxlen"), 1
    ),
}
_CHAT_ONLY = ("train_on_prompt", "mask_history", "default_system", "tool_format", "preserve_thinking")
_NOT_FOR_PAIRS = ("packing", "neat_packing", "train_on_prompt", "label_smoothing_factor", "moe_aux_loss_coef")


def option_problems(options: Options) -> Iterator[str]:
    values = dict(options.trainer)
    for section in SECTIONS:
        values |= asdict(getattr(options, section))
    for name, minimum in _MINIMUMS.items():
        if values[name] is not None and values[name] < minimum:
            yield f"{name}={values[name]} must be at least {minimum}."
    if options.run.stage == "pt":
        yield from (f"{name} has no meaning under stage: pt. Remove it." for name in _CHAT_ONLY if values[name])
    yield from (f"{name}={values[name]} must be above 0." for name in ("pref_beta", "video_fps") if values[name] <= 0)
    for kind in ("image", "video"):
        if values[f"{kind}_min_pixels"] > values[f"{kind}_max_pixels"]:
            yield f"{kind}_min_pixels={values[f'{kind}_min_pixels']} must not exceed {kind}_max_pixels."
    if options.run.stage == "dpo":
        yield from (f"{name} has no meaning under stage: dpo. Remove it." for name in _NOT_FOR_PAIRS if values[name])
        yield from _preference_problems(options.preference)
    if values["activation_budget_gib"] is not None and values["disable_gradient_checkpointing"]:
        yield "disable_gradient_checkpointing keeps every activation, whatever activation_budget_gib. Choose one."
    yield from _parallel_problems(options.parallel)
    yield from _data_problems(options)
    yield from _tuning_problems(options)
    yield from _trainer_problems(options)


def idle_options(options: Options) -> Iterator[str]:
    """LLaMA-Factory configs often keep the settings of another method, so these are pointed out and not refused."""
    method = options.run.finetuning_type
    for section, applies, cause in (
        (options.lora, method == "lora", f"finetuning_type: {method}"),
        (options.preference, options.run.stage == "dpo", f"stage: {options.run.stage}"),
        (options.freeze, method == "freeze", f"finetuning_type: {method}"),
    ):
        if not applies and (changed := changed_options(section)):
            yield f"Without effect under {cause}: {', '.join(changed)}."


def changed_options(section: Any) -> list[str]:
    return [name for name, value in asdict(section).items() if value != getattr(type(section), name)]


def _parallel_problems(parallel: ParallelOptions) -> Iterator[str]:
    size, mode = parallel.sequence_parallel_size, parallel.sequence_parallel_mode
    if parallel.ulysses_size and mode != "hybrid":
        yield "ulysses_size needs sequence_parallel_mode: hybrid."
    elif parallel.ulysses_size and size % parallel.ulysses_size:
        yield f"ulysses_size={parallel.ulysses_size} does not divide sequence_parallel_size={size}."
    if parallel.ring_engine != "native" and mode == "ulysses":
        yield "sequence_parallel_mode: ulysses has no ring. Remove ring_engine."


def _preference_problems(preference: PreferenceOptions) -> Iterator[str]:
    if preference.dpo_label_smoothing and preference.pref_loss != "sigmoid":
        yield "dpo_label_smoothing needs pref_loss: sigmoid."
    if preference.ref_model and not preference.needs_reference:
        yield f"pref_loss: {preference.pref_loss} uses no reference. Remove ref_model."


def _tuning_problems(options: Options) -> Iterator[str]:
    lora = options.lora
    for name in ("adapter_name_or_path", "quantization_bit"):
        if getattr(lora, name) and options.run.finetuning_type != "lora":
            yield f"{name} needs finetuning_type: lora."
    if lora.quantization_bit not in (None, 4, 8):
        yield f"quantization_bit={lora.quantization_bit} must be 4 or 8."
    if lora.lora_dropout >= 1:
        yield f"lora_dropout={lora.lora_dropout} must be below 1."
    if lora.quantization_bit and options.model.train_from_scratch:
        yield "quantization_bit needs trained weights. Remove it, or train_from_scratch."


def _data_problems(options: Options) -> Iterator[str]:
    data = options.data
    if data.train_on_prompt and data.mask_history:
        yield "train_on_prompt labels everything, and mask_history the last answer only. Choose one."
    if data.val_size and data.eval_dataset:
        yield "val_size and eval_dataset both say what to evaluate on. Choose one."
    if data.val_size >= 1 and (data.val_size == 1 or not float(data.val_size).is_integer()):
        yield f"val_size={data.val_size:g} must be a fraction below 1, or a whole count above 1."
    if data.interleave_probs:
        if data.mix_strategy == "concat":
            yield "interleave_probs needs mix_strategy: interleave_under or interleave_over."
        if min(data.interleave_probs) <= 0 or abs(sum(data.interleave_probs) - 1) > 1e-6:
            yield f"interleave_probs={list(data.interleave_probs)} must be positive and add up to 1."
        if data.dataset and len(data.interleave_probs) != len(data.dataset):
            yield f"interleave_probs has {len(data.interleave_probs)} values for {len(data.dataset)} datasets."


def _trainer_problems(options: Options) -> Iterator[str]:
    trainer = options.trainer
    if trainer["train_sampling_strategy"] not in ("random", "sequential"):
        yield (
            f"train_sampling_strategy={trainer['train_sampling_strategy']} is not supported. "
            "Use random or sequential: batches are never padded, so there is no need to group by length."
        )
    if trainer["label_smoothing_factor"] > 1:
        yield f"label_smoothing_factor={trainer['label_smoothing_factor']} must be at most 1."
    if trainer["deepspeed"] and trainer["fsdp"]:
        yield "deepspeed and fsdp are two engines. Choose one."
    if trainer["fsdp_config"] and not trainer["fsdp"]:
        yield "fsdp_config needs fsdp: true."
    if trainer["seed"] >= 2**32:
        yield f"seed={trainer['seed']} must be below 2**32."
    if options.run.pure_bf16 and trainer["fp16"]:
        yield "pure_bf16 and fp16 ask for different types. Choose one."
    if trainer["metric_for_best_model"] not in (None, "loss", "eval_loss"):
        yield f"metric_for_best_model={trainer['metric_for_best_model']} is never computed. Use eval_loss."


def launch_problems(options: Options, world_size: int) -> Iterator[str]:
    """What stands in the way of training, though not of inspecting."""
    size, trainer, data = options.parallel.sequence_parallel_size, options.trainer, options.data
    if world_size == 1 and size > 1:
        yield (
            f"sequence_parallel_size={size} needs {size} ranks, but only one was launched. Run: "
            f"torchrun --nproc_per_node {size} src/train.py --sequence_parallel_size {size} ..."
        )
    elif world_size % size:
        divisors = [str(divisor) for divisor in range(1, world_size + 1) if world_size % divisor == 0]
        yield (
            f"sequence_parallel_size={size} does not divide the {world_size} launched ranks. "
            f"Use {', '.join(divisors[:-1])} or {divisors[-1]}."
        )
    if not trainer["do_train"] and not options.evaluates:
        yield "Neither do_train nor do_eval is set, so there is nothing to do. Add do_train: true."
    if not trainer["output_dir"]:
        yield "output_dir is missing. Name a folder for the model and the logs."
    if trainer["do_train"] and (
        trainer["max_steps"] == 0 or (trainer["max_steps"] < 0 and not trainer["num_train_epochs"])
    ):
        yield "There is no step to train. Set num_train_epochs or max_steps above 0."
    if options.evaluates and not (data.eval_dataset or data.val_size or data.tokenized_path):
        yield "Evaluation is on, but has no data. Set eval_dataset or val_size."
    if options.export.export_dir:
        yield "export_dir belongs to `llamafactory-sp export`. Remove it to train."
