"""The options that belong to transformers' Trainer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

# fmt: off
BOUNDS: dict[str, dict[str, Any]] = {
    "per_device_train_batch_size": {"ge": 1}, "per_device_eval_batch_size": {"ge": 1}, "ddp_timeout": {"ge": 1},
    "gradient_accumulation_steps": {"ge": 1}, "dataloader_num_workers": {"ge": 0}, "num_train_epochs": {"ge": 0},
    "learning_rate": {"ge": 0}, "weight_decay": {"ge": 0}, "label_smoothing_factor": {"ge": 0, "le": 1},
    "seed": {"ge": 0, "lt": 2**32}, "data_seed": {"ge": 0},
}
# fmt: on


@dataclass
class TrainerOptions(TrainingArguments):
    """As the user gave them. Read the fields alone: the inherited properties need a device."""

    logging_nan_inf_filter: bool = False  # a NaN must show
    log_on_each_node: bool = False
    log_level_replica: str = "error"
    ddp_find_unused_parameters: bool | None = False  # every rank runs every module

    def __post_init__(self) -> None:
        """The base class would rewrite values and connect to the devices."""

    @property
    def folder(self) -> Path:
        return Path(self.output_dir or "").expanduser()

    @property
    def evaluates(self) -> bool:
        return self.do_eval or self.eval_on_start or self.eval_strategy != "no"
