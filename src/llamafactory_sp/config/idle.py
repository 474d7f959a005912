"""Point out options that would have no effect on a run, as shared configs often hold some."""

from collections.abc import Iterator

from llamafactory_sp.config.options import Options
from llamafactory_sp.config.trainer import IGNORED_FIELDS, TrainerOptions
from llamafactory_sp.config.validation import other_hubs

_HUB = ("hub_token", "hub_private_repo", "hub_model_id", "hub_strategy", "hub_always_push", "hub_revision")
_TRACKIO = ("project", "trackio_space_id", "trackio_bucket_id", "trackio_static_space_id")
_DDP = ("ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers")
_EVALUATION = ("compute_accuracy", "eval_on_each_dataset")
_SCHEDULES_WITHOUT_WARMUP = ("constant", "reduce_lr_on_plateau", "greedy")


def idle_options(options: Options) -> Iterator[str]:
    """Yield one warning for each group of options that are set but would have no effect."""
    trainer = options.trainer
    defaults = TrainerOptions()
    for cause, names in _idle_fields(trainer):
        changed = [name for name in names if getattr(trainer, name) != getattr(defaults, name)]
        if changed:
            yield f"Without effect {cause}: {', '.join(changed)}."
    if not trainer.evaluates and (options.data.val_size or options.data.eval_dataset):
        name = "val_size holds rows out" if options.data.val_size else "eval_dataset is read"
        yield f"{name}, but evaluation is off. Set do_eval: true, or remove it."
    asked = [name for name in _EVALUATION if options.by_name()[name]]
    if asked and not trainer.evaluates:
        yield f"Without effect, as evaluation is off: {', '.join(asked)}."
    if "loraplus_lr_embedding" in options.lora.changed() and not options.lora.loraplus_lr_ratio:
        yield "Without effect unless loraplus_lr_ratio is set: loraplus_lr_embedding."
    for variable in other_hubs():
        yield f"Without effect, as hub datasets always come from Hugging Face: {variable}."


def _idle_fields(trainer: TrainerOptions) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each cause, with the `TrainingArguments` fields that it leaves without effect."""
    for reason in dict.fromkeys(IGNORED_FIELDS.values()):
        yield f"as {reason}", tuple(name for name in IGNORED_FIELDS if IGNORED_FIELDS[name] == reason)
    schedule = trainer.lr_scheduler_type
    if schedule in _SCHEDULES_WITHOUT_WARMUP:
        yield f"under lr_scheduler_type: {schedule}", ("warmup_steps",)
    if schedule in ("constant", "constant_with_warmup"):
        yield f"under lr_scheduler_type: {schedule}", ("lr_scheduler_kwargs",)
    if not trainer.optim.startswith(("galore", "apollo")):
        yield "unless optim is GaLore or APOLLO", ("optim_target_modules",)
    if trainer.optim in ("sgd", "adagrad", "adafactor") or trainer.optim.startswith("rmsprop"):
        yield f"under optim: {trainer.optim}", ("adam_beta1", "adam_beta2", "adam_epsilon")
    if trainer.eval_strategy == "no":
        yield "unless eval_strategy is set", ("eval_steps", "eval_delay", "load_best_model_at_end")
    if not trainer.dataloader_num_workers:
        yield (
            "unless dataloader_num_workers is set",
            ("dataloader_persistent_workers", "dataloader_multiprocessing_context"),
        )
    if not trainer.push_to_hub:
        yield "unless push_to_hub is set", _HUB
    reporters = trainer.report_to or ()
    if not any(name in reporters for name in ("trackio", "all")):
        yield "unless report_to holds trackio", _TRACKIO
    if trainer.deepspeed or trainer.fsdp:
        yield "outside DDP", _DDP
