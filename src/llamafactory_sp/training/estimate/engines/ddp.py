"""The interface of an engine's model, with DDP's figures as its defaults."""

from typing import NamedTuple

from llamafactory_sp.models.loading.dequantising import dequantised_format
from llamafactory_sp.training.engines.engine import Engine
from llamafactory_sp.training.estimate.engines.optimizers import state_bytes, temporary_values
from llamafactory_sp.training.estimate.job import FLOAT32_BYTES, Job
from llamafactory_sp.training.estimate.usage import Usage
from llamafactory_sp.training.estimate.weights import Weights

_BROADCAST_BYTES = 2 * 250 * 2**20  # DDP has two buckets in flight


class Traffic(NamedTuple):
    """The bytes that each rank sends, or copies to or from the host."""

    overlapped: float = 0
    """Sent for each micro-batch, while it is computed."""
    blocking: float = 0
    """Sent for each micro-batch, while its computation waits."""
    each_step: float = 0
    host_each_pass: float = 0
    host_each_step: float = 0
    for_experts: float = 0
    """Sent like `overlapped`, but among the ranks that hold the same experts."""
    between_replicas: float = 0
    """Sent in each step under hybrid sharding, most of it while the last micro-batch is computed."""

    def plus(self, other: "Traffic") -> "Traffic":
        return Traffic._make(map(sum, zip(self, other, strict=True)))


class Position(NamedTuple):
    """How far the backward pass has come, in terms of the weights of the model's parts."""

    current: Weights
    following: Weights
    """The part that runs next."""
    done: Weights
    """All parts that have finished their backward pass."""
    previous: Weights = Weights()
    """The part that ran last."""


class EngineModel(Engine):
    """Estimates for an engine, without starting it.

    `persistent` is held for the whole run. The methods for the moments of a step return what comes on top of that.
    """

    name = "DDP"
    steps_on_host = False

    def __init__(self, job: Job) -> None:
        trainer = job.options.trainer
        self._job = job
        self._types = job.types
        self._weights = job.model.weights
        self._ranks = job.replica_ranks
        self._accumulates = trainer.gradient_accumulation_steps > 1
        self._optimizer = str(getattr(trainer.optim, "value", trainer.optim)).lower()
        self._remote_share = (self._ranks - 1) / self._ranks
        """The share of a tensor that a rank sends in an all-gather or a reduce-scatter."""
        reduces_in_float32 = trainer.bf16 and job.options.run.gradient_dtype != "bfloat16"
        self._reduce_bytes = FLOAT32_BYTES if reduces_in_float32 else self._types.compute
        """The bytes of one gradient value as it is sent."""

    def at_start(self) -> Usage:
        """Return what is held while the first rank broadcasts its weights, before anything else is allocated."""
        weights = self._loaded_bytes()
        if self._ranks > 1:
            weights += min(weights, _BROADCAST_BYTES)
        return Usage(weights=weights)

    def persistent(self) -> Usage:
        """Return what stays on the card for the whole run."""
        buckets = self._weights.trained * self._types.trained if self._ranks > 1 else 0
        return Usage(weights=self._loaded_bytes(), gradients=buckets, optimizer=self._optimizer_state_bytes())

    def on_host(self) -> Usage:
        """Return what each rank keeps in host memory."""
        return Usage()

    def loading_bytes(self) -> float:
        """Return the bytes that loading takes on the fullest host. Here each rank loads the whole model."""
        return self._job.cluster.local_ranks * self._bytes_copied_on_loading()

    def frozen_model_bytes(self, weights: Weights) -> float:
        """Return a card's bytes for a second model, which is only evaluated."""
        whole = weights.total * self._types.compute
        return whole / self._ranks if self.shards_weights else whole

    def in_frozen_pass(self) -> tuple[Usage, Usage]:
        """Return what a model that is only evaluated has gathered: at most in its layers, and in its head."""
        return Usage(), Usage()

    def frozen_traffic(self) -> Traffic:
        """Return what each rank sends and copies for one pass of a model that is only evaluated."""
        if not self.shards_weights:
            return Traffic()
        size = self._job.expert_parallel_size
        common, own = self._weights.split(size)
        return Traffic(
            overlapped=self._remote_share * common.total * self._types.compute,
            for_experts=max(1 - size / self._ranks, 0) * own.total * self._types.compute,
            host_each_pass=self.on_host().weights,
        )

    def while_computing(self, position: Position) -> Usage:
        """Return what is held while the current part computes, without that part's own gradients."""
        return Usage(gradients=self._with_gradients(position).trained * self._types.trained)

    def before_last_forward(self) -> Usage:
        """Return what is held while the last layer's weights are made ready, if that takes memory."""
        return Usage()

    def in_last_forward(self) -> Usage:
        """Return what is held in the last layer's forward pass."""
        model = self._job.model
        return self.while_computing(Position(model.layers[-1].weights, following=model.head, done=Weights()))

    def in_head(self) -> Usage:
        """Return what is held in the head's forward pass."""
        return self.while_computing(Position(self._job.model.head, following=Weights(), done=Weights()))

    def in_tower(self, done: Weights) -> Usage:
        """Return what is held in a layer of the vision tower.

        `done` is empty for the forward pass. For the backward pass it holds the decoder's layers and the head.
        """
        if done.total:
            done = done._replace(trained=done.trained + self._job.model.embedding.trained)
        layer = self._tower_layer()
        return self.while_computing(Position(layer, following=layer, done=done))

    def gradient_bytes(self, position: Position, values: int) -> float:
        """Return the bytes that the current part's gradients take, once `values` of them are computed."""
        if self._accumulates:  # each tensor is added to the earlier gradient, and freed
            values = min(values, position.current.largest_trained)
        return values * self._types.trained

    def while_reducing(self, position: Position) -> Usage:
        """Return what is held once the current part has all its gradients."""
        gradients = self.gradient_bytes(position, position.current.trained)
        if self._types.has_autocast_copies:  # a gradient arrives in 16 bits, and is then upcast
            gradients += position.current.largest_trained * self._types.compute
        return self.while_computing(position).plus(Usage(gradients=gradients))

    def while_stepping(self) -> Usage:
        """Return what is held in the optimizer's step."""
        weights = self._weights
        temporaries = self._optimizer_temporaries(weights.trained, weights.largest_trained)
        return Usage(gradients=weights.trained * self._types.trained, optimizer=temporaries * self._types.trained)

    def traffic(self) -> Traffic:
        """Return what each rank sends. An all-reduce is a reduce-scatter and an all-gather."""
        return Traffic(each_step=2 * self._remote_share * self._weights.trained * self._types.trained)

    def _with_gradients(self, position: Position) -> Weights:
        """Return the weights that already have a gradient. Under accumulation, an earlier micro-batch gave all one."""
        return self._weights if self._accumulates else position.done

    def _tower_layer(self) -> Weights:
        tower = self._job.model.tower
        assert tower is not None
        depth = max(tower.depth, 1)
        return tower.layers._replace(trained=tower.layers.trained // depth, frozen=tower.layers.frozen // depth)

    def _loaded_bytes(self) -> float:
        """Return the bytes of the whole model, in the dtypes that it loads in."""
        model = self._job.model
        loaded: float = self._weights.trained * self._types.trained + self._weights.frozen * self._types.frozen
        if not self._job.deepspeed:  # which casts them all
            loaded += model.frozen_in_float32 * (FLOAT32_BYTES - self._types.frozen)
        if model.quantised_bytes:
            loaded -= model.quantisable * (self._types.frozen - model.quantised_bytes)
        return loaded

    def _bytes_copied_on_loading(self) -> float:
        """Return the host memory that one process needs to load the model.

        A weight that keeps its dtype and shape stays in the mapped file, whose pages the system can take back.
        """
        model = self._job.model
        types = self._types
        if model.quantised_bytes:  # these go straight to the card
            return 0
        if self._job.options.model.train_from_scratch or dequantised_format(model.config):
            return self._loaded_bytes()
        stored_bytes = getattr(model.config.dtype, "itemsize", None)
        if stored_bytes not in (None, types.frozen):
            return self._loaded_bytes()
        # Most checkpoints hold each expert apart, and transformers stacks them.
        experts = sum(layer.experts.weights.total for layer in model.layers if layer.experts)
        copied = experts * types.frozen
        if types.trained != types.frozen:
            copied += self._weights.trained * types.trained
        return copied

    def _optimizer_state_bytes(self) -> float:
        return self._weights.trained * state_bytes(self._optimizer, self._types.trained)

    def _optimizer_temporaries(self, values: float, largest_tensor: float) -> float:
        return temporary_values(self._optimizer, values, largest_tensor, on_gpu=self._job.uses_gpu)
