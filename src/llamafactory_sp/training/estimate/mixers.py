"""What a layer's attention or recurrence holds."""

from collections.abc import Iterable, Iterator

from llamafactory_sp.attention.merge import MAX_PARTS
from llamafactory_sp.attention.recurrent.head_slices import PLAIN_ELEMENTS
from llamafactory_sp.attention.recurrent.runs import TILE_TOKENS
from llamafactory_sp.attention.recurrent.selection import Mixing, RecurrentSpec
from llamafactory_sp.attention.running_total import MAX_HELD_BYTES
from llamafactory_sp.training.estimate.job import WIDE, Job
from llamafactory_sp.training.estimate.skeleton import Attention, Layer
from llamafactory_sp.training.estimate.tensor_sizes import Moment, TensorSizes
from llamafactory_sp.training.estimate.usage import Usage
from llamafactory_sp.training.estimate.workload import Load


class MixerBytes:
    """All figures are bytes for the whole shard."""

    def __init__(self, job: Job, load: Load, sizes: TensorSizes) -> None:
        self._job = job
        self._load = load
        self._sizes = sizes
        self._column = load.tokens * sizes.compute
        """The bytes of one value for each token."""

    def attention_results(self, layer: Layer) -> float:
        """Return the bytes of its output and log-sum-exp."""
        if not (layer.attention and self._job.is_shardable):
            return 0
        return self._column * layer.attention.output_width + self._load.tokens * layer.attention.heads * WIDE

    def ring_values(self, layers: Iterable[Layer]) -> float:
        """Return the values of one ring buffer, which is as large as the widest of these layers has needed."""
        if self._job.ring_size == 1:
            return 0
        widths = (self._shared_width(layer.attention) for layer in layers if layer.attention)
        return self._load.ring_tokens * max(widths, default=0)

    def stored_keys(self, layers: Iterable[Layer]) -> float:
        """Return the bytes of the keys and values that these layers leave for later ones."""
        storing = [layer.attention for layer in layers if layer.attention and layer.attention.stores_kv]
        return self._column * sum(attention.key_width + attention.value_width for attention in storing)

    def saved(self, layer: Layer) -> float:
        tokens, sizes = self._load.tokens, self._sizes
        saved = tokens * sizes.inputs(layer.mixer, is_last_saved=layer.attention is not None)
        if attention := layer.attention:
            inputs = attention.query_width + attention.key_width + attention.value_width
            saved += self._column * (inputs + attention.output_width) + tokens * attention.heads * WIDE
            saved += tokens * sizes.norm(attention.normed_width, sizes.compute, is_trained=layer.trains_norms)
            saved += (
                tokens * sizes.norm(attention.value_width, sizes.compute, is_trained=False) * attention.norms_values
            )
            # An output gate saves the gate itself, its sigmoid and the gated output.
            saved += self._column * attention.output_width * 3 * attention.is_gated
            if not self._job.is_shardable:
                saved += self._stock_saved(attention)
        if layer.recurrence:
            saved += self._recurrence_saved(layer, layer.recurrence)
        return saved

    def backward(self, layer: Layer) -> Iterator[Moment]:
        """Yield what it holds beside what it saved."""
        if layer.recurrence and layer.recurrence.rule:
            yield Moment("recurrence", Usage(activations=self._recurrence_backward(layer.recurrence)))
        elif layer.attention and self._job.is_shardable:
            grad_output = Usage(activations=self._column * layer.attention.output_width)
            for usage in self._attention_backward(layer.attention):
                yield Moment("attention", usage.plus(grad_output))
        elif layer.attention:
            yield Moment("attention", Usage(activations=self._stock_temporaries(layer.attention)))

    def _shared_width(self, attention: Attention) -> int:
        """Return the width of keys and values together. Under Ulysses each rank that needs a KV head gets a copy."""
        return max(attention.kv_heads, self._job.ulysses_size) * (attention.head_dim + attention.value_dim)

    def _attention_backward(self, attention: Attention) -> Iterator[Usage]:
        job, load = self._job, self._load
        query = self._column * attention.query_width
        shared = self._column * self._shared_width(attention)
        upcast = WIDE / self._sizes.compute
        # The kernel for wide heads gives each query head its own keys and values, and so their gradients too.
        repeated = 0.0
        if job.repeats_kv_heads(attention):
            repeated = 2 * self._column * attention.heads * (attention.head_dim + attention.value_dim)
        traded = 0.0
        if job.ulysses_size > 1 and load.ring_tokens:
            traded = query + shared + 2 * self._column * attention.output_width
            # The queries' gradient goes back through a copy in the ranks' order, a buffer to send and one to receive.
            yield Usage(ring=traded + shared + 4 * query)

        def in_kernel(held: float, queries: float) -> Usage:
            """GPU kernels add the queries' gradient up in float32."""
            return Usage(ring=traded + held, workspace=queries * upcast * job.uses_gpu)

        yield in_kernel(query + shared + repeated, query)
        if job.uses_gpu and load.is_ragged:  # several calls share the diagonal, and their results are copied together
            yield Usage(ring=traded + 2 * (query + shared))
        steps = job.ring_steps(attention, load)
        if not steps:
            return
        # In a ring step the first rank has half its queries meet all keys, and the last all its queries half the keys.
        reach = min((attention.window or load.ring_tokens) / load.ring_tokens, 1) * load.ring_tokens / load.tokens
        for query_share, key_share in ((reach / 2, reach), (reach, reach / 2)):
            part = query_share * query
            parts = min(steps, MAX_PARTS + 1, -(-MAX_HELD_BYTES // part))
            held = shared + parts * part + key_share * shared
            is_upcast = parts < steps or parts * part >= MAX_HELD_BYTES
            yield in_kernel(query * (upcast if parts < steps else 1) + held + key_share * repeated, part)
            if (is_upcast or load.is_ragged) and upcast > 1:
                yield Usage(ring=traded + query * (1 + upcast) + held)

    def _stock_saved(self, attention: Attention) -> float:
        """Stock attention saves a mask over each sample, and without SDPA the probabilities of every head."""
        pairs = self._load.squared_lengths
        size = self._sizes.compute
        if not self._job.model.has_sdpa:
            return pairs * attention.heads * (WIDE + size * (size != WIDE))
        return pairs * size * bool(attention.window or attention.index_heads)

    def _stock_temporaries(self, attention: Attention) -> float:
        """Samples run one at a time, so the longest decides."""
        pairs = self._load.longest_chain**2
        gradients = self._column * (attention.query_width + attention.key_width + attention.value_width)
        scores = 0 if self._job.model.has_sdpa else 2 * pairs * attention.heads * WIDE
        # DeepSeek's indexer scores every pair, scales the scores and rectifies them, under autocast in 16 bits.
        index_size = self._sizes.compute if self._job.uses_autocast else WIDE
        return max(gradients + scores, 3 * pairs * attention.index_heads * index_size)

    def _recurrence_saved(self, layer: Layer, spec: RecurrentSpec) -> float:
        projected = sum(projection.outputs for projection in layer.mixer if not projection.is_last)
        values = spec.heads * spec.value_width
        keys = spec.groups * spec.key_width
        if not self._job.uses_gpu:
            # The projections, the convolution's input and output, and a gated norm that works in float32.
            gated_norm = self._load.tokens * values * (3 * WIDE + self._sizes.compute) if spec.rule else 0
            return self._column * 3 * projected + gated_norm
        if not spec.rule:  # the convolution's input and output
            return self._column * (projected + 2 * self._job.model.hidden)
        is_split = bool(self._load.ring_tokens)
        # The convolved queries, keys and values, and the gated norm's input.
        width = projected + 2 * keys + 2 * values
        if spec.rule == Mixing.DELTA_RULE:
            # Each tile's solved system. A split sample's values get more columns, and so has the output that is saved.
            width += spec.heads * TILE_TOKENS + is_split * (2 * spec.heads * spec.key_width + values)
        else:
            # A split sample also saves the weighted values of its summary, and what it reads of the first state.
            width += is_split * 2 * values
        stock_norm = 0 if self._job.is_fused else self._load.tokens * values * 3 * WIDE
        return self._column * width + stock_norm

    def _recurrence_backward(self, spec: RecurrentSpec) -> float:
        values = spec.heads * spec.value_width
        keys = spec.heads * spec.key_width
        if not self._job.uses_gpu:
            widest = max(values * spec.key_width / TILE_TOKENS, values, keys, spec.heads * TILE_TOKENS)
            return 20 * WIDE * min(self._load.tokens * widest, PLAIN_ELEMENTS)
        if spec.rule != Mixing.DELTA_RULE:
            # A quarter of the heads runs at a time, with each tile's state and its gradient, and copies of the keys.
            return self._column * (2 * values + (2 * values * spec.key_width / TILE_TOKENS + 4 * keys) / 4)
        is_split = bool(self._load.ring_tokens)
        columns = values + keys * is_split
        # Each tile's state and its gradient, five tensors like the values, and three like the keys.
        width = 2 * columns * spec.key_width / TILE_TOKENS + 5 * columns + 3 * keys + spec.heads * TILE_TOKENS
        freed = 2 * values + columns * is_split  # what the gated norm and the projection had saved
        return self._column * (width - freed)
