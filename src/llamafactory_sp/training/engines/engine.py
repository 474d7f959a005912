"""What the rest of a run may ask of an engine. The defaults are those of one that shards nothing."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from torch import Tensor, nn
from transformers import Trainer, TrainingArguments


class Engine:
    name: str
    """Checkpoints store it."""
    arguments: dict[str, object] | None = None
    """For `TrainingArguments`."""
    shards_weights = False
    gathers_by_module = False
    """Whether a weight is whole only while its own module runs."""
    replays_call_order = False
    """Whether it prefetches by a record of the modules' calls, which a change in them voids."""
    keeps_master_weights = False
    loads_collectively = False
    loads_on_first_rank = False
    needs_shared_folder = False
    resumes_on_other_ranks = True

    def check_arguments(self, arguments: TrainingArguments) -> None:
        """Refuses what the Trainer would refuse only after the weights have loaded."""

    def loading_whole(self, arguments: TrainingArguments) -> AbstractContextManager[None]:
        """For a second model, which the engine does not run."""
        return nullcontext()

    def gather_once_a_pass(self, modules: Iterable[nn.Module]) -> None:
        """For modules that run a tile at a time."""

    def adapt(self, trainer: Trainer) -> None:
        """Once the trainer has its accelerator."""

    def local_part(self, weight: Tensor) -> Tensor:
        return weight

    def save_whole(self, trainer: Trainer) -> None:
        """Before the last save, which stock transformers must load."""

    def make_loadable_alone(self, checkpoint: Path, world_size: int) -> None:
        """For one machine's part of a checkpoint, where they share no folder."""

    def load_skipped_weights(self, model: nn.Module, checkpoint: Path) -> None:
        """After the Trainer has loaded that checkpoint."""
