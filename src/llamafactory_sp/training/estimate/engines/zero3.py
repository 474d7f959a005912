"""What DeepSpeed holds and sends under ZeRO stage 3, which shards the weights too."""

from llamafactory_sp.training.estimate.engines.ddp import Position, Traffic
from llamafactory_sp.training.estimate.engines.zero import FLOAT64_BYTES, ZeroModel
from llamafactory_sp.training.estimate.job import FLOAT32_BYTES
from llamafactory_sp.training.estimate.usage import Usage
from llamafactory_sp.training.estimate.weights import Weights

_NORM_CHUNK_VALUES = 2.5e8


class Zero3Model(ZeroModel):
    shards_weights = True
    gathers_by_module = True

    def loading_bytes(self) -> float:
        """Each weight goes from the mapped file to the cards' partitions."""
        return 0

    def persistent(self) -> Usage:
        usage = Usage(gradients=self._bucket_values * self._reduce_bytes)
        if not self._offloads("offload_param"):
            usage = usage.plus(self._weight_partition())
        if not self.steps_on_host:
            usage = usage.plus(self._optimizer_partition(), self._gradient_partition())
        return usage

    def on_host(self) -> Usage:
        usage = super().on_host()
        if self._offloads("offload_param"):
            usage = usage.plus(self._weight_partition())
        if self.steps_on_host:
            usage = usage.plus(self._gradient_partition())
        return usage

    def in_frozen_pass(self) -> tuple[Usage, Usage]:
        """Nothing is kept for a backward pass, but the prefetcher runs ahead until it meets its limit."""
        model = self._job.model
        live_limit = self._setting("stage3_max_live_parameters", 1e9)
        in_layers = min(max(live_limit, model.head.total), self._weights.total - model.embedding.total)
        size = self._types.compute
        return Usage(weights=in_layers * size), Usage(weights=model.head.total * size)

    def while_computing(self, position: Position) -> Usage:
        size = self._types.compute
        return Usage(weights=self._gathered_values(position) * size, gradients=self._waiting_values(position) * size)

    def in_last_forward(self) -> Usage:
        """The head is prefetched in one buffer with the last adapter, and is copied out of it when that is needed."""
        model = self._job.model
        gathered = self._gathered_values(Position(model.head, following=Weights(), done=Weights()))
        if any(projection.rank for projection in model.layers[-1].mlp):
            gathered += model.head.total
        return Usage(weights=gathered * self._types.compute)

    def while_reducing(self, position: Position) -> Usage:
        size = self._types.compute
        largest = position.current.largest_trained
        bucket = min(self._bucket_values, self._weights.trained)
        copies = 0
        if self._reduce_bytes != size:  # the bucket is cast
            copies += 1
        if largest < bucket:  # its gradients are joined into one tensor
            copies += 1
        if not self._job.uses_gpu:  # gloo copies it again
            copies += 1
        buffers = copies * max(largest, bucket) * self._reduce_bytes
        if self.steps_on_host:  # a rank's partition is copied back from the host, and its norm is taken
            partition = largest / self._ranks
            buffers += partition * self._accumulate_bytes + FLOAT64_BYTES * min(partition, _NORM_CHUNK_VALUES)
        return self.while_computing(position)._replace(gradients=largest * size + buffers)

    def while_stepping(self) -> Usage:
        if self.steps_on_host:
            return Usage()
        sub_group = min(self._partition_values, self._setting("sub_group_size", 1e9))
        temporaries = self._optimizer_temporaries(sub_group, largest_tensor=sub_group)
        return Usage(gradients=self._flattened_bytes(sub_group), optimizer=temporaries * FLOAT32_BYTES)

    def traffic(self) -> Traffic:
        gathered = 2 * self._weights.total * self._types.compute  # for the forward and for the backward pass
        sent = self._remote_share * (gathered + self._weights.trained * self._reduce_bytes)
        copied = 0.0
        if self._offloads("offload_param"):
            copied += gathered / self._ranks
        if self.steps_on_host:
            copied += self._partition_values * FLOAT32_BYTES
        return Traffic(overlapped=sent, host_each_pass=copied)

    def _weight_partition(self) -> Usage:
        return Usage(weights=self._loaded_bytes() / self._ranks)

    def _gradient_partition(self) -> Usage:
        return Usage(gradients=self._partition_values * self._accumulate_bytes)

    def _gathered_values(self, position: Position) -> float:
        """Return the number of weights that are whole on a card, or on their way to it."""
        model = self._job.model
        current = position.current
        reuse_distance = self._setting("stage3_max_reuse_distance", 1e9)
        prefetched = self._setting("stage3_prefetch_bucket_size", 5e7, automatic=0.9 * model.hidden**2)
        in_layers = sum(layer.weights.total for layer in model.layers)
        if current is model.head:  # the last layers stay, as their recomputation comes within the reuse distance
            return min(max(reuse_distance, model.head.total + prefetched), model.head.total + in_layers)
        if current is model.embedding:
            return model.embedding.total

        # Each call of a module prefetches more than it uses up, so the prefetcher runs ahead until it meets its limit.
        live_limit = self._setting("stage3_max_live_parameters", 1e9) if prefetched else 0
        in_use = current.total if reuse_distance > current.total else current.largest
        remaining = in_layers - position.done.total
        if not model.is_tied:  # an untied head counts as done, but is no layer
            remaining += model.head.total
        remaining = max(remaining, current.total)
        gathered = min(max(live_limit, in_use + prefetched), remaining)
        if remaining < live_limit:  # the embedding is next, and is fetched however large it is
            gathered += model.embedding.trained
        if self._job.options.run.finetuning_type == "lora":  # an adapted layer is freed as soon as it has run
            gathered -= current.total
        return max(gathered, current.largest)
