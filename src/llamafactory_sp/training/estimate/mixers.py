"""What a layer's attention or recurrence holds."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

from llamafactory_sp.attention.merge import MAX_PARTS
from llamafactory_sp.attention.recurrent.head_slices import PLAIN_ELEMENTS
from llamafactory_sp.attention.recurrent.runs import TILE_TOKENS
from llamafactory_sp.attention.recurrent.selection import Mixing, RecurrentSpec
from llamafactory_sp.attention.running_total import MAX_HELD_BYTES
from llamafactory_sp.training.estimate.indexed import IndexedBytes
from llamafactory_sp.training.estimate.job import FLOAT32_BYTES, Job
from llamafactory_sp.training.estimate.layers import Attention, Layer
from llamafactory_sp.training.estimate.load import Load, PartLoad
from llamafactory_sp.training.estimate.tensor_sizes import Moment, TensorSizes
from llamafactory_sp.training.estimate.usage import Usage

_KIMI_DECAY_TENSORS = 4.5
"""The float32 tensors like the keys that Kimi's decay leaves: the steps of its formula, and its running sum."""
_BOUNDED_DECAY_TENSORS = 3
"""The same where a sigmoid computes it. A trained rate saves one more."""
_SAVED_STATES = 1
_SAVED_SUMMARIES = 3
"""The float32 copies that the forward pass leaves: of every forked run's state, and of an inner run's summary."""
_BACKWARD_STATES = 3
"""The copies of a forked run's state in the backward pass: gradients, and those of its partly filled tile."""


class MixerBytes:
    """The memory of attention and recurrences, in bytes for the whole shard."""

    def __init__(self, job: Job, load: Load, sizes: TensorSizes) -> None:
        self._job = job
        self._load = load
        self._sizes = sizes
        self._column = load.tokens * sizes.compute
        """The bytes of one value for each token."""

    def attention_results(self, layer: Layer) -> float:
        """Return the bytes of the attention's output and log-sum-exp, or of an indexed layer's picks."""
        if not (layer.attention and self._job.is_shardable):
            return 0
        indexed = self._indexed(layer.attention)
        if indexed:
            return indexed.picks()
        return self._column * layer.attention.output_width + self._load.tokens * layer.attention.heads * FLOAT32_BYTES

    def in_forward(self, layer: Layer) -> float:
        """Return the peak of a forward pass that saves nothing, for the one mixer that may need more than an MLP."""
        indexed = self._indexed(layer.attention) if layer.attention else None
        return indexed.in_forward() if indexed else 0

    def shared_picks(self, layers: Sequence[Layer]) -> float:
        """Return the bytes of the picks that later layers take. They stay on the card even if checkpoints do not."""
        takes_picks = [bool(layer.indexing and not layer.indexing.spec.has_indexer) for layer in layers]
        return sum(self.attention_results(layer) for layer in compress(layers, takes_picks[1:]))

    def ring_values(self, layers: Iterable[Layer]) -> float:
        """Return the values of one ring buffer, which is as large as the widest of these layers has needed."""
        parts = [part for part in self._load.parts if self._job.ring_size(part) > 1]  # they take turns with it
        attentions = [layer.attention for layer in layers if layer.attention and not layer.indexing]
        values = (part.ring_tokens * self._kv_width(attention, part) for part in parts for attention in attentions)
        return max(values, default=0)

    def stored_keys(self, layers: Iterable[Layer]) -> float:
        """Return the bytes of the keys and values that these layers leave for later ones."""
        storing = [layer.attention for layer in layers if layer.attention and layer.attention.stores_kv]
        return self._column * sum(attention.stored_width for attention in storing)

    def saved(self, layer: Layer) -> float:
        """Return what the mixer saves for the backward pass."""
        saved = self._load.tokens * self._sizes.saved_inputs(layer.mixer, is_last_saved=layer.attention is not None)
        if layer.attention:
            saved += self._attention_saved(layer.attention, trains_norms=layer.trains_norms)
        if layer.recurrence:
            saved += self._recurrence_saved(layer, layer.recurrence) + self._states_saved(layer.recurrence)
        return saved

    def backward(self, layer: Layer) -> Iterator[Moment]:
        """Yield what the mixer's backward pass holds, beside what was saved."""
        if layer.recurrence and layer.recurrence.rule:
            states = _BACKWARD_STATES * self._load.forked_runs.runs * layer.recurrence.state_size * FLOAT32_BYTES
            yield Moment("recurrence", Usage(activations=self._recurrence_backward(layer.recurrence) + states))
        if layer.attention and self._job.is_shardable:
            grad_output = Usage(activations=self._column * layer.attention.output_width)
            for usage in self._attention_backward(layer.attention):
                yield Moment("attention", usage.plus(grad_output))
        elif layer.attention:
            yield Moment("attention", Usage(activations=self._stock_temporaries(layer.attention)))

    def _indexed(self, attention: Attention) -> IndexedBytes | None:
        if not attention.indexing:
            return None
        return IndexedBytes(self._job, self._load, self._sizes, attention, attention.indexing)

    def _kv_width(self, attention: Attention, part: PartLoad) -> int:
        """Return the width of keys and values together. Under Ulysses each rank that needs a KV head gets a copy."""
        return max(attention.kv_heads, self._job.ulysses_size(part)) * (attention.head_dim + attention.value_dim)

    def _attention_saved(self, attention: Attention, *, trains_norms: bool) -> float:
        tokens = self._load.tokens
        sizes = self._sizes
        inputs = attention.query_width + attention.key_width + attention.value_width
        log_sum_exp = tokens * attention.heads * FLOAT32_BYTES
        indexed = self._indexed(attention)
        saved = indexed.saved() if indexed else self._column * (inputs + attention.output_width) + log_sum_exp
        saved += tokens * sizes.saved_by_norm(attention.normed_width, sizes.compute, is_trained=trains_norms)
        if attention.norms_values:
            saved += tokens * sizes.saved_by_norm(attention.value_width, sizes.compute, is_trained=False)
        saved += self._saved_by_gates(attention)
        if not self._job.is_shardable:
            saved += self._stock_saved(attention)
        return saved

    def _saved_by_gates(self, attention: Attention) -> float:
        """Return the bytes of the gated output and of the sigmoid. Gates that come with the queries stay as well."""
        if not attention.gate_width:
            return 0
        copies = 2 if attention.gates_with_queries else 1
        return self._column * (attention.output_width + copies * attention.gate_width)

    def _attention_backward(self, attention: Attention) -> Iterator[Usage]:
        """Yield the usage at each point of our attention's backward pass at which its peak can lie."""
        indexed = self._indexed(attention)
        if indexed:
            # The gates have had their turn, and have left their gradient.
            gates = Usage(activations=self._column * attention.gate_width - self._saved_by_gates(attention))
            yield from (usage.plus(gates) for usage in indexed.backward())
            return
        finished = 0.0  # the gradients of the parts that have had their turn
        for part in self._load.parts:
            for usage in self._part_backward(attention, part):
                yield usage.plus(Usage(ring=finished))
            width = attention.query_width + attention.key_width + attention.value_width
            finished += part.tokens * self._sizes.compute * width
        if len(self._load.parts) > 1:  # their gradients are copied together
            yield Usage(ring=2 * finished)

    def _part_backward(self, attention: Attention, part: PartLoad) -> Iterator[Usage]:
        """Yield the same for one part of the plan."""
        job = self._job
        column = part.tokens * self._sizes.compute
        is_ragged = self._load.is_ragged
        query = column * attention.query_width
        key_value = column * self._kv_width(attention, part)
        upcast = FLOAT32_BYTES / self._sizes.compute
        # The kernel for large heads gives each query head its own keys and values, and so their gradients too.
        repeated = 0.0
        if job.repeats_kv_heads(attention):
            repeated = 2 * column * attention.heads * (attention.head_dim + attention.value_dim)
        all_to_all = 0.0
        if job.ulysses_size(part) > 1 and part.ring_tokens:
            all_to_all = query + key_value + 2 * column * attention.output_width
            # The queries' gradient goes back through a copy in the ranks' order, a buffer to send and one to receive.
            yield Usage(ring=all_to_all + key_value + 4 * query)

        def in_kernel(held: float, queries: float) -> Usage:
            """GPU kernels add the queries' gradient up in float32."""
            return Usage(ring=all_to_all + held, workspace=queries * upcast if job.uses_gpu else 0)

        yield in_kernel(query + key_value + repeated, query)
        if job.uses_gpu and is_ragged:  # several calls share the diagonal, and their results are copied together
            yield Usage(ring=all_to_all + 2 * (query + key_value))

        steps = job.ring_steps(attention, part)
        if not steps:
            return
        # In a ring step the first rank has half its queries meet all keys, and the last all its queries half the keys.
        share_in_reach = min(attention.window or part.ring_tokens, part.ring_tokens) / part.tokens
        for query_share, key_share in ((share_in_reach / 2, share_in_reach), (share_in_reach, share_in_reach / 2)):
            # Each step gives a term of the queries' gradient. Terms are held back, and then added up in float32.
            term = query_share * query
            terms = min(steps, MAX_PARTS + 1, math.ceil(MAX_HELD_BYTES / term))
            held = key_value + terms * term + key_share * key_value
            adds_up_early = terms < steps
            running_total = query * upcast if adds_up_early else query
            yield in_kernel(running_total + held + key_share * repeated, term)
            is_upcast = adds_up_early or terms * term >= MAX_HELD_BYTES or is_ragged
            if is_upcast and upcast > 1:
                yield Usage(ring=all_to_all + query * (1 + upcast) + held)

    def _stock_saved(self, attention: Attention) -> float:
        """Stock attention saves a mask over each sample, and without SDPA the probabilities of every head."""
        pairs = self._load.squared_lengths
        size = self._sizes.compute
        if not self._job.model.has_sdpa:  # the probabilities are computed in float32, and then downcast
            return pairs * attention.heads * (FLOAT32_BYTES if size == FLOAT32_BYTES else FLOAT32_BYTES + size)
        has_mask = attention.window or attention.index_heads
        return pairs * size if has_mask else 0

    def _stock_temporaries(self, attention: Attention) -> float:
        """Samples run one at a time, so the longest decides."""
        pairs = self._load.longest_chain**2
        gradients = self._column * (attention.query_width + attention.key_width + attention.value_width)
        scores = 0 if self._job.model.has_sdpa else 2 * pairs * attention.heads * FLOAT32_BYTES
        # A stock indexer scores every pair, scales the scores and rectifies them, under autocast in 16 bits.
        index_size = self._sizes.compute if self._job.uses_autocast else FLOAT32_BYTES
        return max(gradients + scores, 3 * pairs * attention.index_heads * index_size)

    def _states_saved(self, spec: RecurrentSpec) -> float:
        if not spec.rule:
            return 0
        forked = self._load.forked_runs
        states = _SAVED_STATES * forked.runs * spec.state_size
        summaries = _SAVED_SUMMARIES * forked.inner_runs * spec.summary_size
        return (states + summaries) * FLOAT32_BYTES

    def _summarised_share(self, spec: RecurrentSpec) -> float:
        """Return the share of the tokens that do more than an ordinary call of the kernel."""
        if self._load.is_split:
            return 1
        forked = self._load.forked_runs
        return (forked.tokens if spec.rule == Mixing.MAMBA2 else forked.inner_tokens) / max(self._load.tokens, 1)

    def _recurrence_saved(self, layer: Layer, spec: RecurrentSpec) -> float:
        projected = sum(projection.outputs for projection in layer.mixer if not projection.is_last)
        values = spec.heads * spec.value_width
        keys = spec.groups * spec.key_width
        decays = 0.0
        if spec.rule == Mixing.KIMI_DELTA_RULE:
            projected -= keys  # the decay's projection is saved only once it is upcast
            tensors = _BOUNDED_DECAY_TENSORS + layer.trains_norms if layer.has_bounded_decay else _KIMI_DECAY_TENSORS
            decays = self._load.tokens * keys * tensors * FLOAT32_BYTES
        if not self._job.uses_gpu:
            # The projections, the convolution's input and output, and a gated norm that works in float32.
            gated_norm = self._load.tokens * values * (3 * FLOAT32_BYTES + self._sizes.compute) if spec.rule else 0
            return self._column * 3 * projected + gated_norm + decays
        if not spec.rule:  # the convolution's input and output
            return self._column * (projected + 2 * self._job.model.hidden)
        share = self._summarised_share(spec)
        # The convolved queries, keys and values, and the gated norm's input.
        width: float = projected + 2 * keys + 2 * values
        if spec.rule != Mixing.MAMBA2:
            width += spec.heads * TILE_TOKENS  # each tile's solved system
            # For a summary the values get more columns, and so does the output that is saved.
            width += share * (2 * spec.heads * spec.key_width + values)
        else:  # the weighted values of a run's summary, and what it reads of the first state
            width += share * 2 * values
        if spec.rule == Mixing.KIMI_DELTA_RULE:
            width += spec.heads * TILE_TOKENS  # each tile's scores
        stock_norm = 0 if self._job.is_fused else self._load.tokens * values * 3 * FLOAT32_BYTES
        return self._column * width + stock_norm + decays

    def _recurrence_backward(self, spec: RecurrentSpec) -> float:
        values = spec.heads * spec.value_width
        keys = spec.heads * spec.key_width
        if not self._job.uses_gpu:
            # The plain kernel holds about 20 float32 tensors, over as many heads at a time as its limit allows.
            widest = max(values * spec.key_width / TILE_TOKENS, values, keys, spec.heads * TILE_TOKENS)
            tensors = 20.0
            if spec.rule == Mixing.KIMI_DELTA_RULE:  # halving the tiles takes as many again, each like the keys
                tensors += 20 * keys / widest
            return tensors * FLOAT32_BYTES * min(self._load.tokens * widest, PLAIN_ELEMENTS)
        if spec.rule == Mixing.MAMBA2:
            # A quarter of the heads runs at a time, with each tile's state and its gradient, and copies of the keys.
            return self._column * (2 * values + (2 * values * spec.key_width / TILE_TOKENS + 4 * keys) / 4)
        share = self._summarised_share(spec)
        columns = values + share * keys
        # Each tile's state and its gradient, five tensors like the values, and three like the keys.
        width = 2 * columns * spec.key_width / TILE_TOKENS + 5 * columns + 3 * keys + spec.heads * TILE_TOKENS
        freed = 2 * values + share * (values + keys)  # what the gated norm, the projection and the readout had saved
        in_float32 = 0
        if spec.rule == Mixing.KIMI_DELTA_RULE:  # the gradients of queries, keys, decays and both kinds of scores
            in_float32 = 3 * keys + 2 * spec.heads * TILE_TOKENS
        return self._column * (width - freed) + self._load.tokens * in_float32 * FLOAT32_BYTES
