"""What hyper-connections hold and move, and the n-gram embeddings that some layers add to their streams.

A connection reads the residual streams before a mixer or an MLP. The layer's own code then writes the result back.
"""

from typing import NamedTuple

from llamafactory_sp.models.fused.hyper_connections import ConnectionKind
from llamafactory_sp.training.estimate.job import FLOAT32_BYTES, Job
from llamafactory_sp.training.estimate.layers import Connection, Layer, NgramEmbedding
from llamafactory_sp.training.estimate.load import Load
from llamafactory_sp.training.estimate.tensor_sizes import TensorSizes


class _Traffic(NamedTuple):
    """The bytes that a connection and its writing back move for each value of 16-bit streams, on the traced card."""

    forward: int
    backward: int


_FUSED_TRAFFIC = {
    ConnectionKind.GATED: _Traffic(22, 48),
    ConnectionKind.INDEPENDENT: _Traffic(44, 72),
    ConnectionKind.EXCHANGING: _Traffic(20, 48),
}
_STOCK_TRAFFIC = _Traffic(40, 100)
"""What stock code moves on top of that."""
_NGRAM_TRAFFIC = _Traffic(100, 200)


def layer_traffic(job: Job, layer: Layer, *, forwards: int, backwards: int) -> float:
    """Return the bytes that the work on the streams moves for each token, in this many passes of a layer."""
    parts = [_NGRAM_TRAFFIC] if layer.ngrams else []
    if layer.connection:
        parts += 2 * [_FUSED_TRAFFIC[layer.connection.kind]]
        if not job.is_fused:
            parts += 2 * [_STOCK_TRAFFIC]
    return job.model.stream_width * sum(forwards * part.forward + backwards * part.backward for part in parts)


class StreamBytes:
    """The memory of the work on the residual streams, in bytes for the whole shard."""

    def __init__(self, job: Job, load: Load, sizes: TensorSizes) -> None:
        self._job = job
        self._sizes = sizes
        self._tokens = load.tokens
        self._values = load.tokens * job.model.stream_width

    def saved_by_reading(self, connection: Connection | None) -> float:
        """Return what a connection saves, with the streams that it reads."""
        if connection is None:
            return 0
        sizes = self._sizes
        if connection.kind is ConnectionKind.GATED:
            # The norm's input, its result, and the gates.
            saved = self._saved_by_norm(is_trained=connection.is_trained) + self._values * sizes.compute
            saved += self._tokens * sizes.saved_inputs(connection.projections)
            needs_result = any(projection.needs_input for projection in connection.projections)
            is_result_counted = needs_result and not sizes.casts_residual
            return saved if is_result_counted else saved + sizes.streams
        size = sizes.residual
        if not self._job.is_fused and sizes.residual != FLOAT32_BYTES:
            size += FLOAT32_BYTES
        if connection.kind is ConnectionKind.EXCHANGING:
            if connection.is_trained and not self._job.is_fused:  # the normalised streams
                size += sizes.compute if self._job.has_autocast else FLOAT32_BYTES
            if sizes.casts_residual:  # the input of the exchange
                size += sizes.compute
        return self._values * size

    def saved_by_writing(self, connection: Connection | None) -> float:
        """Return the bytes of the mixer's or the MLP's result, which the gradient of its weights needs."""
        if connection is None:
            return 0
        size = FLOAT32_BYTES if connection.kind is ConnectionKind.INDEPENDENT else self._sizes.compute
        return self._tokens * self._job.model.hidden * size

    def in_writing(self, connection: Connection) -> float:
        """Return what writing back holds in either pass: two products and their sum, or their gradients."""
        streams = self._sizes.streams
        if connection.kind is ConnectionKind.INDEPENDENT:  # it writes in float32
            return 3 * self._values * FLOAT32_BYTES + streams
        return 4 * streams if connection.kind is ConnectionKind.EXCHANGING else 3 * streams

    def in_reading_backward(self) -> float:
        """Return the two gradients that meet before a norm of all streams, and what its own backward pass takes."""
        return 2 * self._sizes.streams + self._sizes.norm_backward * self._job.model.streams

    def saved_by_ngrams(self, ngrams: NgramEmbedding | None) -> float:
        if ngrams is None:
            return 0
        # The inputs and the results of two norms, and the inputs of the third and of the last activation.
        saved: float = 4 * self._values * self._sizes.compute + 2 * self._sizes.streams
        if not self._job.is_fused:
            saved += 3 * (self._saved_by_norm(is_trained=ngrams.is_trained) - self._values * self._sizes.compute)
        if ngrams.is_trained:  # the convolution's input, for each tap
            saved += ngrams.taps * self._sizes.streams
        return saved + self._sizes.hidden_state + self._tokens * self._sizes.saved_inputs(ngrams.projections)

    def in_ngrams(self, ngrams: NgramEmbedding) -> float:
        """Return what their convolution holds in either pass: its input for each tap, and three sums in float32."""
        return ngrams.taps * self._sizes.streams + 3 * self._values * FLOAT32_BYTES

    def _saved_by_norm(self, *, is_trained: bool) -> float:
        # This stock norm multiplies by its weight in float32.
        size = self._sizes.residual if self._job.is_fused else FLOAT32_BYTES
        return self._tokens * self._sizes.saved_by_norm(self._job.model.stream_width, size, is_trained=is_trained)
