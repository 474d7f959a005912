"""What the rest of a run may ask of an engine. The defaults are those of one that shards nothing."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from peft import PeftModel
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments
from transformers.trainer import OPTIMIZER_NAME

from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.anatomy import Model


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
    shards_optimizer = accepts_any_optimizer = False
    way_to_any_optimizer = ""
    """A sentence for the refusal of one that sharding changes."""
    own_optimizer: str | None = None
    """Its name, if the engine's config chooses one in place of `optim`."""
    sets_learning_rate = False
    """Whether its config brings an optimizer or a schedule."""
    offloads_optimizer = False
    """Whether the optimizer takes its step on the host."""
    loads_collectively = False
    loads_on_first_rank = False
    needs_shared_folder = False

    def check_arguments(self, arguments: TrainingArguments) -> None:
        """Refuses what the Trainer would refuse only after the weights have loaded."""

    def loading_whole(self, arguments: TrainingArguments) -> AbstractContextManager[None]:
        """For a second model, which the engine does not shard."""
        return nullcontext()

    def shard_frozen(self, model: nn.Module, world: World) -> nn.Module:
        """For a second model that is only evaluated, and was loaded like the first. Gives what to call."""
        return model.to(world.device)

    def release(self, frozen: nn.Module) -> None:
        """Lets go of what `shard_frozen` gave."""

    def add_gradients_in(self, dtype: torch.dtype) -> None:
        """Under `bf16`, over micro-batches and ranks. Gradients of float32 weights need no telling."""

    def changing(self, weights: Iterable[Tensor]) -> AbstractContextManager[None]:
        """For reading or changing these weights of a model that has just been loaded."""
        return nullcontext()

    def gather_once_a_pass(self, modules: Iterable[nn.Module]) -> None:
        """For modules that run a tile at a time."""

    def take_over(self, model: Model) -> None:
        """All ranks call this together, before the model is wrapped."""

    def adapt(self, trainer: Trainer) -> None:
        """Once the trainer has its accelerator."""

    def finish_wrapping(self, model: nn.Module) -> None:
        """Called once the engine has wrapped the model for training."""

    def local_part(self, weight: Tensor) -> Tensor:
        return weight

    def whole_shape(self, weight: Tensor) -> torch.Size:
        return weight.shape

    def between_passes(self, trainer: Trainer) -> AbstractContextManager[None]:
        """Around the use of `gathered` and `assign`."""
        return nullcontext()

    def weights_to_save(self, model: nn.Module) -> dict[str, Tensor]:
        """The model's own tensors, less the frozen base of an adapter."""
        weights = model.state_dict(keep_vars=True)
        if not isinstance(model, PeftModel):
            return weights
        buffers = dict(model.named_buffers(remove_duplicate=False))
        return {name: weight for name, weight in weights.items() if weight.requires_grad or name in buffers}

    def gathered(self, weight: Tensor) -> AbstractContextManager[Tensor]:
        """All ranks enter together, and see the whole of it."""
        return nullcontext(weight)

    def assign(self, weight: Tensor, value: Tensor | None, world: World) -> None:
        """All ranks call this together, and the first has the whole value."""
        weight.detach().copy_(from_first_rank(value, weight.shape, weight.dtype, world))

    def save_state(self, trainer: Trainer, checkpoint: Path, world: World) -> None:
        """The optimizer's state, and whatever else `load_state` reads. A failed write leaves no rank waiting."""
        if trainer.args.should_save and trainer.optimizer:
            torch.save(trainer.optimizer.state_dict(), checkpoint / OPTIMIZER_NAME)

    def prepare_to_load(self, arguments: TrainingArguments, checkpoint: Path, world: World) -> None:
        """Before the model is wrapped."""

    def load_state(self, trainer: Trainer, checkpoint: Path, world: World) -> None:
        """Once the model is wrapped."""
        assert trainer.optimizer
        # Straight onto the device, or each rank would hold a copy in host memory.
        device = world.device if world.size > 1 else "cpu"
        trainer.optimizer.load_state_dict(torch.load(checkpoint / OPTIMIZER_NAME, device, weights_only=True))

    def load_unconverted_weights(self, trainer: Trainer, checkpoint: Path) -> bool:
        """If the checkpoint holds them in the engine's format alone. Says whether it did."""
        return False

    def resizing_problem(self, checkpoint: Path, *, is_folder_shared: bool) -> str:
        """Why it cannot be resumed on another number of ranks, or nothing."""
        return ""

    def make_loadable_alone(self, checkpoint: Path, world_size: int) -> None:
        """For one machine's part of a checkpoint, where they share no folder."""


def from_first_rank(value: Tensor | None, shape: torch.Size, dtype: torch.dtype, world: World) -> Tensor:
    whole = torch.empty(shape, dtype=dtype, device=world.device)
    if value is not None:
        whole.copy_(value.detach())
    if world.size > 1:
        dist.broadcast(whole, 0)
    return whole
