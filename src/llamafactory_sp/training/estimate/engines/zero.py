"""What DeepSpeed holds and sends under ZeRO stages 0 to 2."""

from llamafactory_sp.training.engines.deepspeed import ZeroTraits
from llamafactory_sp.training.estimate.engines.ddp import EngineModel, Position, Traffic
from llamafactory_sp.training.estimate.engines.optimizers import state_bytes
from llamafactory_sp.training.estimate.job import FLOAT32_BYTES, Job
from llamafactory_sp.training.estimate.usage import Usage

FLOAT64_BYTES = 8
"""DeepSpeed takes a gradient's norm on a float64 copy, one tensor at a time."""
_BF16_OPTIMIZER_BUCKET = 5e8  # values, whatever the DeepSpeed config says


class ZeroModel(EngineModel, ZeroTraits):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert job.deepspeed
        ZeroTraits.__init__(self, job.deepspeed)
        if self.own_optimizer:
            self._optimizer = self.own_optimizer.lower()
        self._config = job.deepspeed["zero_optimization"]
        self._stage = self._config["stage"]
        self.steps_on_host = self._offloads("offload_optimizer")
        self._bucket_values = self._setting("reduce_bucket_size", 5e8, automatic=job.model.hidden**2)

        self._partition_values: float = self._weights.trained
        """The number of weights that one rank's optimizer steps."""
        self._accumulate_bytes = self._types.compute
        """The bytes of one gradient value as it is accumulated."""
        if self._stage > 0:
            self._partition_values /= self._ranks
            accumulate_dtype = job.deepspeed.get("data_types", {}).get("grad_accum_dtype")
            self._accumulate_bytes = _dtype_bytes(accumulate_dtype, default=self._reduce_bytes)
        self._reduce_bytes = _dtype_bytes(job.deepspeed.get("communication_data_type"), default=self._reduce_bytes)

    def at_start(self) -> Usage:
        return Usage()  # a step takes more

    def persistent(self) -> Usage:
        usage = Usage(weights=self._loaded_bytes())
        if self.steps_on_host:
            return usage.plus(Usage(gradients=self._staging_bytes))
        if self._uses_bf16_optimizer:
            usage = usage.plus(Usage(gradients=self._weights.trained * FLOAT32_BYTES))
        return usage.plus(self._optimizer_partition())

    def on_host(self) -> Usage:
        if not self.steps_on_host:
            return Usage()
        updated_weights = self._partition_values * self._types.compute if self._stage < 3 else 0
        gradients = self._partition_values * FLOAT32_BYTES + self._staging_bytes
        return self._optimizer_partition().plus(Usage(weights=updated_weights, gradients=gradients))

    def while_computing(self, position: Position) -> Usage:
        size = self._types.compute
        if self._stage < 2:
            return Usage(gradients=self._with_gradients(position).trained * size)
        buckets = 2 if self._config.get("overlap_comm") else 1
        accumulated = self._accumulator_bytes()
        if not self._accumulates and not self.steps_on_host:  # they are allocated as the gradients arrive
            arrived = position.done.trained
            if position.done.total > 0:
                arrived += position.current.trained
            accumulated = min(accumulated, arrived * self._accumulate_bytes)
        return Usage(gradients=(buckets * self._bucket_values + self._waiting_values(position)) * size + accumulated)

    def gradient_bytes(self, position: Position, values: int) -> float:
        if self._stage > 1 or self._accumulates:  # each tensor is freed before the next is computed
            values = min(values, position.current.largest_trained)
        return values * self._types.compute

    def while_reducing(self, position: Position) -> Usage:
        computing = self.while_computing(position)
        if self._stage < 2:
            return computing.plus(Usage(gradients=self.gradient_bytes(position, position.current.trained)))
        largest = position.current.largest_trained
        cast_bucket = 0.0
        if self._reduce_bytes != self._types.compute:
            cast_bucket = max(largest, min(self._bucket_values, self._weights.trained)) * self._reduce_bytes
        # The norm is taken before a gradient leaves for the host, unless it is first accumulated on the card.
        takes_norm = self.steps_on_host and not self._accumulator_bytes()
        for_norm = FLOAT64_BYTES * largest if takes_norm else 0
        return computing.plus(Usage(gradients=max(cast_bucket, for_norm)))

    def while_stepping(self) -> Usage:
        size = self._types.compute
        weights = self._weights
        partition = self._partition_values
        held = weights.trained * size if self._stage < 2 else self._accumulator_bytes()
        for_norm = FLOAT64_BYTES * min(weights.largest_trained, partition)
        if self.steps_on_host:
            takes_norm = self._stage > 1 and held > 0
            return Usage(gradients=held + for_norm if takes_norm else held)
        if self._uses_bf16_optimizer:
            upcast_values = max(min(_BF16_OPTIMIZER_BUCKET, weights.trained), weights.largest_trained)
            return Usage(gradients=held + upcast_values * FLOAT32_BYTES)
        flattened = self._flattened_bytes(partition) if self._accumulate_bytes == size else 0
        temporaries = self._optimizer_temporaries(partition, largest_tensor=partition)
        return Usage(gradients=held + max(flattened, for_norm), optimizer=temporaries * FLOAT32_BYTES)

    def traffic(self) -> Traffic:
        """Gradients are all-reduced, though a rank keeps only its partition."""
        size = self._types.compute
        reduced = 2 * self._remote_share * self._weights.trained * self._reduce_bytes
        gathered = self._remote_share * self._weights.trained * size if self._stage > 0 else 0
        if self._stage < 2:
            traffic = Traffic(each_step=reduced + gathered)
        elif self._config.get("overlap_comm"):
            traffic = Traffic(overlapped=reduced, each_step=gathered)
        else:
            traffic = Traffic(blocking=reduced, each_step=gathered)
        if not self.steps_on_host:
            return traffic
        partition = self._partition_values
        return traffic._replace(host_each_pass=partition * FLOAT32_BYTES, host_each_step=partition * size)

    @property
    def _uses_bf16_optimizer(self) -> bool:
        """Whether ZeRO-1 accumulates in float32, for which DeepSpeed keeps a float32 copy of all gradients."""
        return self._stage == 1 and self._accumulate_bytes != self._types.compute and not self.steps_on_host

    @property
    def _staging_bytes(self) -> float:
        """The size of the buffer, one on the card and one on the host, through which gradients are offloaded."""
        return self._weights.largest_trained * self._types.compute if self._stage < 3 else 0

    def _optimizer_partition(self) -> Usage:
        bytes_per_value = state_bytes(self._optimizer, FLOAT32_BYTES)
        has_master_weights = self._stage in (1, 2) or self._types.compute != FLOAT32_BYTES or self.steps_on_host
        if has_master_weights:
            bytes_per_value += FLOAT32_BYTES
        return Usage(optimizer=self._partition_values * bytes_per_value)

    def _accumulator_bytes(self) -> float:
        """Return the bytes on the card in which a rank accumulates its partition of the gradients."""
        if self.steps_on_host and self._accumulate_bytes == self._types.compute:
            return 0
        return self._partition_values * self._accumulate_bytes

    def _flattened_bytes(self, values: float) -> float:
        """Return the bytes of accumulated gradients that are flattened into one tensor, and upcast if need be."""
        if self._accumulate_bytes == FLOAT32_BYTES:
            return values * FLOAT32_BYTES
        return values * (self._accumulate_bytes + FLOAT32_BYTES)

    def _waiting_values(self, position: Position) -> int:
        """Return the size of a gradient that is larger than the bucket, and so waits for the next gradient."""
        last_part = position.done if position.done is self._job.model.head else position.current
        return min(last_part.largest_trained, position.done.trained)

    def _offloads(self, block: str) -> bool:
        settings = self._config.get(block) or {}
        return settings.get("device", "none") != "none"

    def _setting(self, key: str, default: float, automatic: float | None = None) -> float:
        """Read a number from the config. `automatic` is the value that transformers gives to "auto"."""
        value = self._config.get(key, default)
        if value == "auto":
            return automatic or default
        return float(value)


def _dtype_bytes(name: str | None, default: int) -> int:
    if name is None:
        return default
    return FLOAT32_BYTES if name == "fp32" else 2
