"""What the rest of a run may ask of an engine. The defaults are those of one that shards nothing."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from peft import PeftModel
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedConfig, TrainingArguments

from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.models.loading.lazy import LazyTensor
from llamafactory_sp.training.engines.prepared import PreparedModel, make_accelerator, make_scheduler

_OPTIMIZER_FILE = "optimizer.pt"


class Engine:
    name: str
    """Checkpoints store it, so it must not change."""
    arguments: dict[str, object] | None = None
    """What the engine adds to `TrainingArguments`."""
    shards_weights = False
    shards_optimizer = False
    gathers_by_module = False
    """Whether a weight is whole only while its own module runs."""
    replays_call_order = False
    """Whether it prefetches by a record of the modules' calls, which a change in them voids."""
    keeps_master_weights = False
    """Whether it keeps a float32 copy of the trained weights beside the model's 16-bit ones."""
    accepts_any_optimizer = False
    """Whether the user has accepted optimizers whose result depends on the sharding."""
    any_optimizer_hint = ""
    """A sentence that tells the user how to accept them."""
    own_optimizer: str | None = None
    """The optimizer that the engine's config chooses in place of `optim`, if any."""
    sets_learning_rate = False
    """Whether its config brings an optimizer or a schedule."""
    offloads_optimizer = False
    """Whether the optimizer takes its step on the host."""
    downcasts_every_weight = False
    """Whether it computes in 16 bits even with the weights that transformers keeps in float32."""
    loads_collectively = False
    """Whether the ranks wait for each other while the weights load."""
    loads_slices = False
    """Whether the weights load as lazy tensors, of which each rank reads only its shards."""
    needs_shared_folder = False
    state_holds_weights = False
    """Whether `load_state` restores the weights too."""

    # Before the model is wrapped.

    def model_problems(self, configs: Sequence[PreTrainedConfig]) -> Iterable[str]:
        """Return why the engine cannot spread these models of one run as the options ask."""
        return ()

    def check_arguments(self, arguments: TrainingArguments) -> None:
        """Refuse what the engine's library would refuse only after the weights have loaded."""

    def add_gradients_in(self, dtype: torch.dtype) -> None:
        """Choose the type in which gradients add up over micro-batches and ranks. It matters only under `bf16`."""

    def changing(self, weights: Iterable[Tensor]) -> AbstractContextManager[None]:
        """Make these weights of a newly loaded model whole, so that they can be read or changed."""
        return nullcontext()

    def gather_once_a_pass(self, modules: Iterable[nn.Module]) -> None:
        """Keep these modules' weights whole while they run a tile at a time."""

    def take_over(self, model: Model) -> None:
        """Make the model ready for wrapping. All ranks call this together."""

    # Wrapping. All ranks call these together.

    def prepare_for_training(
        self, model: Model, arguments: TrainingArguments, new_optimizer: Callable[[], Optimizer], total_steps: int
    ) -> PreparedModel:
        accelerator = make_accelerator(arguments)
        _move_to_device(model, arguments.device)
        wrapped, optimizer = accelerator.prepare(model, new_optimizer())
        return PreparedModel(
            model=model,
            wrapped=wrapped,
            accelerator=accelerator,
            arguments=arguments,
            optimizer=optimizer,
            scheduler=make_scheduler(optimizer, arguments, total_steps),
        )

    def prepare_for_evaluation(self, model: Model, arguments: TrainingArguments) -> PreparedModel:
        accelerator = make_accelerator(arguments)
        _move_to_device(model, arguments.device)
        wrapped = accelerator.prepare_model(model, evaluation_mode=True)
        return PreparedModel(model=model, wrapped=wrapped, accelerator=accelerator, arguments=arguments)

    # A second model.

    def loading_whole(self, arguments: TrainingArguments) -> AbstractContextManager[None]:
        """Surround the loading of a second model that the engine must not shard."""
        return nullcontext()

    def shard_frozen(self, model: Model, world: World) -> nn.Module:
        """Shard a second model that is only evaluated and was loaded like the first. Return the module to call."""
        _move_to_device(model, world.device)
        return model

    def release(self, frozen: nn.Module) -> None:
        """Free what `shard_frozen` returned."""

    # Reading and writing the weights.

    def local_part(self, weight: Tensor) -> Tensor:
        return weight

    def whole_shape(self, weight: Tensor) -> torch.Size:
        return weight.shape

    def weights_to_save(self, model: nn.Module) -> dict[str, Tensor]:
        """Return the model's own tensors, without the frozen base of an adapter."""
        weights = model.state_dict(keep_vars=True)
        if not isinstance(model, PeftModel):
            return weights
        buffers = dict(model.named_buffers(remove_duplicate=False))
        return {name: weight for name, weight in weights.items() if weight.requires_grad or name in buffers}

    def between_passes(self, prepared: PreparedModel) -> AbstractContextManager[None]:
        """Surround any use of `gathered`, `gathered_lazily` and `fill`."""
        return nullcontext()

    def gathered(self, weight: Tensor) -> AbstractContextManager[Tensor]:
        """Give every rank the whole weight. All ranks enter together."""
        return nullcontext(weight)

    def gathered_lazily(self, weight: Tensor, *, keeps: bool) -> LazyTensor:
        """Return the whole weight as a lazy tensor. All ranks must read the same parts of it, in the same order.

        A rank that `keeps` them gets them in host memory, and the others on the meta device.
        """

        @cache
        def whole() -> Tensor:
            with self.gathered(weight) as gathered:
                return gathered.detach().to("cpu" if keeps else "meta", copy=True)

        return LazyTensor(self.whole_shape(weight), weight.dtype, lambda box: whole()[box])

    def fill(self, weights: dict[str, Tensor], values: dict[str, Tensor], world: World) -> None:
        """Set weights to the whole values that the first rank has, and empty `values`. All ranks call this together."""
        for name in world.broadcast(list(values)):
            self._assign(weights[name], values.pop(name, None), world)

    def _assign(self, weight: Tensor, value: Tensor | None, world: World) -> None:
        weight.detach().copy_(from_first_rank(value, weight.shape, weight.dtype, world))

    # Checkpoints.

    def save_state(self, prepared: PreparedModel, checkpoint: Path, world: World) -> None:
        """Write the optimizer's state, and whatever else `load_state` reads. A failed write leaves no rank waiting."""
        if prepared.arguments.should_save:
            torch.save(prepared.optimizer.state_dict(), checkpoint / _OPTIMIZER_FILE)

    def prepare_to_load(self, arguments: TrainingArguments, checkpoint: Path, world: World) -> None:
        """Fit the engine's settings to a checkpoint. Called before the model is wrapped."""

    def load_state(self, prepared: PreparedModel, checkpoint: Path, world: World) -> None:
        # Straight onto the device, or each rank would hold a copy in host memory.
        device = world.device if world.size > 1 else "cpu"
        prepared.optimizer.load_state_dict(torch.load(checkpoint / _OPTIMIZER_FILE, device, weights_only=True))

    def resizing_problem(self, checkpoint: Path, *, is_folder_shared: bool) -> str:
        """Return why a checkpoint cannot be resumed on another number of ranks, or nothing."""
        return ""

    def make_loadable_alone(self, checkpoint: Path, world_size: int) -> None:
        """Complete one machine's part of a checkpoint, where the machines share no folder."""


def from_first_rank(value: Tensor | None, shape: torch.Size, dtype: torch.dtype, world: World) -> Tensor:
    """Return the first rank's value on this rank's device. All ranks call this together."""
    whole = torch.empty(shape, dtype=dtype, device=world.device)
    if value is not None:
        whole.copy_(value.detach())
    if world.size > 1:
        dist.broadcast(whole, 0)
    return whole


def _move_to_device(model: Model, device: torch.device) -> None:
    """A model that bitsandbytes has quantised was placed as it loaded, and cannot move."""
    is_quantised = getattr(model, "quantization_method", None) == "bitsandbytes"
    if not is_quantised and getattr(model, "hf_device_map", None) is None:
        model.to(device)
