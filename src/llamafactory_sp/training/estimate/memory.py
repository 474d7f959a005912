"""A step's peak: the largest of the moments at which it can lie."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate

from llamafactory_sp.models.memory.activation_budget import Footprint, Keeping, choose_keeping
from llamafactory_sp.training.estimate.activations import Activations, LayerBytes
from llamafactory_sp.training.estimate.engines import Place, engine_model
from llamafactory_sp.training.estimate.hardware import GIB
from llamafactory_sp.training.estimate.job import WIDE, Job
from llamafactory_sp.training.estimate.skeleton import Layer
from llamafactory_sp.training.estimate.tower_bytes import TowerBytes
from llamafactory_sp.training.estimate.usage import Usage
from llamafactory_sp.training.estimate.weights import Weights
from llamafactory_sp.training.estimate.workload import Load

_NOTHING = Weights()


class Memory:
    """Of the fullest card. A budget that the run finds for itself takes only what is free, and so is left out."""

    def __init__(self, job: Job, load: Load | None = None) -> None:
        self.job, self.engine = job, engine_model(job)
        load = load or job.workload.fullest(job.batching)
        self._activations = Activations(job, load)
        self._tower = TowerBytes(job, load)
        self._kinds = set(job.model.layers)
        of_kind = {layer: self._activations.of_layer(layer) for layer in self._kinds}
        self._last_forward = of_kind[job.model.layers[-1]].forward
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

    def keeping(self, budget: float) -> list[Keeping]:
        """Return what each layer keeps, as the run would choose it under this activation budget."""
        job = self.job
        every = job.checkpointing_settings.get("every_n_layers", 1)
        chosen = [Keeping()] * len(self._layers)
        if budget > 0 and job.checkpoints and job.is_shardable:
            is_offloaded = job.offloads_checkpoints
            footprints = [one.footprint(is_offloaded=is_offloaded) if one else Footprint(0, 0) for one in self._layers]
            chosen = choose_keeping(footprints, budget)
        whole = Keeping(is_whole=True)
        return [whole if not job.checkpoints or number % every else own for number, own in enumerate(chosen)]

    def kept_multiplications(self, number: int, keeping: Keeping) -> float:
        """Return the multiplications that a layer's kept products spare."""
        layer = self._layers[number]
        products = [layer.products[place] for place in keeping.products] if layer else []
        return sum(product.bytes * product.depth for product in products) / self.job.types.compute

    def _moments(self) -> Iterator[tuple[str, Usage]]:
        job, model, engine = self.job, self.job.model, self.engine
        keeping = self.keeping((job.options.model.activation_budget_gib or 0) * GIB)
        left = [self._left(layer, own) for layer, own in zip(self._layers, keeping, strict=True)]
        # The buffers for the ring's keys stay from the first layer on, and those for their gradients come later.
        key_buffers = Usage(ring=2 * job.types.compute * self._activations.mixers.ring_values(self._kinds))
        stored_keys = self._activations.mixers.stored_keys(self._kinds)
        always = key_buffers.plus(Usage(activations=self._activations.positions() + stored_keys + self._tower.left()))
        before = list(accumulate(left, Usage.plus, initial=always))
        if in_tower := self._tower.in_forward():
            yield "the vision tower", engine.in_tower(_NOTHING).plus(Usage(activations=in_tower))
        images = Usage(activations=self._tower.inputs())
        yield "the last layer's forward pass", before[-2].plus(engine.ending_forward(), self._last_forward, images)
        yield from self._in_head(before[-1], images)

        # A tied head's gradient waits for the embedding's.
        size = job.types.trained if job.types.has_autocast_copies else job.types.compute
        waiting = Usage(gradients=model.head.trained * size * model.is_tied)
        done = _NOTHING if model.is_tied else model.head
        previous = done
        deciding = self._deciding_layers(keeping)
        finished: set[Layer] = set()
        for number, sizes in reversed(list(enumerate(model.layers))):
            layer = self._layers[number]
            if layer and number in deciding:
                following = model.layers[number - 1].weights if number else model.embedding
                place = Place(sizes.weights, following, done, previous)
                # Keys and values that a recomputation has stored keep the inputs of their norms alive.
                stored_inputs = Usage(activations=self._activations.mixers.stored_keys(finished))
                around = before[number].plus(waiting, stored_inputs, self._returning(number - 1, keeping))
                for name, usage in self._in_layer(sizes, layer, place, finished):
                    yield f"the backward pass of layer {number + 1}'s {name}", usage.plus(around)
            if layer:
                finished.add(sizes)
            previous = sizes.weights
            done = Weights(done.trained + sizes.weights.trained, done.frozen + sizes.weights.frozen, *sizes.weights[2:])

        ring = key_buffers.plus(self._gradient_buffers(finished))
        if model.embedding.trained:
            place = Place(model.embedding, _NOTHING, done, previous)
            own = Usage(gradients=model.embedding.trained * size, activations=self._activations.stream)
            tower = Usage(activations=self._tower.left())
            yield "the embedding's backward pass", engine.computing(place).plus(own, waiting, ring, tower)
            yield "reducing the embedding's gradient", engine.reducing(place).plus(ring, tower)
        if in_tower := self._tower.in_backward():
            yield "the vision tower's backward pass", engine.in_tower(done).plus(Usage(activations=in_tower), ring)
        # DeepSpeed takes its step before the micro-batch's graph is freed.
        yield "the optimizer's step", engine.stepping().plus(ring if job.deepspeed else Usage())

    def _deciding_layers(self, keeping: list[Keeping]) -> set[int]:
        """Among layers that are alike memory changes steadily, so only those at either end can hold the peak."""
        alike: dict[tuple[int, Keeping], list[int]] = {}
        for number, (layer, own) in enumerate(zip(self._layers, keeping, strict=True)):
            alike.setdefault((id(layer), own), []).append(number)
        return {number for numbers in alike.values() for number in (*numbers[:2], *numbers[-2:])}

    def _left(self, layer: LayerBytes | None, keeping: Keeping) -> Usage:
        """Return what stays on the card from a layer's forward pass until its backward pass."""
        if not layer:
            return Usage()
        if keeping.is_whole:
            return Usage(weights=layer.copies, activations=layer.whole)
        products = sum(layer.products[number].bytes for number in keeping.products)
        return Usage(activations=products + (0 if self.job.offloads_checkpoints else layer.checkpoint))

    def _returning(self, number: int, keeping: list[Keeping]) -> Usage:
        """An offloaded checkpoint returns while the layer after it runs backward."""
        layer = self._layers[number] if number >= 0 else None
        is_offloaded = self.job.offloads_checkpoints and not keeping[number].is_whole
        return Usage(activations=layer.checkpoint if layer and is_offloaded else 0)

    def _gradient_buffers(self, layers: set[Layer]) -> Usage:
        return Usage(ring=2 * WIDE * self._activations.mixers.ring_values(layers))

    def _in_head(self, saved: Usage, images: Usage) -> Iterator[tuple[str, Usage]]:
        model, engine = self.job.model, self.engine
        sweeping, in_norm = self._activations.of_head()
        yield "the head", saved.plus(engine.in_head(), sweeping, images)
        place = Place(model.head, model.layers[-1].weights, _NOTHING)
        gradient = engine.holding(place, model.head.trained)
        downcasting = model.head.trained * WIDE * (gradient < model.head.trained * WIDE)
        yield "the head's backward pass", saved.plus(engine.computing(place), Usage(gradients=gradient + downcasting))
        yield "the last norm's backward pass", saved.plus(engine.computing(place), in_norm, Usage(gradients=gradient))
        if not model.is_tied:
            passing = Usage(activations=2 * self._activations.stream)
            yield "reducing the head's gradient", saved.plus(engine.reducing(place), passing)

    def _in_layer(
        self, sizes: Layer, layer: LayerBytes, place: Place, finished: set[Layer]
    ) -> Iterator[tuple[str, Usage]]:
        """`finished` holds the kinds of layers whose backward pass has run."""
        engine = self.engine
        computing = engine.computing(place)
        before_attention = self._gradient_buffers(finished)
        from_attention = self._gradient_buffers(finished | {sizes})
        for name, usage, gradients in layer.backward:
            buffers = from_attention if name == "attention" else before_attention
            yield name, computing.plus(usage, buffers, Usage(gradients=engine.holding(place, gradients)))
        yield "gradients", engine.reducing(place).plus(from_attention, Usage(activations=self._activations.stream))
