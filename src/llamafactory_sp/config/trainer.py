"""The options that come from transformers' `TrainingArguments`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

# fmt: off
BOUNDS: dict[str, dict[str, Any]] = {
    "per_device_train_batch_size": {"ge": 1}, "per_device_eval_batch_size": {"ge": 1}, "ddp_timeout": {"ge": 1},
    "gradient_accumulation_steps": {"ge": 1}, "dataloader_num_workers": {"ge": 0}, "num_train_epochs": {"ge": 0},
    "learning_rate": {"ge": 0}, "weight_decay": {"ge": 0}, "label_smoothing_factor": {"ge": 0, "le": 1},
    "seed": {"ge": 0, "lt": 2**32}, "data_seed": {"ge": 0}, "ddp_bucket_cap_mb": {"ge": 1},
    "adam_beta1": {"ge": 0, "lt": 1}, "adam_beta2": {"ge": 0, "lt": 1}, "adam_epsilon": {"ge": 0},
    "dataloader_prefetch_factor": {"ge": 1},
}
"""The range of each field that has one, in the words of pydantic's `Field`."""
# fmt: on

IGNORED_FIELDS = {
    **dict.fromkeys(
        ("prediction_loss_only", "eval_do_concat_batches", "eval_use_gather_object", "eval_accumulation_steps"),
        "evaluation keeps no predictions",
    ),
    # Casting the whole model would also round RoPE's frequencies, which moves far positions.
    **dict.fromkeys(("bf16_full_eval", "fp16_full_eval"), "bf16, fp16 and pure_bf16 set the type of evaluation too"),
    "remove_unused_columns": "rows are read by their format",
    "logging_nan_inf_filter": "a loss that is not finite stops the run",
    "save_on_each_node": "the run finds out whether the machines share output_dir",
    "restore_callback_states_from_checkpoint": "a resume always restores what it needs",
    "ddp_static_graph": "the graph changes with every micro-batch",
}
"""Fields that keep their default whatever the user sets, with the reason."""


@dataclass
class TrainerOptions(TrainingArguments):
    """The fields of `TrainingArguments` as the user gave them. Do not read inherited properties: they need a device."""

    logging_nan_inf_filter: bool = False  # a NaN must show
    log_on_each_node: bool = False
    log_level_replica: str = "error"
    ddp_find_unused_parameters: bool | None = False  # every rank runs every module

    def __post_init__(self) -> None:
        """Do nothing, where the base class would rewrite values and connect to the devices."""

    @property
    def folder(self) -> Path:
        return Path(self.output_dir or "").expanduser()

    @property
    def evaluates(self) -> bool:
        return self.do_eval or self.eval_on_start or self.eval_strategy != "no"
