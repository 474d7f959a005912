"""What a layer's MLP and its routed experts hold, with or without tiles."""

from collections.abc import Iterator
from typing import NamedTuple

from llamafactory_sp.training.estimate.job import FLOAT32_BYTES, Job
from llamafactory_sp.training.estimate.layers import Experts, Layer
from llamafactory_sp.training.estimate.load import Load
from llamafactory_sp.training.estimate.tensor_sizes import Moment, TensorSizes
from llamafactory_sp.training.estimate.usage import Usage


class _ActivationBytes(NamedTuple):
    """The bytes that an activation function needs for each value of its result, without that result."""

    saved: float
    in_backward: float
    """What its backward pass adds, with the gradient that arrives."""


class MlpBytes:
    """The memory of MLPs. Public methods return bytes for the whole shard, and private ones for each token."""

    def __init__(self, job: Job, load: Load, sizes: TensorSizes) -> None:
        self._job = job
        self._sizes = sizes
        tiles = job.tiles(load.tokens)
        self._is_tiled = tiles > 1
        self._tokens = load.tokens / tiles
        """The tokens that the MLP takes at once."""
        self._exchanges = job.expert_parallel_size > 1
        self._expert_load = min(job.expert_load, job.expert_parallel_size)

    def trained_values(self, layer: Layer) -> int:
        """Return the number of gradient values that a rank has once the MLP's backward pass is over."""
        later = layer.trained_in_mixer + (layer.ngrams.weights.trained if layer.ngrams else 0)
        return layer.weights.on_one_rank(self._job.expert_parallel_size).trained - later

    def saved(self, layer: Layer) -> float:
        if self._is_tiled:  # each tile is a checkpoint, which holds its input alone
            return self._sizes.hidden_state if layer.mlp or layer.experts else 0
        return self._tokens * self._saved(layer)

    def in_forward(self, layer: Layer) -> float:
        """Return the peak of a forward pass that saves nothing."""
        dense = sum(projection.inputs if projection.is_last else projection.outputs for projection in layer.mlp)
        routed = 0.0
        experts = layer.experts
        if experts:
            # Under expert parallelism, the rows that arrive and those that leave stand beside the product's own.
            row_tensors = 1
            if self._exchanges:
                row_tensors = 4 if experts.adapter else 3
            routed = self._rows(experts) * (experts.first_width + experts.width + row_tensors * self._job.model.hidden)
        return self._tokens * max(dense, routed) * self._sizes.compute

    def backward(self, layer: Layer) -> Iterator[Moment]:
        """Yield the moments of the MLP's backward pass at which its peak can lie."""
        # Under tiling, all tiles' inputs stay, and so do the input gradients of the tiles that have finished.
        around_tiles = 2 * self.saved(layer) - self._tokens * self._job.model.hidden * self._sizes.residual
        for moment in self._backward(layer):
            usage = moment.usage._replace(activations=self._tokens * moment.usage.activations)
            if not self._is_tiled:
                yield moment._replace(usage=usage)
                continue
            usage = usage.plus(Usage(activations=around_tiles, gradients=self._tile_gradients(moment)))
            yield Moment(moment.name, usage, self.trained_values(layer))

    def _rows(self, experts: Experts) -> float:
        """Return how many rows the rank's experts get for each of its tokens. A row is one pick of one token."""
        return experts.top_k * self._expert_load

    def _expert_inputs(self, experts: Experts) -> float:
        """Return how many values the experts take in. Under expert parallelism each row arrives as a token."""
        hidden = self._job.model.hidden
        return self._rows(experts) * hidden if self._exchanges else hidden

    def _tile_gradients(self, moment: Moment) -> float:
        """A later tile's gradient of a weight stands beside the sum of the earlier ones, until autograd adds it."""
        return moment.gradients * self._job.types.gradient

    def _backward(self, layer: Layer) -> Iterator[Moment]:
        """Yield the moments for one tile, with their activations in bytes for each token."""
        size = self._sizes.compute
        saved = self._saved(layer)
        last = [projection for projection in layer.mlp if projection.is_last]
        if last:
            width = sum(projection.inputs for projection in last)
            # The last projection's input is freed before the activation's gradients are made.
            freed = size if any(projection.needs_input for projection in last) else 0
            added = width * (self._activation(layer, is_routed=False).in_backward - freed)
            if self._sizes.saves_weight_copies and any(projection.rank for projection in last):
                # PEFT upcasts an adapter's input, and dropout makes another tensor of that type.
                upcasts = 2 if any(projection.has_dropout for projection in last) else 1
                added = max(added, width * (size + upcasts * FLOAT32_BYTES) + self._job.model.hidden * size)
            trained = sum(projection.inputs * projection.outputs for projection in last if projection.is_trained)
            yield Moment("MLP", Usage(activations=saved + added), trained)
        experts = layer.experts
        if experts and self._is_grouped(experts):
            yield from self._fused_experts_backward(layer, experts, saved)
        elif experts:
            rows = self._rows(experts) * self._job.model.hidden * size
            inner = self._rows(experts) * experts.width * size
            added = max(2 * rows, 3 * inner - rows)
            largest = experts.weights.largest_trained // self._job.expert_parallel_size
            yield Moment("experts", Usage(activations=saved + added), largest)

    def _is_grouped(self, experts: Experts) -> bool:
        """Return whether the experts run on our grouped products, which adapted and quantised ones always do."""
        return self._job.is_fused or experts.adapter > 0 or self._job.model.quantises_experts

    def _fused_experts_backward(self, layer: Layer, experts: Experts, saved: float) -> Iterator[Moment]:
        """Each product's backward pass makes the rows again."""
        size = self._sizes.compute
        inputs = self._expert_inputs(experts) * size
        rows = self._rows(experts) * self._job.model.hidden * size
        arrived = rows if self._exchanges else 0  # the gradient of the results
        inner = self._rows(experts) * experts.width
        first_result = self._rows(experts) * experts.first_width * size
        activation = self._activation(layer, is_routed=True)
        result = inner * size if experts.needs_inputs else 0
        matrices = experts.matrices // self._job.expert_parallel_size
        first = experts.weights.largest // self._job.expert_parallel_size
        second = matrices - first

        def moment(name: str, per_token: float, done: int, fresh: int) -> Moment:
            """`done` counts the gradient values that the engine has, and `fresh` those being computed."""
            if experts.weights.trained:
                return Moment(name, Usage(gradients=fresh * size, activations=per_token), done)
            return Moment(name, Usage(activations=per_token))

        if experts.has_biases:  # as it is recomputed: the first product, each row's bias, and their sum
            yield moment("experts' biases", saved - result + 2 * first_result + inputs, done=0, fresh=0)
        yield moment("experts' second product", saved + arrived + rows + inner * size, done=0, fresh=second)
        yield moment("experts' activation", saved - result + inner * activation.in_backward, done=second, fresh=0)
        rest = saved - result - inner * activation.saved
        input_gradients = 2 if experts.adapter else 1
        in_first = first_result + rows + input_gradients * inputs
        yield moment("experts' first product", rest + in_first, done=second, fresh=first)
        if experts.weights.trained and self._job.types.has_autocast_copies:
            yield moment("experts' gradient, as it is upcast", rest + inputs, done=matrices, fresh=first)

    def _saved(self, layer: Layer) -> float:
        sizes = self._sizes
        width = sum(projection.inputs for projection in layer.mlp if projection.is_last)
        saved = sizes.saved_inputs(layer.mlp) + width * self._activation(layer, is_routed=False).saved
        experts = layer.experts
        if not experts:
            return saved
        hidden = self._job.model.hidden * sizes.compute
        inputs = self._expert_inputs(experts)
        inner = self._rows(experts) * experts.width
        saved += inner * self._activation(layer, is_routed=True).saved
        saved += experts.total * FLOAT32_BYTES  # the router's probabilities
        if experts.needs_inputs:  # the second product's input
            saved += inner * sizes.compute
        if experts.has_dropout:
            saved += (inputs + inner) * sizes.mask
        if self._is_grouped(experts):
            is_own_input = self._exchanges or experts.has_dropout
            is_input_saved = any(projection.needs_input for projection in layer.mlp)
            if experts.needs_inputs and (is_own_input or not is_input_saved):
                saved += inputs * sizes.compute
            return saved
        # transformers weighs the rows of the second product, and sorts a copy of each token for each expert.
        row_tensors = 2 if experts.needs_inputs else 1
        return saved + hidden + row_tensors * self._rows(experts) * hidden

    def _activation(self, layer: Layer, *, is_routed: bool) -> _ActivationBytes:
        job = self._job
        size = self._sizes.compute
        # Under relu2 the routing weights are a product of their own, which saves the result and has two gradients.
        routing = size if is_routed else 0
        if job.model.activation == "relu2" and job.is_fused:
            return _ActivationBytes(size + routing, 2 * size + routing)
        # On a GPU autocast raises to a power in float32, and all that follows from the power stays so.
        power = FLOAT32_BYTES if job.uses_gpu and job.uses_autocast else size
        if job.model.activation == "relu2":
            upcast_copy = power if power != size else 0
            return _ActivationBytes(size + upcast_copy + routing, 4 * power)
        if job.model.activation == "gelu_new":  # written out, with a cube and a tanh
            return _ActivationBytes(size + 3 * power, size + 3 * power)
        if is_routed and layer.experts and layer.experts.has_biases and not job.is_fused:
            # Stock gpt-oss saves both halves, and then each factor of its clamped gate.
            return _ActivationBytes(7 * size, 3 * size)
        is_clamped = layer.experts.is_clamped if is_routed and layer.experts else layer.has_clamped_mlp
        if is_clamped:  # both halves before and after the clamp, and the activated gate
            return _ActivationBytes(5 * size + routing, 3 * size)
        if not is_routed and not layer.has_gated_mlp:
            return _ActivationBytes(size, 2 * size)
        if not (job.is_fused and (is_routed or layer.has_fusable_mlp)):
            return _ActivationBytes(3 * size, 3 * size)
        # The fused function copies a gate that comes out of one projection with the values.
        up_projections = [projection for projection in layer.mlp if not projection.is_last]
        if not is_routed and len(up_projections) == 1:
            return _ActivationBytes(2 * size, 5 * size)
        return _ActivationBytes(2 * size, 3 * size)
