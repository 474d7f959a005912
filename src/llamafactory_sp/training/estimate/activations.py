"""What a layer and the head hold for one micro-batch, tensor by tensor, as their code allocates them."""

from collections.abc import Iterator
from typing import NamedTuple

from llamafactory_sp.models.head import CHUNK_TOKENS, FUSED_CHUNK_TOKENS
from llamafactory_sp.models.memory.activation_budget import Footprint
from llamafactory_sp.models.memory.kept_products import Product
from llamafactory_sp.training.estimate.job import WIDE, Job
from llamafactory_sp.training.estimate.mixers import MixerBytes
from llamafactory_sp.training.estimate.mlps import MlpBytes
from llamafactory_sp.training.estimate.skeleton import Layer, Skeleton
from llamafactory_sp.training.estimate.tensor_sizes import Moment, TensorSizes
from llamafactory_sp.training.estimate.usage import Usage
from llamafactory_sp.training.estimate.workload import Load

_INDEX_BYTES = 64
"""For each token of a shard: its id, its position, its target and the like."""


class LayerBytes(NamedTuple):
    checkpoint: float
    whole: float
    """All that it saves for the backward pass, with its input."""
    copies: float
    """The copies of weights that it saves beside that."""
    products: tuple[Product, ...]
    """Those whose results the activation budget may keep."""
    forward: Usage
    """The peak of its forward pass under a checkpoint."""
    backward: tuple[Moment, ...]
    """The moments at which the peak of its backward pass can lie."""

    def footprint(self, *, is_offloaded: bool) -> Footprint:
        return Footprint(int(self.whole + self.copies), 0 if is_offloaded else int(self.checkpoint), self.products)


class Activations:
    def __init__(self, job: Job, load: Load) -> None:
        self._job = job
        self._load = load
        self._sizes = TensorSizes(job, load)
        self.mixers = MixerBytes(job, load, self._sizes)
        self._mlps = MlpBytes(job, load, self._sizes)
        self.stream = self._sizes.hidden_state

    def positions(self) -> float:
        """Return the bytes of the rotary tables, and of the shard's own indices."""
        kinds = {
            (layer.attention.head_dim, layer.attention.window) for layer in self._job.model.layers if layer.attention
        }
        tables = sum(2 * width * self._sizes.stream for width, _ in kinds)
        return self._load.tokens * (tables + _INDEX_BYTES)

    def without_gradients(self, model: Skeleton) -> Usage:
        """Return the peak of a forward pass that saves nothing, which lies in the widest MLP."""
        hidden_states = 4 * self._load.tokens * model.hidden * self._sizes.compute
        return Usage(activations=hidden_states + max(map(self._mlps.in_forward, set(model.layers))))

    def of_layer(self, layer: Layer) -> LayerBytes:
        job, sizes, stream = self._job, self._sizes, self.stream
        norm = self._load.tokens * sizes.norm(job.model.hidden, sizes.stream, is_trained=layer.trains_norms)
        # A stock norm saves a float32 copy of its input, which the checkpoint holds all the same.
        own_input = 0 if job.is_fused or sizes.stream == WIDE else stream
        mixer_norms = max(layer.norms // 2, 1) if layer.mixer else 0
        mixer = own_input + mixer_norms * norm + self.mixers.saved(layer)
        before_mlp = mixer + (layer.norms - mixer_norms) * norm
        copies = self._weight_copies(layer)

        def moments() -> Iterator[Moment]:
            """Each holds the gradient of the layer's output too."""
            dequantised = Usage(weights=layer.weights.largest * sizes.compute * bool(job.model.quantised_bytes))
            for moment in self._mlps.backward(layer):
                yield moment.plus(dequantised, Usage(copies, activations=before_mlp + stream))
            of_mlp = layer.weights.trained - layer.trained_in_mixer
            in_norm = before_mlp + 2 * stream + sizes.norm_backward
            yield Moment("second norm", Usage(activations=in_norm), of_mlp)
            mixer_copies = layer.trained_in_mixer * sizes.compute * sizes.saves_weight_copies
            for moment in self.mixers.backward(layer):
                yield moment._replace(gradients=of_mlp).plus(Usage(mixer_copies, activations=mixer + stream))

        results = self.mixers.attention_results(layer)
        return LayerBytes(
            checkpoint=stream + results * job.options.parallel.keep_attention_results,
            whole=before_mlp + self._mlps.saved(layer),
            copies=copies,
            products=self._products(layer),
            forward=Usage(activations=3 * stream + results + self._mlps.in_forward(layer)),
            backward=tuple(moments()),
        )

    def of_head(self) -> tuple[Usage, Usage]:
        """Return what is held while it sweeps over its chunks, and in the backward pass of the norm before it."""
        job, model, sizes = self._job, self._job.model, self._sizes
        values = model.vocabulary * model.hidden
        is_trained = model.head.trained >= values
        norm = self._load.tokens * sizes.norm(model.hidden, sizes.stream, is_trained=model.layers[-1].trains_norms)
        # The labelled tokens' hidden states, their gradient in float32, and any cast to the compute type.
        inputs = self._load.labelled * model.hidden * (sizes.stream + WIDE + sizes.compute * sizes.casts_stream)
        sweeping = Usage(
            weights=values * sizes.compute * (is_trained and job.types.has_autocast_copies),
            gradients=values * WIDE * is_trained,
            activations=norm + self.stream,
            head=inputs + self._logits(is_trained=is_trained) * model.vocabulary,
        )
        return sweeping, Usage(activations=norm + self.stream + sizes.norm_backward)

    def _logits(self, *, is_trained: bool) -> float:
        """Return the bytes for each entry of the vocabulary."""
        job, size, labelled = self._job, self._sizes.compute, self._load.labelled
        if not job.is_shardable:
            return self._load.tokens * (size + 3 * WIDE)
        if not job.model.has_plain_head:
            return min(labelled, CHUNK_TOKENS) * 3 * WIDE
        if size == WIDE:
            return min(labelled, CHUNK_TOKENS) * size
        chunk = min(labelled, FUSED_CHUNK_TOKENS if job.is_fused else CHUNK_TOKENS)
        upcast_logits = 0 if job.is_fused else chunk * WIDE
        # Only the fused head on a GPU adds its product straight into the weight's gradient. The CPU upcasts it first.
        has_product = is_trained and not (job.is_fused and job.uses_gpu)
        product = job.model.hidden * (size + WIDE * (not job.uses_gpu)) * has_product
        return chunk * size + max(upcast_logits, product)

    def _weight_copies(self, layer: Layer) -> float:
        """Stock products save autocast's copy of their weight, and PEFT adapts experts by a merged copy."""
        copies = layer.weights.trained * self._sizes.saves_weight_copies
        if layer.experts and layer.experts.is_adapted:
            copies += layer.experts.weights.frozen
        return copies * self._sizes.compute

    def _products(self, layer: Layer) -> tuple[Product, ...]:
        job = self._job
        if not job.is_fused or job.options.model.enable_liger_kernel or job.model.quantised_bytes:
            return ()
        products = layer.recomputed_products(with_mlp=not job.options.model.tiled_mlp)
        return tuple(Product(width * self._load.tokens * self._sizes.compute, depth) for width, depth in products)
