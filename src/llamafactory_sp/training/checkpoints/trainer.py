"""The Trainer's saving and resuming, without its copies of the whole model on every rank."""

from pathlib import Path
from typing import cast

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME

from llamafactory_sp.config.options import ModelOptions
from llamafactory_sp.distributed.joining import take_share_of_cores
from llamafactory_sp.errors import UserError
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.models.saving.writer import ModelWriter
from llamafactory_sp.training.checkpoints.damage import damage_to
from llamafactory_sp.training.checkpoints.resuming import explaining_read_failures
from llamafactory_sp.training.checkpoints.saving import Checkpointer, check_weights
from llamafactory_sp.training.checkpoints.schedule import follow_schedule, is_evaluation_owed
from llamafactory_sp.training.checkpoints.weights_in import load_saved_weights
from llamafactory_sp.training.checkpoints.weights_out import save_weights
from llamafactory_sp.training.checkpoints.writing import writing_together
from llamafactory_sp.training.setup.layout import Layout
from llamafactory_sp.training.stages.stage import Objective


class CheckpointingTrainer(Trainer):
    model: Model
    layout: Layout
    objective: Objective
    writer: ModelWriter | None = None
    """On the ranks that save."""
    checkpointer: Checkpointer
    model_options: ModelOptions
    """These two are for a run that saves checkpoints or resumes."""

    def create_accelerator_and_postprocess(self) -> None:
        # The Trainer would refuse this beside load_best_model_at_end, as it cannot load bare weights into an engine.
        only_model, self.args.save_only_model = self.args.save_only_model, False
        super().create_accelerator_and_postprocess()
        self.args.save_only_model = only_model

    def save_checkpoint(self) -> None:
        """Between two steps, out of turn."""
        self._save_checkpoint(self.model_wrapped, trial=None)
        self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        if self.state.global_step == self.checkpointer.saved_step:
            return  # never write into a complete checkpoint
        self._check_weights()
        checkpoint = Path(self.args.output_dir or "", f"checkpoint-{self.state.global_step}")
        with self.checkpointer.saving(checkpoint, self.state):
            super()._save_checkpoint(model, None)
            if self.args.should_save:
                self.objective.save(checkpoint)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Also the first thing that the Trainer does for a checkpoint."""
        layout, folder = self.layout, Path(output_dir or self.args.output_dir or "")
        if not _internal_call:
            self._check_weights()
        with layout.engine.between_passes(self):
            save_weights(self.model, self.writer, folder, layout, is_final=output_dir is None)
        with writing_together(folder, layout.world):
            if self.writer and self.processing_class:
                self.writer.write_processing(folder)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _check_weights(self) -> None:
        trained = (self.layout.engine.local_part(weight) for weight in self.model.parameters() if weight.requires_grad)
        check_weights(trained, self.layout.world, self.state.global_step)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.layout.engine.save_state(self, Path(output_dir), self.layout.world)
        if self.args.should_save:
            torch.save(cast(LRScheduler, self.lr_scheduler).state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """The Trainer calls this under DDP alone. The other engines find the weights in their own state."""
        self._load_weights(Path(resume_from_checkpoint))

    def _load_weights(self, checkpoint: Path) -> None:
        with explaining_read_failures(checkpoint), self.layout.engine.between_passes(self):
            load_saved_weights(self.model, checkpoint, self.layout, self.model_options)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: DataLoader, resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, DataLoader]:
        if resume_from_checkpoint:
            self.layout.engine.prepare_to_load(self.args, Path(resume_from_checkpoint), self.layout.world)
        if self.layout.engine.offloads_optimizer and self.layout.world.uses_gpu:
            take_share_of_cores(self.layout.world)
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
        self.layout.engine.finish_wrapping(self.model)
        if resume_from_checkpoint:
            checkpoint, scheduler = Path(resume_from_checkpoint), cast(LRScheduler, self.lr_scheduler)
            with explaining_read_failures(checkpoint):
                self.layout.engine.load_state(self, checkpoint, self.layout.world)
                if getattr(self.model_wrapped, "lr_scheduler", None) is None:  # or else DeepSpeed has loaded it
                    scheduler.load_state_dict(torch.load(checkpoint / SCHEDULER_NAME, weights_only=True))
                self._load_scaler(resume_from_checkpoint)
            follow_schedule(scheduler)
            self.checkpointer.go_on_from(checkpoint, self.state.global_step)
            self.add_callback(_OwedEvaluation(self))
        return prepared

    def _determine_best_metric(self, metrics: dict[str, float], trial: object) -> bool:
        """The best step is saved even between two of `save_steps`, or else a worse one would be loaded at the end."""
        is_best = super()._determine_best_metric(metrics, None)
        if is_best and self.state.global_step == self.checkpointer.saved_step:
            self.state.best_model_checkpoint = self.checkpointer.saved
        elif is_best and self.args.load_best_model_at_end:
            self.control.should_save = True
        return is_best

    def _load_best_model(self) -> None:
        best = Path(self.layout.world.broadcast(self.state.best_model_checkpoint))
        if damage := damage_to(best, self.layout.world):
            raise UserError(f"{damage} It is the best one. Restore it, or remove load_best_model_at_end.")
        if not self.layout.engine.load_unconverted_weights(self, best):
            self._load_weights(best)


class _OwedEvaluation(TrainerCallback):
    """A run that is stopped saves at once. The evaluation that was due comes first when it resumes."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: object, **_: object) -> None:
        trainer = self._trainer
        if is_evaluation_owed(trainer.args, trainer.state):
            trainer._determine_best_metric(trainer._evaluate(None, None), None)
