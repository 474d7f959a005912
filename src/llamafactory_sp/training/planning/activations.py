"""What a layer and the head hold for one micro-batch, tensor by tensor, as their code allocates them."""

from collections.abc import Sequence
from typing import NamedTuple

from llamafactory_sp.attention.recurrent.head_slices import PLAIN_ELEMENTS
from llamafactory_sp.attention.recurrent.runs import TILE_TOKENS as RECURRENT_TILE_TOKENS
from llamafactory_sp.models.head import CHUNK_TOKENS, FUSED_CHUNK_TOKENS
from llamafactory_sp.models.tiled_mlp import TILE_TOKENS
from llamafactory_sp.training.planning.job import WIDE, Job
from llamafactory_sp.training.planning.skeleton import Layer, Projection, Skeleton
from llamafactory_sp.training.planning.usage import Usage
from llamafactory_sp.training.planning.workload import Load


class LayerBytes(NamedTuple):
    checkpoint: float
    kept: float
    """All that it saves for the backward pass, with its input."""
    copies: float
    """Of its weights, in 16 bits."""
    in_mlp: Usage
    in_mixer: Usage
    """The two peaks of its backward pass."""


class Activations:
    """Private methods give bytes for each token."""

    def __init__(self, job: Job, load: Load) -> None:
        self._job, self._load, self._hidden = job, load, job.model.hidden
        types, embedding = job.types, job.model.embedding
        self._size = types.compute
        loaded = types.trained if embedding.trained >= embedding.frozen else types.frozen
        self._stream = loaded if types.has_autocast_copies else types.compute
        self.stream = load.tokens * self._hidden * self._stream
        """The bytes of one hidden state."""
        self._mlp_tokens = min(load.tokens, TILE_TOKENS) if job.options.model.tiled_mlp else load.tokens

    def positions(self) -> float:
        """Rotary tables, and the shard's own indices."""
        widths = {layer.attention[2:4] for layer in self._job.model.layers if layer.attention}
        return self._load.tokens * (sum(2 * width * self._stream for width, _ in widths) + 64)

    def without_gradients(self, model: Skeleton) -> Usage:
        """Return the peak of a forward pass that saves nothing, which lies in the widest MLP."""
        widest = max(sum(one.outputs for one in layer.mlp if not one.is_last) for layer in model.layers)
        hidden_states = 4 * self._load.tokens * model.hidden
        return Usage(activations=(hidden_states + self._mlp_tokens * 1.5 * widest) * self._size)

    def of_layer(self, layer: Layer) -> LayerBytes:
        job, tokens, size, stream = self._job, self._load.tokens, self._size, self.stream
        norm = tokens * self._norm(self._hidden, self._stream, layer.trains_norms)
        is_input_saved = job.is_fused or self._stream == WIDE
        first_norms = max(layer.norms // 2, 1) * norm if layer.mixer else 0
        mixer = stream * (not is_input_saved) + first_norms + tokens * self._mixer(layer)
        before_mlp = mixer + layer.norms * norm - first_norms
        saved, temporary = self._mlp(layer)
        if job.options.model.tiled_mlp and tokens > TILE_TOKENS:
            # The tiles' inputs stay, and their gradients gather.
            kept, in_mlp = before_mlp + stream, before_mlp + 3 * stream + TILE_TOKENS * (saved + temporary)
        else:
            kept = before_mlp + tokens * saved
            in_mlp = kept + stream + tokens * temporary
        in_norm = before_mlp + 2 * stream + tokens * self._hidden * (2 * self._stream if job.is_fused else 4 * WIDE)
        results = 0
        if (attention := layer.attention) and job.options.parallel.keep_attention_results:
            results = tokens * (attention.query_width * size + attention.heads * WIDE)
        copies = layer.weights.trained - (layer.experts.weights.trained if layer.experts else 0)
        return LayerBytes(
            checkpoint=stream + results,
            kept=kept,
            copies=copies * size * job.types.has_autocast_copies,
            in_mlp=Usage(weights=self._dequantised(layer), activations=max(in_mlp, in_norm)),
            in_mixer=Usage(activations=mixer + stream).plus(self._mixing(layer)),
        )

    def of_head(self) -> tuple[Usage, Usage]:
        """While it sweeps over its chunks, and in the backward pass of the norm before it."""
        job, model, size, tokens = self._job, self._job.model, self._size, self._load.tokens
        labelled, values = tokens * self._load.labelled_share, model.vocabulary * self._hidden
        is_trained, is_fused = model.head.trained >= values, job.is_fused and model.has_plain_head
        norm = tokens * self._norm(self._hidden, self._stream, model.layers[-1].trains_norms)
        inputs = labelled * self._hidden * (self._stream + WIDE + size * (self._stream != size))
        logits: float
        if not job.is_shardable:
            logits = tokens * (size + 3 * WIDE)
        elif not model.has_plain_head:
            logits = min(labelled, CHUNK_TOKENS) * 3 * WIDE
        else:
            is_narrow = size != WIDE
            chunk = min(labelled, FUSED_CHUNK_TOKENS if is_fused and is_narrow else CHUNK_TOKENS)
            widened = chunk * WIDE * (is_narrow and not is_fused)
            product = self._hidden * (size + WIDE * (not job.uses_gpu))  # the CPU widens it before it adds it
            product *= is_trained and is_narrow and not (is_fused and job.uses_gpu)
            logits = chunk * size + max(widened, product)
        copy = values * size * (is_trained and job.types.has_autocast_copies)
        sweeping = Usage(copy, values * WIDE * is_trained, 0, norm + self.stream, inputs + logits * model.vocabulary)
        temporaries = tokens * self._hidden * (2 * self._stream if job.is_fused else 4 * WIDE)
        return sweeping, Usage(activations=norm + self.stream + temporaries)

    def _norm(self, width: int, size: int, is_trained: bool) -> float:
        return width * (size if self._job.is_fused else WIDE + size * is_trained)

    def _has_own_copy(self, one: Projection) -> bool:
        """Of its input. Autocast narrows that for each product anew, and PEFT widens it for an adapter first."""
        job = self._job
        is_cast = one.rank > 0 or (self._stream != self._size and not one.is_last)
        has_dropout = one.rank > 0 and job.options.lora.lora_dropout > 0
        return has_dropout or (is_cast and job.types.has_autocast_copies and not job.is_fused)

    def _inputs(self, projections: Sequence[Projection], *, is_last_saved: bool = False) -> float:
        """What these save. `is_last_saved` says that the last one's input is held in any case."""
        saving, size = [one for one in projections if one.needs_input], self._size
        own = sum(one.inputs for one in saving if self._has_own_copy(one))
        shared = {(one.inputs, one.is_last) for one in saving if not self._has_own_copy(one)}
        masks = sum(one.inputs for one in saving if one.rank) * (self._job.options.lora.lora_dropout > 0)
        values = own + sum(width for width, is_last in shared if not (is_last and is_last_saved))
        return (values + sum(one.rank for one in saving)) * size + masks * (1 if self._job.uses_gpu else WIDE)

    def _mlp(self, layer: Layer) -> tuple[float, float]:
        """What it saves, and what its backward pass adds."""
        job, size, last = self._job, self._size, [one for one in layer.mlp if one.is_last]
        width = sum(one.inputs for one in last)
        widened = sum(one.outputs for one in layer.mlp if not one.is_last)
        saved = self._inputs(layer.mlp) + (widened + width * (not job.is_fused)) * size
        # The product's gradient and its two factors', less the product itself, which is freed first.
        temporary = width * size * (3 - any(one.needs_input for one in last))
        if any(one.rank and job.types.has_autocast_copies and not job.is_fused for one in last):
            temporary = max(temporary, width * (size + WIDE))
        if experts := layer.experts:
            # transformers sorts a copy of each token for each pick, and multiplies in the weights' own type.
            is_trained = experts.weights.trained > 0
            size = (job.types.trained if is_trained else job.types.frozen) if job.types.has_autocast_copies else size
            rows, inner = experts.picks * self._hidden * size, experts.picks * experts.width * size
            saved += rows * (1 + is_trained) + inner * (3 + is_trained) + experts.total * WIDE + self._hidden * size
            temporary = max(temporary, 2 * rows, 3 * inner - rows)
        return saved, temporary

    def _mixer(self, layer: Layer) -> float:
        saved, size = self._inputs(layer.mixer, is_last_saved=layer.attention is not None), self._size
        if attention := layer.attention:
            query, key = attention.query_width, attention.key_width
            saved += 2 * (query + key) * size + attention.heads * WIDE
            saved += self._norm(query + key, size, layer.trains_norms) if attention.has_norms else 0
        if spec := layer.recurrence:
            projected, values = (
                sum(one.outputs for one in layer.mixer if not one.is_last),
                spec.heads * spec.value_width,
            )
            # The projections, the convolution's input and output, and a gated norm that works in float32.
            saved += 3 * projected * size + (values * (3 * WIDE + size) if spec.rule else 0)
        return saved

    def _mixing(self, layer: Layer) -> Usage:
        job, load, size = self._job, self._load, self._size
        if (spec := layer.recurrence) and spec.rule:
            states = spec.heads * spec.key_width * spec.value_width / RECURRENT_TILE_TOKENS
            widest = max(states, spec.heads * max(spec.key_width, spec.value_width, RECURRENT_TILE_TOKENS))
            plain = 20 * WIDE * min(load.tokens * widest, PLAIN_ELEMENTS)
            return Usage(activations=load.tokens * 4 * widest * size if job.uses_gpu else plain)
        if not (attention := layer.attention):
            return Usage()
        query, pooled = attention.query_width, job.ulysses_size
        # Under Ulysses a KV head is copied to each rank that needs it.
        keys = 2 * attention.head_dim * max(attention.kv_heads, pooled)
        gradients = (query + keys) * size + query * WIDE * job.uses_gpu  # GPU kernels sum the queries' in float32
        needed = load.tokens * gradients
        if load.ring_tokens and job.ring_size > 1:
            # Sums in float32. Keys and their gradients each have a buffer that leaves and one that arrives.
            in_flight = keys * ((2 + (job.ring_size > 2)) * size + (2 + (job.ring_size > 2)) * WIDE)
            needed += load.tokens * (query + keys) * WIDE + load.ring_tokens * in_flight
        if pooled > 1:
            needed += load.ring_tokens * (3 * query + keys + 3 * query) * size
        return Usage(activations=load.tokens * query * size, ring=needed)

    def _dequantised(self, layer: Layer) -> float:
        return layer.weights.largest * self._size if self._job.model.quantised_bytes else 0
