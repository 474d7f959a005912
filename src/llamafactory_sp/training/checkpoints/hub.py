"""`push_to_hub`: the first rank uploads checkpoints in the background, and the final model with its card."""

import logging
import shutil
from concurrent.futures import Future, wait
from pathlib import Path
from types import SimpleNamespace

import torch
from huggingface_hub import HfApi
from peft import PeftModel
from transformers import TrainingArguments
from transformers.modelcard import TrainingSummary
from transformers.trainer_utils import suppress_progress_bars

from llamafactory_sp.errors import first_line
from llamafactory_sp.models.saving.writer import ModelWriter
from llamafactory_sp.training.checkpoints.record import ARGUMENTS_FILE
from llamafactory_sp.training.reporting.callbacks import Callbacks

logger = logging.getLogger(__name__)

_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model*.safetensors*",
    "adapter_config.json",
    "adapter_model.*",
)
_KEPT_AT_HOME = ["_*", "checkpoint-*"]


class HubUploads:
    def __init__(self, writer: ModelWriter, arguments: TrainingArguments, callbacks: Callbacks) -> None:
        self._writer = writer
        self._arguments = arguments
        self._callbacks = callbacks
        self._folder = Path(arguments.output_dir or "")
        self._api = HfApi(token=arguments.hub_token)
        name = arguments.hub_model_id or self._folder.absolute().name
        self._repo = self._api.create_repo(name, private=arguments.hub_private_repo, exist_ok=True).repo_id
        self._uploads: list[Future] = []

    def push_checkpoint(self, checkpoint: Path) -> None:
        """Start to upload what `hub_strategy` asks for. While an upload runs, only `hub_always_push` adds another."""
        arguments = self._arguments
        self._uploads = [upload for upload in self._uploads if not upload.done()]
        if arguments.hub_strategy == "end" or (self._uploads and not arguments.hub_always_push):
            return
        self._callbacks.fire("on_push_begin")
        # The top of the repository mirrors the output folder, so the model's files are copied there.
        for pattern in _MODEL_FILES:
            for path in checkpoint.glob(pattern):
                shutil.copy(path, self._folder / path.name)
        self._writer.write_processing(self._folder)
        torch.save(arguments, self._folder / ARGUMENTS_FILE)

        state = self._callbacks.state
        moment = f"step {state.global_step}" if arguments.save_strategy == "steps" else f"epoch {int(state.epoch)}"
        message = f"Training in progress, {moment}"
        self._start(self._folder, message, ignored=_KEPT_AT_HOME)
        if arguments.hub_strategy == "checkpoint":
            self._start(checkpoint, f"{message}, checkpoint", path_in_repo="last-checkpoint")
        elif arguments.hub_strategy == "all_checkpoints":
            self._start(checkpoint, f"{message}, checkpoint", path_in_repo=checkpoint.name)

    def wait(self) -> None:
        """Wait for the uploads that still read the output folder."""
        if not all(upload.done() for upload in self._uploads):
            logger.info("Waiting for the upload of a checkpoint.")
        wait(self._uploads)

    def push_final_model(self) -> None:
        self._callbacks.fire("on_push_begin")
        self._write_model_card()
        logger.info("Uploading the model to %s.", self._repo)
        self._upload(self._folder, "Model save", _KEPT_AT_HOME, None)

    def _start(
        self, folder: Path, message: str, *, ignored: list[str] | None = None, path_in_repo: str | None = None
    ) -> None:
        self._uploads.append(self._api.run_as_future(self._upload_or_warn, folder, message, ignored, path_in_repo))

    def _upload_or_warn(self, folder: Path, message: str, ignored: list[str] | None, path_in_repo: str | None) -> None:
        try:
            with suppress_progress_bars():
                self._upload(folder, message, ignored, path_in_repo)
        except Exception as error:  # the network must not stop the training
            logger.warning("%s could not be uploaded: %s", folder, first_line(error))

    def _upload(self, folder: Path, message: str, ignored: list[str] | None, path_in_repo: str | None) -> None:
        self._api.upload_folder(
            repo_id=self._repo,
            folder_path=folder,
            path_in_repo=path_in_repo,
            commit_message=message,
            ignore_patterns=ignored,
            revision=self._arguments.hub_revision,
        )

    def _write_model_card(self) -> None:
        model = self._writer.model
        # transformers reads only these attributes of the trainer that it is given.
        run = SimpleNamespace(
            model=model, args=self._arguments, state=self._callbacks.state, train_dataset=None, eval_dataset=None
        )
        tags = list(getattr(model, "model_tags", None) or ())
        summary = TrainingSummary.from_trainer(run, model_name=self._repo.rpartition("/")[2], tags=tags)
        (self._folder / "README.md").write_text(summary.to_model_card(), encoding="utf-8")
        if isinstance(model, PeftModel):
            model.create_or_update_model_card(str(self._folder))
