"""What a layer's MLP and its routed experts hold, with or without tiles."""

from collections.abc import Iterator
from typing import NamedTuple

from llamafactory_sp.training.estimate.job import WIDE, Job
from llamafactory_sp.training.estimate.skeleton import Experts, Layer
from llamafactory_sp.training.estimate.tensor_sizes import Moment, TensorSizes
from llamafactory_sp.training.estimate.usage import Usage
from llamafactory_sp.training.estimate.workload import Load


class _ActivationBytes(NamedTuple):
    """For each value of an activation function's result, without that result."""

    saved: float
    in_backward: float
    """What its backward pass adds, with the gradient that arrives."""


class MlpBytes:
    """Public methods return bytes for the whole shard, and private ones for each token."""

    def __init__(self, job: Job, load: Load, sizes: TensorSizes) -> None:
        self._job = job
        self._sizes = sizes
        tiles = job.tiles(load.tokens)
        self._is_tiled = tiles > 1
        self._tokens = load.tokens / tiles
        """Those that the MLP takes at once."""

    def saved(self, layer: Layer) -> float:
        if self._is_tiled:  # each tile is a checkpoint, which holds its input alone
            return self._sizes.hidden_state if layer.mlp or layer.experts else 0
        return self._tokens * self._saved(layer)

    def in_forward(self, layer: Layer) -> float:
        """Return the most that a forward pass holds which saves nothing."""
        dense = sum(one.inputs if one.is_last else one.outputs for one in layer.mlp)
        routed = 0
        if experts := layer.experts:
            routed = experts.picks * (experts.first_width + experts.width + self._job.model.hidden)
        return self._tokens * max(dense, routed) * self._sizes.compute

    def backward(self, layer: Layer) -> Iterator[Moment]:
        # Under tiles their inputs stay and the gradients of those gather, as do the weights' gradients.
        around_tiles = 2 * self.saved(layer) - self._tokens * self._job.model.hidden * self._sizes.stream
        for moment in self._backward(layer):
            usage = moment.usage._replace(activations=self._tokens * moment.usage.activations)
            if not self._is_tiled:
                yield moment._replace(usage=usage)
                continue
            usage = usage.plus(Usage(activations=around_tiles, gradients=self._tile_gradients(moment)))
            yield Moment(moment.name, usage, layer.weights.trained - layer.trained_in_mixer)

    def _tile_gradients(self, moment: Moment) -> float:
        """A later tile's gradient of a weight stands beside the sum of the earlier ones, until autograd adds it."""
        types = self._job.types
        return moment.gradients * (types.trained if types.has_autocast_copies else types.compute)

    def _backward(self, layer: Layer) -> Iterator[Moment]:
        """The usages' activations are for each token."""
        size = self._sizes.compute
        saved = self._saved(layer)
        last = [projection for projection in layer.mlp if projection.is_last]
        if last:
            width = sum(projection.inputs for projection in last)
            # The last projection's input is freed before the activation's gradients are made.
            freed = size * any(projection.needs_input for projection in last)
            added = width * (self._activation(layer, is_routed=False).in_backward - freed)
            if self._sizes.saves_weight_copies and any(projection.rank for projection in last):
                # PEFT upcasts an adapter's input, and dropout makes another tensor of that type.
                upcasts = 1 + any(projection.has_dropout for projection in last)
                added = max(added, width * (size + upcasts * WIDE) + self._job.model.hidden * size)
            trained = sum(projection.inputs * projection.outputs for projection in last if projection.is_trained)
            yield Moment("MLP", Usage(activations=saved + added), trained)
        if layer.experts and self._job.is_fused:
            yield from self._fused_experts_backward(layer, layer.experts, saved)
        elif experts := layer.experts:
            rows = experts.picks * self._job.model.hidden * size
            inner = experts.picks * experts.width * size
            added = max(2 * rows, 3 * inner - rows)
            yield Moment("experts", Usage(activations=saved + added), experts.weights.largest_trained)

    def _fused_experts_backward(self, layer: Layer, experts: Experts, saved: float) -> Iterator[Moment]:
        """A row is one pick of one token. Each product's backward pass spreads the tokens into rows again."""
        size = self._sizes.compute
        hidden = self._job.model.hidden * size
        rows = experts.picks * hidden
        inner = experts.picks * experts.width
        activation = self._activation(layer, is_routed=True)
        result = inner * size * experts.has_gradients
        first = experts.weights.largest
        second = experts.matrices - first

        def moment(name: str, per_token: float, done: int, fresh: int) -> Moment:
            """`done` counts the values whose gradient has been handed on, and `fresh` those of this product's."""
            if experts.is_adapted:  # the merged copy of a matrix gives way to its gradient
                return Moment(name, Usage(gradients=fresh * size, activations=per_token))
            is_trained = experts.weights.trained > 0
            return Moment(name, Usage(gradients=fresh * size * is_trained, activations=per_token), done * is_trained)

        if experts.has_biases:  # as it is recomputed: the first product, each row's bias, and their sum
            yield moment("experts' biases", saved + 2 * experts.picks * experts.first_width * size + hidden, 0, 0)
        yield moment("experts' second product", saved + rows + inner * size, 0, second)
        yield moment("experts' activation", saved - result + inner * activation.in_backward, second, 0)
        rest = saved - result - inner * activation.saved
        in_first = experts.picks * experts.first_width * size + rows + hidden
        yield moment("experts' first product", rest + in_first, second, first)
        if experts.weights.trained and self._job.types.has_autocast_copies and not experts.is_adapted:
            yield moment("experts' gradient, as it is upcast", rest + hidden, experts.matrices, first)

    def _saved(self, layer: Layer) -> float:
        sizes = self._sizes
        width = sum(projection.inputs for projection in layer.mlp if projection.is_last)
        saved = sizes.inputs(layer.mlp) + width * self._activation(layer, is_routed=False).saved
        experts = layer.experts
        if not experts:
            return saved
        hidden = self._job.model.hidden * sizes.compute
        inner = experts.picks * experts.width
        saved += inner * (self._activation(layer, is_routed=True).saved + sizes.compute * experts.has_gradients)
        saved += experts.total * WIDE  # the router's probabilities
        if self._job.is_fused:
            is_input_saved = any(projection.needs_input for projection in layer.mlp)
            return saved + hidden * (experts.has_gradients and not is_input_saved)
        # transformers sorts a copy of each token for each pick, and weighs the rows of the second product.
        return saved + hidden + experts.picks * hidden * (1 + experts.has_gradients)

    def _activation(self, layer: Layer, *, is_routed: bool) -> _ActivationBytes:
        job = self._job
        size = self._sizes.compute
        if job.model.activation == "relu2" and job.is_fused:
            # The routing weights are a product of their own, which saves the result and has two gradients.
            return _ActivationBytes(size * (1 + is_routed), size * (2 + is_routed))
        # On a GPU autocast raises to a power in float32, and all that follows from the power stays so.
        power = WIDE if job.uses_gpu and job.uses_autocast else size
        if job.model.activation == "relu2":
            return _ActivationBytes(size + power * (power != size) + size * is_routed, 4 * power)
        if job.model.activation == "gelu_new":  # written out, with a cube and a tanh
            return _ActivationBytes(size + 3 * power, size + 3 * power)
        if is_routed and layer.experts and layer.experts.has_biases and not job.is_fused:
            # Stock gpt-oss saves both halves, and then each factor of its clamped gate.
            return _ActivationBytes(7 * size, 3 * size)
        if not is_routed and not layer.has_gated_mlp:
            return _ActivationBytes(size, 2 * size)
        if not (job.is_fused and (is_routed or layer.has_fusable_mlp)):
            return _ActivationBytes(3 * size, 3 * size)
        # The fused function copies a gate that comes out of one projection with the values.
        is_joint = not is_routed and sum(not projection.is_last for projection in layer.mlp) == 1
        return _ActivationBytes(2 * size, (5 if is_joint else 3) * size)
