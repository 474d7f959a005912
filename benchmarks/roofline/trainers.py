"""Tracing one settled step of our trainer, and one of TRL's."""

import io
import logging
import tempfile
import warnings
from contextlib import redirect_stdout

from benchmarks.roofline.cases import LORA_RANK
from benchmarks.roofline.samples import as_prompt_and_completion
from tests.support.traced import on_the_card, trace
from tests.support.traced.cuda import join_ranks
from tests.support.traced.runs import steps_of_trainer

OUR_STEPS = 3
"""The activation budget and cuDNN's plans are in use from the third step."""
_TRL_STEPS = 2
"""The second step is the first that holds the optimizer's state throughout."""
_TIMEOUT = 3600


def trace_ours(case, folder, rows, **settings):
    """Return the last step. Every option that bears on speed or memory has its default, unless `settings` have it."""
    options = {
        "model_name_or_path": folder,
        "finetuning_type": "lora" if case.uses_lora else "full",
        "sequence_parallel_size": case.sequence_parallel_size,
        "cutoff_len": case.tokens,
    }
    if case.uses_lora:
        options["lora_rank"] = LORA_RANK
        options["lora_target"] = "all" if case.model.adapts_experts else case.model.lora_targets
    if case.ranks > 1:
        options["fsdp"] = True
        options["expert_parallel_size"] = case.expert_parallel_size
    if case.images:
        options["template"] = None  # the model's own, which TRL uses too
    return trace(options | settings, rows, ranks=case.ranks, self_checks=False, timeout=_TIMEOUT).steps[-1]


def trace_trl(case, folder, rows, **settings):
    """Return the last step of TRL's SFTTrainer, with `settings` added to its SFTConfig."""
    rows = rows[: _TRL_STEPS * case.samples_per_step]
    with tempfile.TemporaryDirectory() as output_dir:
        return on_the_card(_train_trl, case, folder, rows, settings | {"output_dir": output_dir}, timeout=_TIMEOUT)


def _train_trl(card, case, folder, rows, settings):
    import transformers
    import trl

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)  # Liger lists the backends that it lacks
    if case.ranks > 1:
        join_ranks(case.ranks)
    model = _model_without_weights(case, folder)
    processor_class = transformers.AutoProcessor if case.images else transformers.AutoTokenizer
    with redirect_stdout(io.StringIO()), steps_of_trainer(card) as steps:
        if case.ranks == 1:
            model.to("cuda:0").tie_weights()
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(**_trl_settings(case) | settings),
            train_dataset=_trl_dataset(case, rows),
            processing_class=processor_class.from_pretrained(folder),
            peft_config=_lora_config(case) if case.uses_lora else None,
        )
        trainer.train()
    return steps[-1]


def _model_without_weights(case, folder):
    """Trained weights are float32 and frozen ones bfloat16, as ours are."""
    import accelerate
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    model_class = transformers.AutoModelForImageTextToText if case.images else transformers.AutoModelForCausalLM
    with accelerate.init_empty_weights(include_buffers=False):
        model = model_class.from_config(config, dtype="bfloat16" if case.uses_lora else "float32")
    model.tie_weights()
    if case.images:
        model.model.visual.requires_grad_(False)  # we freeze the tower and its projector by default
    return model


def _trl_settings(case):
    from accelerate import ParallelismConfig

    settings = {
        "bf16": True,
        "activation_checkpointing": True,
        "per_device_train_batch_size": 1,
        "max_length": None,
        "max_steps": _TRL_STEPS,
        "router_aux_loss_coef": 0.0,  # we leave the experts' balancing loss out by default
        "dataset_kwargs": {"skip_prepare_dataset": True},
        "remove_unused_columns": not case.images,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if case.ranks > 1:
        settings |= {"fsdp": True, "fsdp_config": {"cpu_ram_efficient_loading": True}}
    if case.sequence_parallel_size > 1:
        settings["parallelism_config"] = ParallelismConfig(
            cp_size=case.sequence_parallel_size, dp_shard_size=case.samples_per_step
        )
    return settings


def _trl_dataset(case, rows):
    from datasets import Dataset

    if case.images:
        return Dataset.from_list(rows).with_transform(_with_images)
    return Dataset.from_list([row | {"labels": row["input_ids"]} for row in rows])


def _with_images(columns):
    """Only the rows that this rank reads have their images opened."""
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    rows = [as_prompt_and_completion(row) for row in rows]
    return {name: [row[name] for row in rows] for name in rows[0]}


def _lora_config(case):
    from peft import LoraConfig

    in_decoder = rf".*\.layers\.\d+\..*\.({'|'.join(case.model.lora_targets)})"
    settings = {"r": LORA_RANK, "lora_alpha": 2 * LORA_RANK, "target_modules": in_decoder, "task_type": "CAUSAL_LM"}
    if case.model.adapts_experts:
        settings["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
        settings["rank_pattern"] = {"gate_up_proj": 2 * LORA_RANK}  # it holds two projections, and ours adapts both
    return LoraConfig(**settings)
