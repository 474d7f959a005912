"""What a layer and the head hold for one micro-batch, tensor by tensor, as their code allocates them."""

from collections.abc import Iterator
from typing import NamedTuple

from llamafactory_sp.models.head import CHUNK_TOKENS, FUSED_CHUNK_TOKENS, PLAIN_BLOCK_TOKENS
from llamafactory_sp.models.memory.activation_budget import Footprint
from llamafactory_sp.models.memory.kept_products import Product
from llamafactory_sp.training.estimate.job import FLOAT32_BYTES, Job
from llamafactory_sp.training.estimate.layers import Layer
from llamafactory_sp.training.estimate.load import Load
from llamafactory_sp.training.estimate.mixers import MixerBytes
from llamafactory_sp.training.estimate.mlps import MlpBytes
from llamafactory_sp.training.estimate.skeleton import Skeleton
from llamafactory_sp.training.estimate.streams import StreamBytes
from llamafactory_sp.training.estimate.tensor_sizes import Moment, TensorSizes
from llamafactory_sp.training.estimate.usage import Usage

_INDEX_BYTES = 64
"""The bytes for each token of a shard that hold its id, its position, its target and the like."""
_COPIES_IN_DIVERGENCE = 6


class LayerBytes(NamedTuple):
    """The activations of one layer."""

    checkpoint: float
    """What it keeps under activation checkpointing."""
    whole: float
    """All that it saves for the backward pass, with its input."""
    copies: float
    """The copies of weights that it saves beside that."""
    products: tuple[Product, ...]
    """The products whose results the activation budget may keep."""
    forward: Usage
    """The peak of its forward pass under a checkpoint."""
    backward: tuple[Moment, ...]
    """The moments at which the peak of its backward pass can lie."""

    def footprint(self, *, is_offloaded: bool) -> Footprint:
        checkpoint_on_card = 0 if is_offloaded else int(self.checkpoint)
        return Footprint(int(self.whole + self.copies), checkpoint_on_card, self.products)


class Activations:
    """The activations of one micro-batch on the fullest rank, in bytes."""

    def __init__(self, job: Job, load: Load) -> None:
        self._job = job
        self._load = load
        self._sizes = TensorSizes(job, load)
        self.mixers = MixerBytes(job, load, self._sizes)
        self._mlps = MlpBytes(job, load, self._sizes)
        self._stream_work = StreamBytes(job, load, self._sizes)
        self.hidden_state = self._sizes.hidden_state
        self.streams = self._sizes.streams

    def positions(self) -> float:
        """Return the bytes of the rotary tables, and of the shard's own indices."""
        attentions = [layer.attention for layer in self._job.model.layers if layer.attention]
        kinds = {(attention.head_dim, attention.window) for attention in attentions}
        tables = sum(2 * head_dim * self._sizes.residual for head_dim, _ in kinds)  # cosines and sines
        return self._load.tokens * (tables + _INDEX_BYTES)

    def without_gradients(self, model: Skeleton) -> Usage:
        """Return the peak of a forward pass that saves nothing, which lies in the widest MLP or an indexed layer."""
        copies = 2 if self._job.tiles(self._load.tokens) == 1 else 3  # the tiles' results wait to be joined
        hidden_states = self._load.tokens * (copies * model.hidden + 2 * model.stream_width) * self._sizes.compute
        in_layers = [max(self._mlps.in_forward(layer), self._in_forward(layer)) for layer in set(model.layers)]
        return Usage(activations=hidden_states + max(in_layers))

    def of_layer(self, layer: Layer) -> LayerBytes:
        job = self._job
        sizes = self._sizes
        norm = self._saved_by_norm(is_trained=layer.trains_norms)
        # A stock norm saves a float32 copy of its input, which the checkpoint holds all the same.
        own_input = 0 if job.is_fused or sizes.residual == FLOAT32_BYTES else self.streams
        mixer_norms = min(max(layer.norms // 2, 1), layer.norms) if layer.mixer else 0
        # A gated norm saves its result, and its gate in float32.
        gate = self.hidden_state + self._load.tokens * job.model.hidden * FLOAT32_BYTES
        mixer_gates = min(layer.gated_norms, mixer_norms)
        reading = self._stream_work.saved_by_reading(layer.connection)
        writing = self._stream_work.saved_by_writing(layer.connection)
        before_mixer = own_input + self._stream_work.saved_by_ngrams(layer.ngrams) + reading
        up_to_mixer = before_mixer + mixer_norms * norm + mixer_gates * gate + self.mixers.saved(layer)
        before_mlp = up_to_mixer + writing + reading
        before_mlp += (layer.norms - mixer_norms) * norm + (layer.gated_norms - mixer_gates) * gate
        whole = before_mlp + self._mlps.saved(layer) + writing

        results = self.mixers.attention_results(layer)
        kept_results = results if job.options.parallel.keep_attention_results or layer.indexing else 0
        in_forward = max(results + self._mlps.in_forward(layer), self._in_forward(layer))
        return LayerBytes(
            checkpoint=self.streams + kept_results,
            whole=whole,
            copies=self._weight_copies(layer),
            products=self._products(layer),
            forward=Usage(activations=2 * self.streams + self.hidden_state + in_forward),
            backward=tuple(self._backward(layer, up_to_mixer, before_mlp, whole)),
        )

    def of_head(self) -> tuple[Usage, Usage]:
        """Return what is held while the head runs over its chunks, and in the backward pass of the norm before it."""
        model = self._job.model
        sizes = self._sizes
        saved = self._saved_by_norm(is_trained=model.layers[-1].trains_norms) + self.hidden_state
        saved += self._stream_work.saved_by_reading(model.last_connection)
        # The labelled tokens' hidden states, their gradient in float32, and any cast to the compute type.
        input_bytes = sizes.residual + FLOAT32_BYTES
        if sizes.casts_residual:
            input_bytes += sizes.compute
        inputs = self._load.labelled * model.hidden * input_bytes
        in_head = Usage(activations=saved, head=inputs + self._logits() * model.vocabulary)
        if model.trains_head:
            in_head = in_head.plus(Usage(gradients=model.head_values * FLOAT32_BYTES))
        # A head in float32 is downcast for its products.
        if self._job.types.has_autocast_copies and (model.trains_head or model.has_float32_head):
            in_head = in_head.plus(Usage(weights=model.head_values * sizes.compute))
        in_norm = self._stream_work.in_reading_backward() if model.last_connection else sizes.norm_backward
        return in_head, Usage(activations=saved + in_norm)

    def _in_forward(self, layer: Layer) -> float:
        """Return the peak of a forward pass that saves nothing, outside the MLP."""
        peaks = [self.mixers.in_forward(layer)]
        if layer.connection:
            peaks.append(self._stream_work.in_writing(layer.connection) - self.streams)
        if layer.ngrams:
            peaks.append(self._stream_work.in_ngrams(layer.ngrams) + 2 * self.streams)
        return max(peaks)

    def _saved_by_norm(self, *, is_trained: bool) -> float:
        sizes = self._sizes
        return self._load.tokens * sizes.saved_by_norm(self._job.model.hidden, sizes.residual, is_trained=is_trained)

    def _backward(self, layer: Layer, up_to_mixer: float, before_mlp: float, whole: float) -> Iterator[Moment]:
        """Yield the backward pass's moments, given the bytes saved up to the mixer's end, up to the MLP, and in all."""
        sizes = self._sizes
        # With hyper-connections, the gradient of the MLP's result is not that of the streams.
        grad_output = self.streams + self.hidden_state if layer.connection else self.hidden_state
        weights = self._weight_copies(layer)
        if self._job.model.quantised_bytes:  # one matrix at a time is dequantised
            weights += layer.weights.largest * sizes.compute
        if layer.connection:
            in_writing = whole + self._stream_work.in_writing(layer.connection)
            yield Moment("residual streams", Usage(weights=weights, activations=in_writing))
        for moment in self._mlps.backward(layer):
            yield moment.plus(Usage(weights=weights, activations=before_mlp + grad_output))

        mlp_gradients = self._mlps.trained_values(layer)
        in_norm = self._stream_work.in_reading_backward()
        yield Moment("second norm", Usage(activations=before_mlp + in_norm), mlp_gradients)

        mixer_copies = layer.trained_in_mixer * sizes.compute if sizes.saves_weight_copies else 0
        around_mixer = Usage(weights=mixer_copies, activations=up_to_mixer + self.streams)
        for moment in self.mixers.backward(layer):
            yield Moment(moment.name, moment.usage.plus(around_mixer), mlp_gradients)
        if layer.ngrams:
            in_ngrams = self._stream_work.saved_by_ngrams(layer.ngrams) + self._stream_work.in_ngrams(layer.ngrams)
            yield Moment("n-gram embeddings", Usage(activations=in_ngrams), mlp_gradients + layer.trained_in_mixer)

    def _logits(self) -> float:
        """Return the bytes for each entry of the vocabulary."""
        job = self._job
        size = self._sizes.compute
        labelled = self._load.labelled
        if not job.is_shardable:
            return self._load.tokens * (size + 3 * FLOAT32_BYTES)
        if not job.model.has_plain_head:
            return min(labelled, CHUNK_TOKENS) * 3 * FLOAT32_BYTES
        is_float32 = size == FLOAT32_BYTES
        chunk = min(labelled, FUSED_CHUNK_TOKENS if job.is_fused and not is_float32 else CHUNK_TOKENS)
        in_loss = 0 if job.is_fused or is_float32 else chunk * FLOAT32_BYTES  # the upcast logits
        if job.teacher:  # its logits, and the copies of a block that plain torch makes
            copies = 0 if job.is_fused else _COPIES_IN_DIVERGENCE * min(labelled, PLAIN_BLOCK_TOKENS)
            in_loss = chunk * size + copies * FLOAT32_BYTES
        # Only the fused head on a GPU adds its product straight into the weight's gradient. The CPU upcasts it first.
        product = 0
        if job.model.trains_head and not is_float32 and not (job.is_fused and job.uses_gpu):
            product = job.model.hidden * (size if job.uses_gpu else size + FLOAT32_BYTES)
        return chunk * size + max(in_loss, product)

    def _weight_copies(self, layer: Layer) -> float:
        """Stock products save autocast's copy of their weight, and grouped products a copy of their adapter."""
        values = layer.weights.trained if self._sizes.saves_weight_copies else 0
        if layer.experts:
            values += layer.experts.adapter // self._job.expert_parallel_size
        return values * self._sizes.compute

    def _products(self, layer: Layer) -> tuple[Product, ...]:
        job = self._job
        if not job.is_fused or job.options.model.enable_liger_kernel or job.model.quantised_bytes:
            return ()
        products = layer.recomputed_products(with_mlp=not job.options.model.tiled_mlp)
        return tuple(Product(width * self._load.tokens * self._sizes.compute, depth) for width, depth in products)
