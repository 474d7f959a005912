"""Turn a user's options into those of a single step whose gradient can be read from the saved weights."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from llamafactory_sp.config.options import Options
from llamafactory_sp.tools.verify.samples import ROWS_READ
from llamafactory_sp.training.engines.deepspeed import read_deepspeed_config

logger = logging.getLogger(__name__)

LEARNING_RATE = 2.0**14
"""It is huge, so that the rounding of the weights does not hide the update."""
_TRAINER_OPTIONS: dict[str, Any] = {
    "do_train": True,
    "max_steps": 1,
    "gradient_accumulation_steps": 1,
    "per_device_train_batch_size": 8,
    "optim": "sgd",
    "optim_args": None,
    "learning_rate": LEARNING_RATE,
    "weight_decay": 0.0,
    "max_grad_norm": 0.0,
    "lr_scheduler_type": "constant",
    "lr_scheduler_kwargs": None,
    "warmup_steps": 0,
    "dataloader_drop_last": False,
    "do_eval": False,
    "eval_on_start": False,
    "eval_strategy": "no",
    "load_best_model_at_end": False,
    "save_strategy": "no",
    "logging_strategy": "no",
    "report_to": "none",
    "push_to_hub": False,
    "disable_tqdm": True,
    "tf32": None,
    "fp16": False,
    "resume_from_checkpoint": None,
}
_DEEPSPEED_KEYS_DROPPED = (
    "optimizer",
    "scheduler",
    "gradient_clipping",
    "fp16",
    "gradient_accumulation_steps",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
)
"""These keys of a DeepSpeed config would contradict the options above."""


def options_for_one_step(options: Options, output_dir: str) -> Options:
    """Return options for one plain SGD step on the first rows of the data, with no evaluation and no reports."""
    if options.trainer.fp16:
        logger.warning("fp16 cannot hold this step, so it is checked in float32.")
    trainer = replace(options.trainer, **_TRAINER_OPTIONS, output_dir=output_dir)
    deepspeed = read_deepspeed_config(trainer.deepspeed)
    if deepspeed:
        trainer.deepspeed = {key: value for key, value in deepspeed.items() if key not in _DEEPSPEED_KEYS_DROPPED}

    data = options.data
    is_tokenized = data.tokenized_path and Path(data.tokenized_path).expanduser().exists()
    if not is_tokenized:
        rows = min(data.max_samples or ROWS_READ, ROWS_READ)
        data = replace(data, tokenized_path=None, max_samples=rows, val_size=0, eval_dataset=())
    return replace(
        options,
        trainer=trainer,
        data=data,
        run=replace(options.run, save_dtype="auto", early_stopping_steps=None),
        lora=replace(options.lora, loraplus_lr_ratio=None),
        parallel=replace(options.parallel, sequence_parallel_split="all"),  # or these short samples would stay whole
        preference=replace(options.preference, ref_model=None),
    )
