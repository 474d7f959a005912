"""What a layer with indexed attention holds, as attention/indexed/ allocates it."""

from collections.abc import Iterator

from llamafactory_sp.attention.indexed.attending import TILE_TOKENS
from llamafactory_sp.attention.indexed.picking import CPU_TILE_SCORES, GPU_TILE_SCORES
from llamafactory_sp.attention.indexed.plain import CPU_TILE_VALUES, GPU_TILE_VALUES
from llamafactory_sp.training.estimate.job import FLOAT32_BYTES, Job
from llamafactory_sp.training.estimate.layers import Attention, Indexing
from llamafactory_sp.training.estimate.load import Load
from llamafactory_sp.training.estimate.tensor_sizes import TensorSizes
from llamafactory_sp.training.estimate.usage import Usage

_PICK_BYTES = 4
_ROW_LOOKUP_BYTES = 12
"""Turning a pick's position into a row takes the number of its run, in 64 bits, and that run's offset."""
_PLAIN_TEMPORARIES = 4
"""The plain kernel's backward pass holds about this many tensors of a tile's picked rows."""


class IndexedBytes:
    """The memory of one indexed layer, in bytes for the whole shard."""

    def __init__(self, job: Job, load: Load, sizes: TensorSizes, attention: Attention, indexing: Indexing) -> None:
        self._job = job
        self._load = load
        self._compute = sizes.compute
        self._attention = attention
        self._spec = indexing.spec
        self._column = load.tokens * sizes.compute
        self._expansion_values = indexing.folded.inputs * indexing.folded.outputs if indexing.folded else 0
        self._trains_expansion = bool(indexing.folded and indexing.folded.needs_input)
        self._row_width = indexing.spec.heads.token_width

    def picks(self) -> float:
        """Return the bytes of the picks that this layer adds. One without an indexer shares those of another."""
        return self._load.tokens * self._spec.rule.most_picks * _PICK_BYTES if self._spec.has_indexer else 0

    def saved(self) -> float:
        """Return what attention saves for the backward pass, with the input of the projection after it."""
        attention = self._attention
        width = attention.query_width + self._row_width + attention.output_width
        if self._spec.heads.is_latent:  # the output before the expansion
            width += attention.heads * self._spec.heads.shape.value_dim
        log_sum_exp = self._load.tokens * attention.heads * FLOAT32_BYTES
        return self._column * width + log_sum_exp + self.picks() + self._expansion_values * self._compute

    def in_forward(self) -> float:
        """Return the peak of a forward pass that saves nothing: while it picks, or while it attends."""
        spec = self._spec
        queries = 2 * self._column * self._attention.query_width  # before and after their rotation
        attending = self.saved() + queries / 2 + self._table() + self._tile(copies=1)
        if not spec.has_indexer:
            return attending
        index = (self._load.tokens * spec.num_index_heads + self._load.table_rows) * spec.index_dim * self._compute
        most_scores = GPU_TILE_SCORES if self._job.uses_gpu else CPU_TILE_SCORES
        scores = FLOAT32_BYTES * min(most_scores, self._load.tokens * self._load.longest_chain)
        lookup = self.picks() * _ROW_LOOKUP_BYTES / _PICK_BYTES
        return max(attending, queries + index + self.picks() + scores + lookup)

    def backward(self) -> Iterator[Usage]:
        """Yield the usage at each point of the backward pass at which its peak can lie, beside what was saved."""
        grad_query = self._column * self._attention.query_width
        grad_expansion = self._expansion_values * FLOAT32_BYTES if self._trains_expansion else 0
        # Only the projection after it had saved the expanded output.
        freed = self._column * self._attention.output_width if self._spec.heads.is_latent else 0
        gradients = Usage(activations=grad_query + grad_expansion - freed)
        grad_table = self._load.table_rows * self._row_width * FLOAT32_BYTES
        in_tile = self._tile(copies=2) + self._plain_temporaries()
        # cuDNN's backward pass has a gradient of its own for the whole table, in float32 and in 16 bits.
        may_use_cudnn = self._job.uses_gpu and self._spec.heads.is_latent
        workspace = grad_table * (1 + self._compute / FLOAT32_BYTES) if may_use_cudnn else 0
        yield gradients.plus(Usage(ring=self._table() + grad_table, activations=in_tile, workspace=workspace))
        if self._load.is_split:  # the table's gradient is copied into the order of the ranks
            yield gradients.plus(Usage(ring=2 * grad_table))

    def _table(self) -> float:
        """Return the bytes of the gathered rows. Without split samples, the shard's own rows serve."""
        return self._load.table_rows * self._row_width * self._compute if self._load.is_split else 0

    def _tile(self, copies: int) -> float:
        """Return the bytes of a tile's folded queries or their gradient, and of its output or that one's gradient."""
        shape = self._spec.heads.shape
        width = shape.num_heads * (copies * shape.key_dim + shape.value_dim)
        return min(self._load.tokens, TILE_TOKENS) * width * self._compute

    def _plain_temporaries(self) -> float:
        if not self._job.uses_gpu:
            return _PLAIN_TEMPORARIES * CPU_TILE_VALUES * FLOAT32_BYTES
        is_plain = self._job.options.model.flash_attn == "disabled"
        return _PLAIN_TEMPORARIES * GPU_TILE_VALUES * FLOAT32_BYTES if is_plain else 0
