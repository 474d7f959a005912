"""What FSDP2 holds and sends."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from transformers import PreTrainedConfig

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.models.loading.boxes import PIECE_VALUES
from llamafactory_sp.training.estimate.engines.ddp import EngineModel, Position, Traffic
from llamafactory_sp.training.estimate.job import FLOAT32_BYTES, Job
from llamafactory_sp.training.estimate.usage import Usage
from llamafactory_sp.training.estimate.weights import Weights

_PIECES_HELD = 4
"""A piece is held as it was stored, as it is joined with others, scaled, and cast."""
_COPIES_WHILE_GROWING = 4
"""The grown embeddings, the new head, and the old head as it is read and as it is centred."""


class FsdpModel(EngineModel):
    name = "FSDP2"
    shards_weights = True
    shards_optimizer = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._replicas = job.options.sharding.dp_replicate_size
        self._expert_size = job.expert_parallel_size
        self._expert_shards = max(self._ranks // self._expert_size, 1)
        """The ranks of a replica that hold the same experts."""
        given = job.options.trainer.fsdp_config or {}
        if not isinstance(given, dict):
            given = read_json_object(Path(given).expanduser())
        config = {key.removeprefix("fsdp_"): value for key, value in given.items()}
        self.steps_on_host = bool(config.get("cpu_offload")) or "offload" in str(job.options.trainer.fsdp)
        self._reshards = str(config.get("reshard_after_forward")).lower() != "false"
        self.loads_slices = str(config.get("cpu_ram_efficient_loading")).lower() != "false"

    def loading_bytes(self) -> float:
        """Each rank reads its shards a piece at a time. What no file holds is made whole first."""
        if not self.loads_slices:
            return super().loading_bytes()
        local_ranks = self._job.cluster.local_ranks
        pieces = local_ranks * _PIECES_HELD * PIECE_VALUES * FLOAT32_BYTES
        return pieces + self._whole_on_first_rank() + (local_ranks - 1) * self._adapter_bytes()

    def at_start(self) -> Usage:
        """The shards are filled a piece at a time, while the host still holds what is whole."""
        weights = self._loaded_bytes() / self._ranks
        if not self._job.uses_gpu:
            weights += self._whole_on_first_rank()
        return Usage(weights=weights)

    def _whole_on_first_rank(self) -> float:
        model = self._job.model
        if not self.loads_slices or self._job.options.model.train_from_scratch:
            return self._loaded_bytes()
        whole = self._adapter_bytes()
        if model.vocabulary > model.config.get_text_config().vocab_size:
            whole += _COPIES_WHILE_GROWING * model.head_values * FLOAT32_BYTES
        return whole

    def _adapter_bytes(self) -> float:
        """Every rank makes the whole adapter before it is sharded."""
        if self._job.options.run.finetuning_type != "lora":
            return 0
        return self._weights.trained * self._types.trained

    def model_problems(self, configs: Sequence[PreTrainedConfig]) -> Iterator[str]:
        return self._job.expert_sharing.problems(self._expert_size, self._ranks)

    def persistent(self) -> Usage:
        return Usage() if self.steps_on_host else self._shards()

    def on_host(self) -> Usage:
        if not self.steps_on_host:
            return Usage()
        return self._shards().plus(self._gradient_shards(self._weights))

    def in_frozen_pass(self) -> tuple[Usage, Usage]:
        """All that lies outside the layers stays gathered. The buffer of a gather lives until the next has arrived."""
        model = self._job.model
        size = self._types.compute
        in_tower = model.tower.layers.total if model.tower else 0
        outside = self._weights.total - in_tower - sum(layer.weights.total for layer in model.layers)
        layer = max(layer.weights.on_one_rank(self._expert_size).total for layer in model.layers)
        if self._ranks == 1:
            return Usage(weights=(outside + layer) * size), Usage(weights=outside * size)
        return Usage(weights=(outside + 2 * layer) * size), Usage(weights=(outside + layer) * size)

    def while_computing(self, position: Position) -> Usage:
        """The next part is gathered meanwhile, and the previous part's gradients are still being reduced."""
        previous = position.previous.on_one_rank(self._expert_size)
        in_flight = previous.trained * self._reduce_bytes if self._job.cluster.ranks > 1 else 0
        gathered = self._gathered_values(position) * self._types.compute
        return self._gradient_shards_on_card(position).plus(Usage(weights=gathered, gradients=in_flight))

    def before_last_forward(self) -> Usage:
        """A layer is copied out of the buffer that it was gathered in, while the previous layer's buffer is alive."""
        if self._ranks == 1:
            return Usage()
        layers = [layer.weights for layer in self._job.model.layers[-2:]]
        copying = self.while_computing(Position(layers[-1], following=layers[-1], done=Weights()))
        return copying.plus(Usage(weights=self._prefetched_values(layers[0]) * self._types.compute))

    def in_last_forward(self) -> Usage:
        """Under expert parallelism a layer prefetches the next, while the buffer of its own last gather is alive."""
        in_last = super().in_last_forward()
        if self._expert_size == 1:
            return in_last
        layer = self._job.model.layers[-1].weights
        common, own = layer.split(self._expert_size)
        last_gathered = own if self._expert_shards > 1 else common
        in_previous = self.while_computing(Position(layer, following=layer, done=Weights()))
        in_previous = in_previous.plus(Usage(weights=last_gathered.total * self._types.compute))
        return max(in_last, in_previous, key=lambda usage: usage.total)

    def in_head(self) -> Usage:
        """In the forward pass, the buffer that a part was gathered in stays until the next part's has arrived."""
        model = self._job.model
        if self._ranks == 1:
            last_gathered = Weights()
        elif model.is_tied:  # a tied head is there already
            last_gathered = model.layers[-1].weights
        else:
            last_gathered = model.head
        return self.while_computing(Position(model.head, following=last_gathered, done=Weights()))

    def in_tower(self, done: Weights) -> Usage:
        """The embedding's input needs no gradient, so it is reduced and freed only when the backward pass ends."""
        model = self._job.model
        layer = self._tower_layer()
        if not done.total:
            return self.while_computing(Position(layer, following=layer, done=done))
        usage = self.while_computing(Position(layer, following=layer, done=done, previous=model.layers[0].weights))
        embedding = model.embedding.trained * self._types.compute
        return usage.plus(Usage(weights=0 if model.is_tied else embedding, gradients=embedding))

    def gradient_bytes(self, position: Position, values: int) -> float:
        return values * self._types.compute

    def while_reducing(self, position: Position) -> Usage:
        """The gradients are copied into one buffer, after the part's weights are freed. gloo copies that again."""
        common, own = position.current.split(self._expert_size)
        reducing = Usage(
            weights=self._prefetched_values(position.following) * self._types.compute,
            gradients=self._reducing_bytes(common, self._ranks) + self._reducing_bytes(own, self._expert_shards),
        )
        return self._gradient_shards_on_card(position).plus(reducing)

    def while_stepping(self) -> Usage:
        if self.steps_on_host:
            return Usage()
        return Usage._make(whole / self._ranks for whole in super().while_stepping())

    def traffic(self) -> Traffic:
        common, own = self._weights.split(self._expert_size)
        copied = 0.0
        if self.steps_on_host:  # the weights arrive for both passes, and the gradients leave
            copied = (2 * self._loaded_bytes() + self._weights.trained * self._types.trained) / self._ranks
        return Traffic(
            overlapped=self._sent_bytes(common, self._ranks),
            for_experts=self._sent_bytes(own, self._expert_shards),
            between_replicas=self._bytes_between_replicas(),
            host_each_pass=copied,
        )

    def _sent_bytes(self, weights: Weights, shards: int) -> float:
        """Return what a rank sends to gather the weights for one micro-batch, and to reduce their gradients."""
        gathers = 2 if self._reshards else 1
        gathered = gathers * weights.total * self._types.compute
        return (shards - 1) / shards * (gathered + weights.trained * self._reduce_bytes)

    def _bytes_between_replicas(self) -> float:
        """The layers' gradient shards are all-reduced once a step, and the others after each micro-batch."""
        job = self._job
        in_layers = sum(layer.weights.trained for layer in job.model.layers)
        values = in_layers + job.options.trainer.gradient_accumulation_steps * (self._weights.trained - in_layers)
        return 2 * (self._replicas - 1) / self._replicas * values / self._ranks * self._reduce_bytes

    def _reducing_bytes(self, weights: Weights, shards: int) -> float:
        in_reduce_scatter = self._reduce_bytes / shards
        if not self._job.uses_gpu:
            in_reduce_scatter += self._reduce_bytes
        # Beside the buffer lie first the gradients themselves, and then what the reduce-scatter allocates.
        return weights.trained * (self._reduce_bytes + max(self._types.compute, in_reduce_scatter))

    def _prefetched_values(self, weights: Weights) -> int:
        """Experts that are on one rank alone need no gathering, and are copied only when their layer starts."""
        common, own = weights.split(self._expert_size)
        return common.total if self._expert_shards == 1 else common.total + own.total

    def _gathered_values(self, position: Position) -> int:
        """Return the number of weights that are whole on a card, or on their way to it."""
        size = self._expert_size
        if not self._reshards:
            return self._weights.on_one_rank(size).total - position.done.on_one_rank(size).total
        model = self._job.model
        gathered = position.current.on_one_rank(size).total + self._prefetched_values(position.following)
        if model.is_tied and model.head not in (position.current, position.following):
            gathered += model.head.total
        if model.tower:  # these belong to the root module, which stays gathered
            gathered += model.tower.outside_layers
        return gathered

    def _shards(self) -> Usage:
        return Usage(weights=self._loaded_bytes() / self._ranks, optimizer=self._optimizer_state_bytes() / self._ranks)

    def _gradient_shards(self, weights: Weights) -> Usage:
        return Usage(gradients=weights.trained * self._types.trained / self._ranks)

    def _gradient_shards_on_card(self, position: Position) -> Usage:
        waits_for_replicas = self._replicas > 1 and self._accumulates  # the sum so far is not offloaded
        if self.steps_on_host and not waits_for_replicas:
            return Usage()
        return self._gradient_shards(self._with_gradients(position))
