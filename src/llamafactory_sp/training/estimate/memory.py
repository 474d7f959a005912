"""Estimate a step's peak memory, as the largest usage among the moments at which the peak can lie.

Those moments are the handing out of the weights, a teacher's pass, the vision tower's passes, the head, several points
in a layer's backward pass, the embedding's backward pass, and the optimizer's step. An automatic activation budget is
left out, since it takes only memory that is free. The attention kernels' workspace is counted from their source, and
the traced card of the tests cannot confirm it.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate

from llamafactory_sp.devices.hardware import GIB
from llamafactory_sp.models.memory.activation_budget import Footprint, Keeping, choose_keeping
from llamafactory_sp.training.estimate.activations import Activations, LayerBytes
from llamafactory_sp.training.estimate.engines import engine_model
from llamafactory_sp.training.estimate.engines.ddp import Position
from llamafactory_sp.training.estimate.job import FLOAT32_BYTES, Job
from llamafactory_sp.training.estimate.layers import Layer
from llamafactory_sp.training.estimate.load import Load
from llamafactory_sp.training.estimate.teacher import TeacherBytes
from llamafactory_sp.training.estimate.tower_bytes import TowerBytes
from llamafactory_sp.training.estimate.usage import Usage
from llamafactory_sp.training.estimate.weights import Weights

_NOTHING = Weights()


class Memory:
    """The memory of the fullest card.

    An activation budget that the run finds for itself takes only what is free, and so is left out.
    """

    def __init__(self, job: Job, load: Load | None = None) -> None:
        self.job = job
        self.engine = engine_model(job)
        load = load or job.workload.fullest(job.batching)
        self._activations = Activations(job, load)
        self._tower = TowerBytes(job, load)
        self.teacher = TeacherBytes(job.teacher_job, load) if job.teacher_job else None
        self._distinct_layers = set(job.model.layers)
        bytes_of = {layer: self._activations.of_layer(layer) for layer in self._distinct_layers}
        self._last_forward = bytes_of[job.model.layers[-1]].forward
        self._layer_bytes = [bytes_of[layer] if layer.has_backward else None for layer in job.model.layers]

    @cached_property
    def moments(self) -> dict[str, Usage]:
        """The usage at each moment, by a name that `plan` prints. It is the highest of the points with that name."""
        moments: dict[str, Usage] = {}
        for name, usage in self.points:
            if name not in moments or usage.total > moments[name].total:
                moments[name] = usage
        return moments

    @cached_property
    def points(self) -> list[tuple[str, Usage]]:
        """Each point at which the peak can lie. A part such as attention has several, under one name."""
        persistent = self.engine.persistent()
        if not self.job.uses_gpu:
            persistent = persistent.plus(self.engine.on_host())
        moments = {"the start": self.engine.at_start()}
        if self.teacher:
            weights = self.teacher.on_card if self.job.uses_gpu else self.teacher.on_card.plus(self.teacher.on_host)
            moments["the start"] = moments["the start"].plus(weights)
            persistent = persistent.plus(weights)
        reference = self.job.reference
        if reference:
            weights = Usage(weights=self.engine.frozen_model_bytes(reference.weights))
            if self.job.holds_reference:
                moments["the start"] = moments["the start"].plus(weights)
                persistent = persistent.plus(weights)
            elif self.job.options.preference.ref_model:  # it is freed before the trained model loads
                moments["the reference model's pass"] = weights.plus(self._activations.without_gradients(reference))
        return [*moments.items(), *((name, persistent.plus(usage)) for name, usage in self._in_step())]

    @cached_property
    def peak_moment(self) -> str:
        return max(self.moments, key=lambda name: self.moments[name].total)

    @property
    def peak(self) -> Usage:
        return self.moments[self.peak_moment]

    @property
    def largest_by_kind(self) -> Usage:
        """The largest usage of each kind, at whichever moment that is."""
        return Usage._make(map(max, *self.moments.values()))

    @property
    def offloaded(self) -> float:
        """The bytes that the ranks of one machine keep on its host while they train."""
        job = self.job
        if not job.uses_gpu:
            return 0
        checkpoints = self.checkpointed if job.offloads_checkpoints and job.checkpoints else 0
        teacher = self.teacher.on_host.total if self.teacher else 0
        return job.cluster.local_ranks * (checkpoints + self.engine.on_host().total + teacher)

    @property
    def host(self) -> float:
        """The most bytes on one host: what is offloaded, or what loading the weights takes before that."""
        return max(self.offloaded, self.loading) if self.job.uses_gpu else 0

    @property
    def loading(self) -> float:
        """The bytes that loading takes on the fullest host. A teacher has left it before the student loads."""
        return max(self.engine.loading_bytes(), self.teacher.engine.loading_bytes() if self.teacher else 0)

    @property
    def fits_host(self) -> bool:
        return self.host <= self.job.cluster.usable_host_bytes

    @property
    def fits(self) -> bool:
        return self.peak.total <= self.job.cluster.usable_bytes and self.fits_host

    @property
    def checkpointed(self) -> float:
        """The bytes of all layers' checkpoints."""
        return sum(layer.checkpoint for layer in self._layer_bytes if layer)

    def keeping(self, budget: float) -> list[Keeping]:
        """Return what each layer keeps, as the run would choose it under this activation budget."""
        job = self.job
        if not job.checkpoints:
            return [Keeping(is_whole=True)] * len(self._layer_bytes)
        chosen = [Keeping()] * len(self._layer_bytes)
        if budget > 0 and job.is_shardable:
            footprints = [
                layer.footprint(is_offloaded=job.offloads_checkpoints) if layer else Footprint(0, 0)
                for layer in self._layer_bytes
            ]
            chosen = choose_keeping(footprints, budget)
        every = job.checkpointing_settings.get("every_n_layers", 1)
        return [kept if index % every == 0 else Keeping(is_whole=True) for index, kept in enumerate(chosen)]

    def kept_multiplications(self, index: int, keeping: Keeping) -> float:
        """Return the multiplications that a layer's kept products save in its recomputation."""
        layer = self._layer_bytes[index]
        if not layer:
            return 0
        products = [layer.products[product_index] for product_index in keeping.products]
        return sum(product.bytes * product.depth for product in products) / self.job.types.compute

    def _in_step(self) -> Iterator[tuple[str, Usage]]:
        """Yield the moments of a step in their order, without the engine's persistent memory."""
        job = self.job
        keeping = self.keeping((job.options.model.activation_budget_gib or 0) * GIB)
        stored_keys = self._activations.mixers.stored_keys(job.model.layers)
        if job.offloads_checkpoints:
            stored_keys += self._activations.mixers.shared_picks(job.model.layers)
        outside_layers = Usage(activations=self._activations.positions() + stored_keys + self._tower.saved())
        saved = [self._saved(layer, kept) for layer, kept in zip(self._layer_bytes, keeping, strict=True)]
        # saved_before[i] is all that is held when layer i starts. The last entry is for the head.
        saved_before = list(accumulate(saved, Usage.plus, initial=self._key_buffers().plus(outside_layers)))

        soft_targets = Usage()
        if self.teacher:
            soft_targets = self.teacher.soft_targets
            accumulated = Usage(gradients=self.engine.in_head().gradients)
            yield "the teacher's pass", max(self.teacher.in_pass(), key=lambda usage: usage.total).plus(accumulated)
        in_tower = self._tower.in_forward()
        if in_tower:
            yield "the vision tower", self.engine.in_tower(_NOTHING).plus(Usage(activations=in_tower), soft_targets)
        inputs = Usage(activations=self._tower.inputs()).plus(soft_targets)
        yield "gathering the last layer", saved_before[-2].plus(self.engine.before_last_forward(), inputs)
        in_last_layer = saved_before[-2].plus(self.engine.in_last_forward(), self._last_forward, inputs)
        yield "the last layer's forward pass", in_last_layer
        yield from self._in_head(saved_before[-1], inputs)
        yield from self._in_backward(saved_before, keeping)

    def _in_head(self, saved: Usage, inputs: Usage) -> Iterator[tuple[str, Usage]]:
        model = self.job.model
        engine = self.engine
        in_head, in_norm = self._activations.of_head()
        yield "the head", saved.plus(engine.in_head(), in_head, inputs)

        position = Position(model.head, following=model.layers[-1].weights, done=_NOTHING)
        computing = saved.plus(engine.while_computing(position))
        gradient = engine.gradient_bytes(position, model.head.trained)
        # The head forms its gradient in float32. If the engine wants 16 bits, both exist for a moment.
        in_float32 = model.head.trained * FLOAT32_BYTES
        while_downcasting = gradient + in_float32 if gradient < in_float32 else gradient
        yield "the head's backward pass", computing.plus(Usage(gradients=while_downcasting))
        yield "the last norm's backward pass", computing.plus(in_norm, Usage(gradients=gradient))
        if not model.is_tied:
            hidden_gradients = Usage(activations=2 * self._activations.hidden_state)
            yield "reducing the head's gradient", saved.plus(engine.while_reducing(position), hidden_gradients)

    def _in_backward(self, saved_before: list[Usage], keeping: list[Keeping]) -> Iterator[tuple[str, Usage]]:
        """Yield the moments from the last layer's backward pass to the optimizer's step."""
        job = self.job
        model = job.model
        engine = self.engine
        tied_gradient = Usage()
        done = model.head
        if model.is_tied:  # the head's gradient waits for the embedding's
            tied_gradient = Usage(gradients=model.head.trained * job.types.gradient)
            done = _NOTHING
        previous = done
        candidates = self._layers_that_can_peak(keeping)
        finished: set[Layer] = set()

        for index in reversed(range(len(model.layers))):
            layer = model.layers[index]
            layer_bytes = self._layer_bytes[index]
            if layer_bytes and index in candidates:
                following = model.layers[index - 1].weights if index > 0 else model.embedding
                position = Position(layer.weights, following, done, previous)
                # Keys and values that a recomputation has stored keep the inputs of their norms alive.
                stored_inputs = Usage(activations=self._activations.mixers.stored_keys(finished))
                around = saved_before[index].plus(tied_gradient, stored_inputs, self._prefetched(index - 1, keeping))
                for name, usage in self._in_layer(layer, layer_bytes, position, finished):
                    yield f"the backward pass of layer {index + 1}'s {name}", usage.plus(around)
            if layer_bytes:
                finished.add(layer)
            previous = layer.weights
            done = previous.after(done)

        ring = self._key_buffers().plus(self._gradient_buffers(finished))
        if model.embedding.trained:
            position = Position(model.embedding, _NOTHING, done, previous)
            own = Usage(
                gradients=model.embedding.trained * job.types.gradient, activations=self._activations.hidden_state
            )
            around = ring.plus(Usage(activations=self._tower.saved()))
            yield "the embedding's backward pass", engine.while_computing(position).plus(own, tied_gradient, around)
            yield "reducing the embedding's gradient", engine.while_reducing(position).plus(around)
        in_tower = self._tower.in_backward()
        if in_tower:
            yield "the vision tower's backward pass", engine.in_tower(done).plus(Usage(activations=in_tower), ring)
        stepping = engine.while_stepping()
        if job.deepspeed:  # it takes its step before the micro-batch's graph is freed
            stepping = stepping.plus(ring)
        yield "the optimizer's step", stepping

    def _in_layer(
        self, layer: Layer, layer_bytes: LayerBytes, position: Position, finished: set[Layer]
    ) -> Iterator[tuple[str, Usage]]:
        """Yield the moments of a layer's backward pass. `finished` holds the layers whose backward pass has run."""
        engine = self.engine
        computing = engine.while_computing(position)
        before_attention = self._gradient_buffers(finished)
        from_attention = self._gradient_buffers(finished | {layer})
        for moment in layer_bytes.backward:
            buffers = from_attention if moment.name == "attention" else before_attention
            gradients = Usage(gradients=engine.gradient_bytes(position, moment.gradients))
            yield moment.name, computing.plus(moment.usage, buffers, gradients)
        grad_input = Usage(activations=self._activations.streams)
        yield "gradients", engine.while_reducing(position).plus(from_attention, grad_input)

    def _layers_that_can_peak(self, keeping: list[Keeping]) -> set[int]:
        """Among layers that are alike memory changes steadily, so only those at either end can hold the peak."""
        alike: dict[tuple[int, Keeping], list[int]] = {}
        for index, (layer, kept) in enumerate(zip(self._layer_bytes, keeping, strict=True)):
            alike.setdefault((id(layer), kept), []).append(index)
        candidates: set[int] = set()
        for indices in alike.values():
            candidates.update(indices[:2], indices[-2:])
        return candidates

    def _saved(self, layer: LayerBytes | None, keeping: Keeping) -> Usage:
        """Return what stays on the card from a layer's forward pass until its backward pass."""
        if not layer:
            return Usage()
        if keeping.is_whole:
            return Usage(weights=layer.copies, activations=layer.whole)
        products = sum(layer.products[index].bytes for index in keeping.products)
        checkpoint = 0 if self.job.offloads_checkpoints else layer.checkpoint
        return Usage(activations=products + checkpoint)

    def _prefetched(self, index: int, keeping: list[Keeping]) -> Usage:
        """Return the layer's offloaded checkpoint, which comes back while the layer after it runs backward."""
        layer = self._layer_bytes[index] if index >= 0 else None
        if layer and self.job.offloads_checkpoints and not keeping[index].is_whole:
            return Usage(activations=layer.checkpoint)
        return Usage()

    def _key_buffers(self) -> Usage:
        """Return the ring's two buffers for keys and values, which stay from the first layer on."""
        return Usage(ring=2 * self.job.types.compute * self._activations.mixers.ring_values(self._distinct_layers))

    def _gradient_buffers(self, layers: set[Layer]) -> Usage:
        """Return the ring's two buffers for gradients, once these layers have run backward."""
        return Usage(ring=2 * FLOAT32_BYTES * self._activations.mixers.ring_values(layers))
