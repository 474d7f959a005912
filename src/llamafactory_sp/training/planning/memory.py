"""A step's peak: the largest of the moments at which it can lie."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate

from llamafactory_sp.training.planning.activations import Activations, LayerBytes
from llamafactory_sp.training.planning.engines import Place, engine_model
from llamafactory_sp.training.planning.hardware import GIB
from llamafactory_sp.training.planning.job import WIDE, Job
from llamafactory_sp.training.planning.usage import Usage
from llamafactory_sp.training.planning.weights import Weights
from llamafactory_sp.training.planning.workload import Load

_NOTHING = Weights(0, 0, 0, 0)


class Memory:
    """Of the fullest card. A budget that the run finds for itself takes only what is free, and so is left out."""

    def __init__(self, job: Job, load: Load | None = None) -> None:
        self.job, self.engine = job, engine_model(job)
        self._activations = Activations(job, load or job.workload.fullest(job.batching))
        of_kind = {layer: self._activations.of_layer(layer) for layer in set(job.model.layers)}
        self._layers = [of_kind[layer] if layer.has_backward else None for layer in job.model.layers]

    @cached_property
    def moments(self) -> dict[str, Usage]:
        resting = self.engine.resting()
        if not self.job.uses_gpu:
            resting = resting.plus(self.engine.on_host())
        moments = {"the start": self.engine.starting()}
        if reference := self.job.reference:
            weights = Usage(weights=self.engine.holding_frozen(reference.weights))
            if self.job.holds_reference:
                moments["the start"] = moments["the start"].plus(weights)
                resting = resting.plus(weights)
            elif self.job.options.preference.ref_model:  # it has left when the trained model loads
                moments["the reference model's pass"] = weights.plus(self._activations.without_gradients(reference))
        return moments | {name: resting.plus(usage) for name, usage in self._moments()}

    @cached_property
    def peak_moment(self) -> str:
        return max(self.moments, key=lambda name: self.moments[name].total)

    @property
    def peak(self) -> Usage:
        return self.moments[self.peak_moment]

    @property
    def most(self) -> Usage:
        """Of each kind, at any moment."""
        return Usage._make(map(max, *self.moments.values()))

    @property
    def offloaded(self) -> float:
        """The bytes that the ranks of one machine keep on its host while they train."""
        job = self.job
        if not job.uses_gpu:
            return 0
        checkpoints = self.checkpointed if job.offloads_checkpoints and job.checkpoints else 0
        return job.cluster.local_ranks * (checkpoints + self.engine.on_host().total)

    @property
    def host(self) -> float:
        """The most bytes on one host: what is offloaded, or what loading the weights takes before that."""
        return max(self.offloaded, self.engine.loading()) if self.job.uses_gpu else 0

    @property
    def fits_host(self) -> bool:
        return self.host <= self.job.cluster.usable_host_bytes

    @property
    def fits(self) -> bool:
        return self.peak.total <= self.job.cluster.usable_bytes and self.fits_host

    @property
    def checkpointed(self) -> float:
        return sum(layer.checkpoint for layer in self._layers if layer)

    def kept(self, budget: float) -> list[bool]:
        """Which layers skip recomputation, as `ActivationBudget` chooses them."""
        job, every = self.job, self.job.checkpointing_settings.get("every_n_layers", 1)
        kept = [not job.checkpoints or number % every > 0 for number in range(len(self._layers))]
        is_held = not job.offloads_checkpoints
        total = self.checkpointed * is_held
        for number, layer in reversed(list(enumerate(self._layers))):
            total += layer.kept + layer.copies - layer.checkpoint * is_held if layer else 0
            if total > budget:
                break
            kept[number] = True
        return kept

    def _moments(self) -> Iterator[tuple[str, Usage]]:
        job, model, engine = self.job, self.job.model, self.engine
        kept = self.kept((job.options.model.activation_budget_gib or 0) * GIB)
        left = (self._left(layer, is_kept) for layer, is_kept in zip(self._layers, kept, strict=True))
        before = list(accumulate(left, Usage.plus, initial=Usage(activations=self._activations.positions())))
        yield from self._in_head(before[-1], kept)

        # A tied head's gradient waits for the embedding's.
        size = job.types.trained if job.types.has_autocast_copies else job.types.compute
        waiting = Usage(gradients=model.head.trained * size * model.is_tied)
        done = _NOTHING if model.is_tied else model.head
        # Among layers that are alike, memory changes steadily, so the first and the last decide.
        alike = list(zip(self._layers, kept, strict=True))
        last = {kind: number for number, kind in enumerate(alike)}
        deciding = {*last.values(), *map(alike.index, last)}
        for number in reversed(range(len(kept))):
            weights = model.layers[number].weights
            if number in deciding and (layer := self._layers[number]):
                place = Place(weights, model.layers[number - 1].weights if number else model.embedding, done)
                for name, usage in self._in_layer(number, layer, place):
                    yield f"the backward pass of layer {number + 1}'s {name}", usage.plus(before[number], waiting)
            done = Weights(done.trained + weights.trained, done.frozen + weights.frozen, *weights[2:])
        if model.embedding.trained:
            place = Place(model.embedding, _NOTHING, done)
            own = Usage(gradients=model.embedding.trained * size, activations=self._activations.stream)
            yield "the embedding's backward pass", engine.computing(place).plus(own, waiting)
            yield "reducing the embedding's gradient", engine.reducing(place)
        yield "the optimizer's step", engine.stepping()

    def _left(self, layer: LayerBytes | None, is_kept: bool) -> Usage:
        """On the card, from its forward pass until its backward pass."""
        if not layer:
            return Usage()
        if is_kept:
            return Usage(weights=layer.copies, activations=layer.kept)
        return Usage(activations=0 if self.job.offloads_checkpoints else layer.checkpoint)

    def _in_head(self, saved: Usage, kept: list[bool]) -> Iterator[tuple[str, Usage]]:
        model, engine = self.job.model, self.engine
        place, (sweeping, in_norm) = Place(model.head, _NOTHING, _NOTHING), self._activations.of_head()
        # Autocast holds its copies of all trained weights until the forward pass ends.
        cached = sum(layer.copies for layer, is_kept in zip(self._layers, kept, strict=True) if layer and not is_kept)
        yield "the head", saved.plus(engine.computing(place), sweeping, Usage(weights=cached))
        place = place._replace(following=model.layers[-1].weights)
        gradient = engine.holding(place, model.head.trained)
        narrowing = model.head.trained * WIDE * (gradient < model.head.trained * WIDE)
        yield "the head's backward pass", saved.plus(engine.computing(place), Usage(gradients=gradient + narrowing))
        yield "the last norm's backward pass", saved.plus(engine.computing(place), in_norm, Usage(gradients=gradient))
        if not model.is_tied:
            passing = Usage(activations=2 * self._activations.stream)
            yield "reducing the head's gradient", saved.plus(engine.reducing(place), passing)

    def _in_layer(self, number: int, layer: LayerBytes, place: Place) -> Iterator[tuple[str, Usage]]:
        engine, trained = self.engine, place.weights.trained
        # An offloaded checkpoint returns while the layer after it runs.
        early = Usage(activations=layer.checkpoint * self.job.offloads_checkpoints)
        computing = engine.computing(place).plus(early)
        mixer = sum(one.inputs * one.outputs for one in self.job.model.layers[number].mixer if one.is_trained)
        first, of_mlp = engine.holding(place, place.weights.largest_trained), engine.holding(place, trained - mixer)
        yield "MLP", computing.plus(layer.in_mlp, Usage(layer.copies, first))
        yield "attention", computing.plus(layer.in_mixer, Usage(layer.copies * mixer / max(trained, 1), of_mlp))
        yield "gradients", engine.reducing(place).plus(early, Usage(activations=self._activations.stream))
