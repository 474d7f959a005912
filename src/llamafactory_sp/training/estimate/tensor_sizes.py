"""The sizes that the estimates of a layer's parts have in common."""

from collections.abc import Sequence
from typing import NamedTuple

from llamafactory_sp.training.estimate.job import WIDE, Job
from llamafactory_sp.training.estimate.skeleton import Projection
from llamafactory_sp.training.estimate.usage import Usage
from llamafactory_sp.training.estimate.workload import Load


class Moment(NamedTuple):
    """A point in a layer's backward pass at which a peak can lie."""

    name: str
    usage: Usage
    gradients: int = 0
    """How many values of the layer's weights have their gradient by then. The engine decides what those take."""

    def plus(self, *others: Usage) -> "Moment":
        return self._replace(usage=self.usage.plus(*others))


class TensorSizes:
    def __init__(self, job: Job, load: Load) -> None:
        self._job = job
        types = job.types
        embedding = job.model.embedding
        embedding_size = types.trained if embedding.trained >= embedding.frozen else types.frozen
        self.compute = types.compute
        self.stream = embedding_size if types.has_autocast_copies else types.compute
        """These two are the bytes of one value: in products, and in the residual stream."""
        self.casts_stream = self.stream != self.compute
        self.saves_weight_copies = types.has_autocast_copies and not job.is_fused
        values = load.tokens * job.model.hidden
        self.hidden_state = values * self.stream
        self.norm_backward = values * (2 * self.stream if job.is_fused else 4 * WIDE)
        """These two are for all tokens. The second is what the backward pass of a norm allocates."""

    def norm(self, width: int, size: int, *, is_trained: bool) -> float:
        """Return what a norm saves for each token. `size` is that of its input's values."""
        return width * (size if self._job.is_fused else WIDE + size * is_trained)

    def inputs(self, projections: Sequence[Projection], *, is_last_saved: bool = False) -> float:
        """Return what projections save for each token. Under `is_last_saved` the last one's input is held anyway."""
        saving = [projection for projection in projections if projection.needs_input]
        own = sum(projection.inputs for projection in saving if self._has_own_copy(projection))
        shared = {(one.inputs, one.is_last) for one in saving if not self._has_own_copy(one)}
        values = own + sum(width for width, is_last in shared if not (is_last and is_last_saved))
        values += sum(projection.rank for projection in saving)
        masks = sum(projection.inputs for projection in saving if projection.has_dropout)
        return values * self.compute + masks * (1 if self._job.uses_gpu else WIDE)

    def _has_own_copy(self, projection: Projection) -> bool:
        """Autocast casts the input anew for each stock product, and PEFT upcasts it for an adapter first."""
        is_cast = projection.rank > 0 or (self.casts_stream and not projection.is_last)
        return projection.has_dropout or (is_cast and self.saves_weight_copies)
