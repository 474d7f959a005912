"""What a run is, and refusing a checkpoint that it cannot continue exactly."""

import json
import logging
from collections.abc import Iterator
from datetime import date
from pathlib import Path

from llamafactory_sp.config.options import DataOptions, Options
from llamafactory_sp.config.trainer import TrainerOptions
from llamafactory_sp.data.batching.fingerprint import full_fingerprint
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import StepSampler, order_seed
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.data.stream.opening import FINGERPRINT_PREFIX
from llamafactory_sp.data.stream.steps import Start
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.training.checkpoints.formats.records import explain_other_encoding
from llamafactory_sp.training.checkpoints.record import Record, RunIdentity, read_record
from llamafactory_sp.training.engines.deepspeed import read_deepspeed_config
from llamafactory_sp.training.setup.layout import Layout

logger = logging.getLogger(__name__)

# The keys under `settings`: what the optimizer's state holds, and what decides which weights are trained.
# fmt: off
_SETTINGS = (
    "optim", "optim_args", "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon",
    "freeze_vision_tower", "freeze_multi_modal_projector", "freeze_language_model",
    "freeze_trainable_layers", "freeze_trainable_modules", "freeze_extra_modules",
    "create_new_adapter", "lora_rank", "lora_alpha", "lora_target", "additional_target", "use_rslora", "use_dora",
    "quantization_bit", "quantization_type", "double_quantization", "quantize_experts", "lr_scheduler_type",
    "rope_scaling", "rope_theta", "loraplus_lr_ratio", "loraplus_lr_embedding",
)
_DISTILLATION_SETTINGS = (
    "teacher_quantization_bit", "teacher_rope_scaling", "distill_beta", "distill_temperature", "distill_cross_entropy",
)
# fmt: on
# These keep a state of their own. The others follow from the step, so a run may change between them.
_SCHEDULES_BY_METRIC = ("reduce_lr_on_plateau", "greedy")


def first_day(resumed: Path | None, world: World) -> date:
    """Return the day on which the run began, which templates may print. All ranks call this together."""
    with world.together():
        stored = read_record(resumed).run.first_day if resumed else ""
    return world.broadcast(date.fromisoformat(stored) if stored else date.today())


def identify(packs: Packs | Stream, options: Options, layout: Layout) -> RunIdentity:
    """Return what a checkpoint records of this run. All ranks call this together."""
    sampler = layout.sampler(packs, "train")
    base = (options.model.model_name_or_path, *options.lora.adapter_name_or_path)
    return RunIdentity(
        stage=options.run.stage,
        finetuning_type=options.run.finetuning_type,
        engine=layout.engine.name,
        world_size=layout.world.size,
        packs_per_step=sampler.packs_per_step,
        data=packs.fingerprint if isinstance(packs, Stream) else full_fingerprint(packs, layout.world),
        order=_order(sampler, options.data, options.trainer),
        has_optimizer=not options.trainer.save_only_model,
        settings=_settings(options),
        base=" + ".join(base),
        first_day=layout.description.tokenisation.day.isoformat(),
    )


def _order(sampler: StepSampler, data: DataOptions, trainer: TrainerOptions) -> str:
    """Describe what decides the order of the packs. Checkpoints store these words, so they must not change."""
    order = "the files" if sampler.seed is None else f"seed {sampler.seed}"
    if not data.streaming:
        if sampler.drop_last:
            order += " with dataloader_drop_last"
        return order
    if data.group_by_prefix:
        order += " with group_by_prefix"
    order += f" under streaming, with buffer_size={data.buffer_size}, cutoff_len={data.cutoff_len}"
    order += f", mix_strategy={data.mix_strategy}"
    if data.interleave_probs:
        order += f", interleave_probs={list(data.interleave_probs)} and seed {order_seed(trainer)}"
    return order


def _settings(options: Options) -> dict[str, str]:
    values = options.by_name()
    for name in ("rope_scaling", "teacher_rope_scaling"):
        scaling = values[name]
        if isinstance(scaling, dict):
            values[name] = json.dumps(scaling, sort_keys=True)
        has_own_factor = isinstance(scaling, dict) and "factor" in scaling
        if scaling and not has_own_factor:
            values[name] = f"{values[name]} to cutoff_len={options.data.cutoff_len}"
    if _as_text(values["lr_scheduler_type"]) not in _SCHEDULES_BY_METRIC:
        values["lr_scheduler_type"] = "one that follows the step"
    if not options.loraplus_rates:
        values |= {"loraplus_lr_ratio": None, "loraplus_lr_embedding": None}
    settings = {name: _as_text(values[name]) for name in _SETTINGS}
    settings["teacher_model"] = "unset"
    if options.distillation.teacher_model:
        settings["teacher_model"] = "set"  # its weights are known by their checksum, wherever they lie
        settings |= {name: _as_text(values[name]) for name in _DISTILLATION_SETTINGS}

    deepspeed_config = read_deepspeed_config(options.trainer.deepspeed) or {}
    optimizer = deepspeed_config.get("optimizer")
    settings["DeepSpeed optimizer"] = "unset" if optimizer is None else json.dumps(optimizer, sort_keys=True)
    return settings


def _as_text(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(sorted(value)) or "unset"
    if value is None:
        return "unset"
    return str(getattr(value, "value", value))  # an enum gives its value


def check_resumable(
    checkpoint: Path, saved: RunIdentity, run: RunIdentity, layout: Layout, *, ignore_data: bool
) -> None:
    """Refuse a checkpoint that this run cannot continue exactly, and list every reason."""
    problems = list(_state_differences(saved, run))
    if not ignore_data:
        problems += _data_differences(saved, run)
    if saved.world_size != run.world_size and saved.engine == run.engine and layout.world.rank == 0:
        is_shared = not layout.arguments.save_on_each_node
        if problem := layout.engine.resizing_problem(checkpoint, is_folder_shared=is_shared):
            problems.append(
                f"{saved.engine} cut it up for {saved.world_size} ranks. {problem} "
                "Launch that many, at any sequence_parallel_size."
            )
    if problems:
        raise cannot_resume(checkpoint, problems)


def cannot_resume(checkpoint: Path, problems: list[str]) -> UserError:
    listed = [f"  {problem}" for problem in problems]
    return UserError("\n".join([f"{checkpoint} cannot be resumed:", *listed, start_from(checkpoint)]))


def stream_start(checkpoint: Path, saved: Record, run: RunIdentity, *, ignore_data: bool) -> Start:
    """Return where a stream goes on. Even under `ignore_data_skip` it keeps its place, if that means the same rows."""
    if saved.run.data != run.data:
        logger.warning("The stream starts from its beginning, as %s was trained on other data.", checkpoint)
        return Start()
    return Start(saved.stream, accepts_changes=ignore_data)


def _state_differences(saved: RunIdentity, run: RunIdentity) -> Iterator[str]:
    for name in ("stage", "finetuning_type", "engine"):
        if getattr(saved, name) != getattr(run, name):
            yield f"Its {name} is {getattr(saved, name)}, and this run's is {getattr(run, name)}."
    for name, value in saved.settings.items():
        if run.settings.get(name, value) != value:
            yield f"Its {name} is {value}, and this run's is {run.settings[name]}."
    if not saved.has_optimizer:
        yield "It has no optimizer state, because of save_only_model."


def _data_differences(saved: RunIdentity, run: RunIdentity) -> Iterator[str]:
    effect = "starts the epoch again"
    if run.data.startswith(FINGERPRINT_PREFIX):
        effect = "keeps the stream's place" if saved.data == run.data else "starts the stream from its beginning"
    alternative = f"Or set ignore_data_skip: true, which {effect}."
    if saved.packs_per_step != run.packs_per_step:
        yield (
            f"It took {saved.packs_per_step} packs a step, and this run takes {run.packs_per_step} (batch x "
            f"accumulation x ranks / sequence_parallel_size). Adjust gradient_accumulation_steps. {alternative}"
        )
    other_encoding = explain_other_encoding(saved.first_day)
    if saved.data != run.data and other_encoding:
        yield (
            f"The training data has changed, {other_encoding}. "
            f"To go on with the new samples, set ignore_data_skip: true, which {effect}."
        )
    elif saved.data != run.data:
        yield f"The training data has changed. Restore the files and the data options. {alternative}"
    if saved.order != run.order:
        yield f"Its packs came in the order of {saved.order}, and now of {run.order}. Restore that. {alternative}"


def start_from(checkpoint: Path) -> str:
    """Return the advice for a checkpoint that cannot be resumed."""
    option = "adapter_name_or_path" if (checkpoint / "adapter_config.json").exists() else "model_name_or_path"
    return (
        f"To start a new run from its weights, set {option}: {checkpoint} and another output_dir. "
        "To start afresh, set overwrite_output_dir: true."
    )
