"""The sizes that the estimates of a layer's parts have in common."""

from collections.abc import Sequence
from typing import NamedTuple

from llamafactory_sp.training.estimate.job import FLOAT32_BYTES, Job
from llamafactory_sp.training.estimate.layers import Projection
from llamafactory_sp.training.estimate.load import Load
from llamafactory_sp.training.estimate.usage import Usage


class Moment(NamedTuple):
    """A point in a layer's backward pass at which a peak can lie."""

    name: str
    usage: Usage
    gradients: int = 0
    """How many values of the layer's weights have their gradient by then. The engine decides what those take."""

    def plus(self, *others: Usage) -> "Moment":
        return self._replace(usage=self.usage.plus(*others))


class TensorSizes:
    """Sizes in bytes that depend on the run's dtypes and on whether its layers are fused."""

    def __init__(self, job: Job, load: Load) -> None:
        self._job = job
        types = job.types
        self.compute = types.compute
        """The bytes of one value in a matrix product."""
        self.residual = types.compute
        """The bytes of one value in the residual stream. Under autocast it keeps the embedding's dtype."""
        if types.has_autocast_copies:
            embedding = job.model.embedding
            self.residual = types.trained if embedding.trained >= embedding.frozen else types.frozen
        if job.uses_gpu and job.has_autocast and any(layer.ngrams for layer in job.model.layers):
            self.residual = FLOAT32_BYTES  # CUDA's autocast sums their gate in float32, and the streams follow it
        self.mask = 1 if job.uses_gpu else FLOAT32_BYTES
        """The bytes of one value in a dropout mask."""
        self.casts_residual = self.residual != self.compute
        self.saves_weight_copies = types.has_autocast_copies and not job.is_fused

        values = load.tokens * job.model.hidden
        self.hidden_state = values * self.residual
        """The bytes of one residual stream for the whole shard."""
        self.streams = job.model.streams * self.hidden_state
        """The bytes of all that one layer hands the next."""
        self.norm_backward = values * (2 * self.residual if job.is_fused else 4 * FLOAT32_BYTES)
        """What the backward pass of a norm allocates for the whole shard."""

    def saved_by_norm(self, width: int, size: int, *, is_trained: bool) -> float:
        """Return what a norm saves for each token. `size` is the bytes of one value of its input."""
        if self._job.is_fused:
            return width * size
        # A stock norm saves its input in float32, and the normalised values too if its weight is trained.
        return width * (FLOAT32_BYTES + size if is_trained else FLOAT32_BYTES)

    def saved_inputs(self, projections: Sequence[Projection], *, is_last_saved: bool = False) -> float:
        """Return what projections save for each token. Under `is_last_saved` the last one's input is held anyway."""
        values = 0
        mask_values = 0
        shared_inputs = set()  # projections that take the same tensor save it once
        for projection in projections:
            if not projection.needs_input:
                continue
            values += projection.rank
            if self._has_own_copy(projection):
                values += projection.inputs
            elif not (projection.is_last and is_last_saved):
                shared_inputs.add((projection.inputs, projection.is_last))
            if projection.has_dropout:
                mask_values += projection.inputs
        values += sum(width for width, _ in shared_inputs)
        return values * self.compute + mask_values * self.mask

    def _has_own_copy(self, projection: Projection) -> bool:
        """Autocast casts the input anew for each stock product, and PEFT upcasts it for an adapter first."""
        is_cast = projection.rank > 0 or (self.casts_residual and not projection.is_last)
        return projection.has_dropout or (is_cast and self.saves_weight_copies)
