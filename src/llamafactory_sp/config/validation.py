"""Checks that need the options and the environment alone: no model, no data and no devices."""

import os
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing import get_all_start_methods
from pathlib import Path

from transformers.utils.logging import get_log_levels_dict

from llamafactory_sp.config.limits import MAX_GROUP_PACKS
from llamafactory_sp.config.options import (
    DataOptions,
    Options,
    ParallelOptions,
    ShardingOptions,
)
from llamafactory_sp.config.trainer import TrainerOptions
from llamafactory_sp.config.values import as_boolean
from llamafactory_sp.errors import either, nearest_hint

DISTILLATION_FIGURES = ("divergence", "cross_entropy")
_CHECKPOINTING_KEYS = (
    "use_reentrant",
    "offload",
    "every_n_layers",
    "preserve_rng_state",
    "determinism_check",
    "debug",
    "early_stop",
)


def option_problems(options: Options) -> Iterator[str]:
    """Yield a message for each way in which the options contradict each other or the environment."""
    values = options.by_name()
    for kind in ("image", "video"):
        min_pixels = getattr(options.vision, f"{kind}_min_pixels")
        max_pixels = getattr(options.vision, f"{kind}_max_pixels")
        if min_pixels > max_pixels:
            yield f"{kind}_min_pixels={min_pixels} must not exceed {kind}_max_pixels."
    if options.model.activation_budget_gib is not None and options.model.disable_gradient_checkpointing:
        yield "disable_gradient_checkpointing keeps every activation, whatever activation_budget_gib. Choose one."
    for name in ("adapter_name_or_path", "quantization_bit"):
        if values[name] and options.run.finetuning_type != "lora":
            yield f"{name} needs finetuning_type: lora."
    if options.lora.quantization_bit not in (None, 4, 8):
        yield f"quantization_bit={options.lora.quantization_bit} must be 4 or 8."
    if options.lora.quantization_bit and options.model.train_from_scratch:
        yield "quantization_bit needs trained weights. Remove it, or train_from_scratch."
    if options.run.pure_bf16 and options.trainer.fp16:
        yield "pure_bf16 and fp16 ask for different types. Choose one."
    if options.data.group_by_prefix and not options.parallel.share_prefixes:
        yield "group_by_prefix counts a shared start once, and share_prefixes: false computes each copy. Choose one."
    if options.run.use_dft_loss and options.trainer.label_smoothing_factor:
        yield "use_dft_loss and label_smoothing_factor are two losses. Choose one."
    if options.run.early_stopping_steps and options.trainer.eval_strategy == "no":
        yield "early_stopping_steps counts evaluations, so it needs eval_strategy: steps or epoch."
    if not options.data.eval_on_each_dataset:
        yield from metric_problems(options, ())
    yield from _distillation_problems(options)
    yield from _environment_problems(options)
    yield from _parallel_problems(options.parallel)
    yield from _sharding_problems(options)
    yield from _data_problems(options.data)
    yield from _trainer_problems(options.trainer)
    if options.data.streaming:
        yield from _stream_problems(options.data, options.trainer)


def metric_problems(options: Options, datasets: Iterable[str]) -> Iterator[str]:
    """Check that `metric_for_best_model` is computed. `datasets` names those that are evaluated separately."""
    run = options.run
    asked = options.trainer.metric_for_best_model
    if not asked:
        return
    figures = ["loss", "accuracy"] if run.compute_accuracy else ["loss"]
    if options.distillation.teacher_model:
        figures += DISTILLATION_FIGURES
    computed = [f"eval_{figure}" for figure in figures]
    for dataset in datasets:
        computed += [f"eval_{dataset}_{figure}" for figure in figures]
    if asked in computed or f"eval_{asked}" in computed:
        return
    remedy = f"Use {' or '.join(computed)}"
    if asked.endswith("accuracy") and not run.compute_accuracy:
        remedy += ", or set compute_accuracy"
    yield f"metric_for_best_model={asked} is never computed. {remedy}."


def _distillation_problems(options: Options) -> Iterator[str]:
    distillation = options.distillation
    if not distillation.teacher_model:
        if changed := distillation.changed():
            yield f"teacher_model is missing beside {', '.join(changed)}. Name the model to distil from."
        return
    if distillation.teacher_quantization_bit not in (None, 4, 8):
        yield f"teacher_quantization_bit={distillation.teacher_quantization_bit} must be 4 or 8."
    for name in ("use_dft_loss", "label_smoothing_factor"):
        if options.by_name()[name]:
            yield f"teacher_model and {name} are two losses. Choose one."
    if not (options.trainer.do_train and options.trainer.output_dir):
        return
    output = options.trainer.folder.resolve()
    teachers = {"teacher_model": distillation.teacher_model, "teacher_adapter": distillation.teacher_adapter}
    for name, teacher in teachers.items():
        folder = Path(teacher or "").expanduser().resolve()
        if teacher and (folder == output or (folder.parent == output and folder.match("checkpoint-*"))):
            yield f"{name}={teacher} lies where this run saves, and would be replaced. Choose another output_dir."


def _environment_problems(options: Options) -> Iterator[str]:
    """Check the environment variables that switch LLaMA-Factory's backends and hubs."""
    for variable in ("USE_RAY", "USE_MCA", "USE_KT"):
        if as_boolean(os.environ.get(variable)):
            yield f"{variable} asks for a LLaMA-Factory backend that llamafactory-sp does not have. Unset it."
    names = [options.model.model_name_or_path, options.preference.ref_model, *options.lora.adapter_name_or_path]
    names += [options.distillation.teacher_model, options.distillation.teacher_adapter]
    remote = [name for name in names if name and not Path(name).expanduser().exists()]
    if not remote:
        return
    for variable in other_hubs():
        yield (
            f"{variable} is set, but only the Hugging Face Hub is supported. "
            f"Download {remote[0]} yourself and give its folder, or unset {variable}."
        )


def other_hubs() -> list[str]:
    """Return the environment variables that ask for a hub other than Hugging Face."""
    return [name for name in ("USE_MODELSCOPE_HUB", "USE_OPENMIND_HUB") if as_boolean(os.environ.get(name))]


def _parallel_problems(parallel: ParallelOptions) -> Iterator[str]:
    size = parallel.sequence_parallel_size
    mode = parallel.sequence_parallel_mode
    if parallel.ulysses_size and mode != "hybrid":
        yield "ulysses_size needs sequence_parallel_mode: hybrid."
    elif parallel.ulysses_size and size % parallel.ulysses_size:
        yield f"ulysses_size={parallel.ulysses_size} does not divide sequence_parallel_size={size}."
    if parallel.ring_engine != "native" and mode == "ulysses":
        yield "sequence_parallel_mode: ulysses has no ring. Remove ring_engine."


def _sharding_problems(options: Options) -> Iterator[str]:
    fsdp = options.trainer.fsdp
    for name in options.sharding.changed():
        if not fsdp:
            yield f"{name} needs fsdp: true."
    if "hybrid_shard" in str(fsdp).lower():
        yield f"fsdp: {fsdp} belongs to FSDP1. Set fsdp: true, and dp_replicate_size to the number of machines."


def _data_problems(data: DataOptions) -> Iterator[str]:
    if data.train_on_prompt and data.mask_history:
        yield "train_on_prompt labels everything, and mask_history the last answer only. Choose one."
    if data.train_on_prompt and data.split_turns:
        yield "Under split_turns, train_on_prompt would count a prompt once for each later answer. Choose one."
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


def _stream_problems(data: DataOptions, trainer: TrainerOptions) -> Iterator[str]:
    if data.tokenized_path:
        yield "tokenized_path holds all of the data, tokenised beforehand, and streaming none of it. Choose one."
    if 0 < data.val_size < 1:
        yield f"val_size={data.val_size:g} is a fraction, and streaming does not know of how many rows. Give a count."
    for name in ("eval_strategy", "save_strategy", "logging_strategy"):
        if getattr(trainer, name) == "epoch":
            yield f"{name}: epoch cannot work with streaming, which has no epochs. Use steps."


def _trainer_problems(trainer: TrainerOptions) -> Iterator[str]:
    if trainer.train_sampling_strategy not in ("random", "sequential"):
        yield (
            f"train_sampling_strategy={trainer.train_sampling_strategy} is not supported. "
            "Use random or sequential: batches are never padded, so there is no need to group by length."
        )
    if trainer.per_device_train_batch_size * trainer.gradient_accumulation_steps > MAX_GROUP_PACKS:
        yield (
            f"gradient_accumulation_steps={trainer.gradient_accumulation_steps} times per_device_train_batch_size="
            f"{trainer.per_device_train_batch_size} is more than the limit of {MAX_GROUP_PACKS:,}. Lower either."
        )
    if trainer.deepspeed and trainer.fsdp:
        yield "deepspeed and fsdp are two engines. Choose one."
    if trainer.fsdp_config and not trainer.fsdp:
        yield "fsdp_config needs fsdp: true."
    if trainer.save_strategy == "best" and trainer.eval_strategy == "no":
        yield "save_strategy: best saves after an evaluation, so it needs eval_strategy: steps or epoch."
    yield from _loosely_typed_problems(trainer)


def _loosely_typed_problems(trainer: TrainerOptions) -> Iterator[str]:
    """Check the fields that are declared as any text or mapping, and would otherwise fail only when they are used."""
    levels = ("passive", *get_log_levels_dict())
    choices_by_field = {
        "log_level": levels,
        "log_level_replica": levels,
        "include_num_input_tokens_seen": ("no", "all", "non_padding"),
        "dataloader_multiprocessing_context": get_all_start_methods(),
    }
    for name, choices in choices_by_field.items():
        yield from _choice_problems(name, [getattr(trainer, name)], choices)
    debug = trainer.debug.split() if isinstance(trainer.debug, str) else trainer.debug
    yield from _choice_problems("debug", debug, ("underflow_overflow",))

    checkpointing = trainer.activation_checkpointing_kwargs
    if not isinstance(checkpointing, dict):
        checkpointing = {}
    yield from _choice_problems("activation_checkpointing_kwargs", checkpointing, _CHECKPOINTING_KEYS)
    if not isinstance(trainer.lr_scheduler_kwargs, dict | None):
        yield f"lr_scheduler_kwargs must be a mapping, not {trainer.lr_scheduler_kwargs!r}."
    layers = checkpointing.get("every_n_layers", 1)
    if not isinstance(layers, int) or layers < 1:
        yield f"every_n_layers={layers} in activation_checkpointing_kwargs must be a whole number, at least 1."


def _choice_problems(name: str, words: Iterable[object], choices: Sequence[str]) -> Iterator[str]:
    for word in words:
        if isinstance(word, str) and word not in choices:
            yield f"{name}: {word} is not available. Use {', '.join(choices)}.{nearest_hint(word, choices)}"


def size_problems(size: int, world_size: int) -> Iterator[str]:
    """Check that groups of `size` ranks can be formed from the launched ranks."""
    if world_size == 1 and size > 1:
        yield (
            f"sequence_parallel_size={size} needs {size} ranks, but only one was launched. Run: "
            f"torchrun --nproc_per_node {size} src/train.py --sequence_parallel_size {size} ..."
        )
    elif world_size % size:
        yield _does_not_divide("sequence_parallel_size", size, world_size)


def replica_problems(sharding: ShardingOptions, world_size: int) -> Iterator[str]:
    """Check that the launched ranks can be cut into replicas. Which expert sizes work depends on the model too."""
    if world_size % sharding.dp_replicate_size:
        yield _does_not_divide("dp_replicate_size", sharding.dp_replicate_size, world_size)


def _does_not_divide(name: str, size: int, world_size: int) -> str:
    divisors = [divisor for divisor in range(1, world_size + 1) if world_size % divisor == 0]
    return f"{name}={size} does not divide the {world_size} launched ranks. Use {either(divisors)}."


def launch_problems(options: Options, world_size: int) -> Iterator[str]:
    """Yield the problems that stop `train`, but not a command that only looks at the config."""
    trainer = options.trainer
    data = options.data
    yield from size_problems(options.parallel.sequence_parallel_size, world_size)
    yield from replica_problems(options.sharding, world_size)
    if not trainer.do_train and not trainer.evaluates:
        yield "Neither do_train nor do_eval is set, so there is nothing to do. Add do_train: true."
    if not trainer.output_dir:
        yield "output_dir is missing. Name a folder for the model and the logs."
    has_no_steps = trainer.max_steps == 0 or (trainer.max_steps < 0 and not trainer.num_train_epochs)
    if trainer.do_train and data.streaming and trainer.max_steps < 0:
        yield "streaming needs max_steps, as a stream's length is not known. Set it in place of num_train_epochs."
    elif trainer.do_train and has_no_steps:
        yield "There is no step to train. Set num_train_epochs or max_steps above 0."
    if trainer.evaluates and not (data.eval_dataset or data.val_size or data.tokenized_path):
        yield "Evaluation is on, but has no data. Set eval_dataset or val_size."
    if trainer.optim.endswith(("layerwise", "lomo")) and (world_size > 1 or trainer.deepspeed or trainer.fsdp):
        yield f"optim={trainer.optim} steps inside the backward pass, before the ranks have summed it. Choose another."
    if options.export.export_dir:
        yield "export_dir belongs to `llamafactory-sp export`. Remove it to train."
