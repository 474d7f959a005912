"""What each engine holds and sends, as read from its source."""

from pathlib import Path
from typing import NamedTuple

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.models.loading.dequantising import dequantised_format
from llamafactory_sp.training.engines.deepspeed import ZeroTraits
from llamafactory_sp.training.engines.engine import Engine
from llamafactory_sp.training.estimate.job import WIDE, Job
from llamafactory_sp.training.estimate.usage import Usage
from llamafactory_sp.training.estimate.weights import Weights

# Bytes of state for each value, in units of the value's own, by a part of the optimizer's name.
_STATE = {"sgd": 0, "adafactor": 0, "lomo": 0, "galore": 0.25, "apollo": 0.25, "ademamix": 3}
_STATE |= dict.fromkeys(("lion", "adagrad", "rmsprop"), 1)
_DDP_BROADCAST_BYTES = 2 * 250 * 2**20  # two buckets in flight
_WHOLE_SUMS_BUCKET = 5e8  # values, whatever the DeepSpeed config says
_NORM_CHUNK = 2.5e8


class Traffic(NamedTuple):
    """Bytes that each rank sends, or copies to or from the host."""

    beside_passes: float = 0
    between_layers: float = 0
    """These two are for each micro-batch, and only the first overlaps its computation."""
    each_step: float = 0
    host_each_pass: float = 0
    host_each_step: float = 0


class Place(NamedTuple):
    """A part of the model in its backward pass."""

    weights: Weights
    following: Weights
    """Whose turn is next."""
    done: Weights
    """All that lies after it."""
    previous: Weights = Weights()
    """Whose turn it was last."""


class EngineModel(Engine):
    """Stands for an engine without starting it. The defaults are DDP's."""

    name = "DDP"
    steps_on_host = False

    def __init__(self, job: Job) -> None:
        self._job, self._types, self._all, self._ranks = job, job.types, job.model.weights, job.cluster.ranks
        self._accumulates = job.options.trainer.gradient_accumulation_steps > 1
        self._others = (self._ranks - 1) / self._ranks
        is_narrow = job.options.trainer.bf16 and job.options.run.gradient_dtype == "bfloat16"
        self._reduced = self._types.compute if is_narrow or not job.options.trainer.bf16 else WIDE

    def starting(self) -> Usage:
        """While the first rank hands out its weights, before anything else is allocated."""
        return Usage(self._loaded() + min(self._loaded(), _DDP_BROADCAST_BYTES) * (self._ranks > 1))

    def resting(self) -> Usage:
        """What stays for the whole run."""
        gradients = self._all.trained * self._types.trained
        buckets = gradients if self._ranks > 1 else 0
        return Usage(self._loaded(), buckets, self._all.trained * self._state(self._types.trained))

    def on_host(self) -> Usage:
        """What each rank keeps in host memory."""
        return Usage()

    def loading(self) -> float:
        """Return the bytes that loading takes on the fullest host. Here each rank loads the whole model."""
        return self._job.cluster.local_ranks * self._copied_on_loading()

    def holding_frozen(self, weights: Weights) -> float:
        """Return a card's bytes for a second model, which is only evaluated."""
        return weights.total * self._types.compute / (self._ranks if self.shards_weights else 1)

    def computing(self, place: Place) -> Usage:
        """On top of that, while a part computes, without its own gradients."""
        return Usage(gradients=(self._all if self._accumulates else place.done).trained * self._types.trained)

    def ending_forward(self) -> Usage:
        """The same in the last layer's forward pass."""
        return self.computing(Place(self._job.model.layers[-1].weights, self._job.model.head, Weights()))

    def in_head(self) -> Usage:
        """The same in the head's forward pass."""
        return self.computing(Place(self._job.model.head, Weights(), Weights()))

    def in_tower(self, done: Weights) -> Usage:
        """The same in a layer of the vision tower. `done` holds the decoder's layers and the head, or nothing."""
        embedding = self._job.model.embedding.trained if done.total else 0
        layer = self._tower_layer()
        return self.computing(Place(layer, layer, done._replace(trained=done.trained + embedding)))

    def holding(self, place: Place, values: int) -> float:
        """Bytes for this many values of its gradients, once they are computed."""
        return min(values, place.weights.largest_trained if self._accumulates else values) * self._types.trained

    def reducing(self, place: Place) -> Usage:
        """Once it has all of them."""
        narrow = place.weights.largest_trained * self._types.compute * self._types.has_autocast_copies
        return self.computing(place).plus(Usage(gradients=self.holding(place, place.weights.trained) + narrow))

    def stepping(self) -> Usage:
        trained, size = self._all.trained, self._types.trained
        return Usage(gradients=trained * size, optimizer=self._temporaries(trained, self._all.largest_trained) * size)

    def traffic(self) -> Traffic:
        return Traffic(each_step=2 * self._others * self._all.trained * self._types.trained)

    def _tower_layer(self) -> Weights:
        tower = self._job.model.tower
        assert tower is not None
        depth = max(tower.depth, 1)
        return tower.layers._replace(trained=tower.layers.trained // depth, frozen=tower.layers.frozen // depth)

    def _loaded(self) -> float:
        model, types = self._job.model, self._types
        saved = model.quantisable * (types.frozen - model.quantised_bytes) if model.quantised_bytes else 0
        return self._all.trained * types.trained + self._all.frozen * types.frozen - saved

    def _copied_on_loading(self) -> float:
        """A weight that keeps its type and shape stays in the mapped file, whose pages the system can take back."""
        model, types = self._job.model, self._types
        if model.quantised_bytes:  # these go straight to the card
            return 0
        if self._job.options.model.train_from_scratch or dequantised_format(model.config):
            return self._loaded()
        stored = getattr(model.config.dtype, "itemsize", None)
        if stored not in (None, types.frozen):
            return self._loaded()
        # Most checkpoints hold each expert apart, and transformers stacks them.
        experts = sum(layer.experts.weights.total for layer in model.layers if layer.experts)
        return experts * types.frozen + self._all.trained * types.trained * (types.trained != types.frozen)

    def _optimizer(self) -> str:
        optim = self._job.options.trainer.optim
        return (self.own_optimizer or str(getattr(optim, "value", optim))).lower()

    def _state(self, size: float) -> float:
        name = self._optimizer()
        size = 1 if "8bit" in name else 0.5 if "4bit" in name else WIDE if "32bit" in name else size
        return size * next((count for part, count in _STATE.items() if part in name), 2)

    def _temporaries(self, values: float, largest: float) -> float:
        """Unfused, torch steps all tensors at once on a GPU, and one after another on the CPU."""
        if self._optimizer() != "adamw_torch":
            return 0
        return values if self._job.uses_gpu else 2 * largest


class FsdpModel(EngineModel):
    name = "FSDP2"
    shards_weights = shards_optimizer = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        given = job.options.trainer.fsdp_config or {}
        given = given if isinstance(given, dict) else read_json_object(Path(given).expanduser())
        config = {key.removeprefix("fsdp_"): value for key, value in given.items()}
        self.steps_on_host = bool(config.get("cpu_offload")) or "offload" in str(job.options.trainer.fsdp)
        self._reshards = str(config.get("reshard_after_forward")).lower() != "false"
        self.loads_on_first_rank = str(config.get("cpu_ram_efficient_loading")).lower() != "false"

    def loading(self) -> float:
        return self._copied_on_loading() if self.loads_on_first_rank else super().loading()

    def starting(self) -> Usage:
        """It holds them whole on the host, and sends one tensor at a time."""
        whole = 0 if self._job.uses_gpu else self._loaded()
        return Usage(whole + self._loaded() / self._ranks + self._all.largest * self._types.frozen)

    def resting(self) -> Usage:
        return Usage() if self.steps_on_host else self._shards()

    def on_host(self) -> Usage:
        return self._shards().plus(self._gradients(self._all)) if self.steps_on_host else Usage()

    def computing(self, place: Place) -> Usage:
        """The next part is gathered meanwhile, and the last one's gradients are still being reduced."""
        model, size = self._job.model, self._types.compute
        gathered = place.weights.total + place.following.total
        if not self._reshards:
            gathered = self._all.total - place.done.total
        elif model.is_tied and place.weights != model.head:
            gathered += model.head.total * (place.following != model.head)
        if self._reshards and model.tower:  # these belong to the root module, which stays gathered
            gathered += model.tower.outside_layers
        last = place.previous.trained
        shards = Usage() if self.steps_on_host else self._gradients(self._all if self._accumulates else place.done)
        return shards.plus(Usage(weights=gathered * size, gradients=last * self._reduced * (self._ranks > 1)))

    def in_head(self) -> Usage:
        """In the forward pass the buffer that a part was gathered in stays until the next part's has arrived."""
        model = self._job.model
        last_gathered = model.layers[-1].weights if model.is_tied else model.head  # a tied head is there already
        return self.computing(Place(model.head, last_gathered if self._ranks > 1 else Weights(), Weights()))

    def in_tower(self, done: Weights) -> Usage:
        """The embedding's input needs no gradient, so it is reduced and freed only when the backward pass ends."""
        model = self._job.model
        layer = self._tower_layer()
        if not done.total:
            return self.computing(Place(layer, layer, done))
        usage = self.computing(Place(layer, layer, done, previous=model.layers[0].weights))
        embedding = model.embedding.trained * self._types.compute
        return usage.plus(Usage(weights=embedding * (not model.is_tied), gradients=embedding))

    def holding(self, place: Place, values: int) -> float:
        return values * self._types.compute

    def reducing(self, place: Place) -> Usage:
        """They are copied into one buffer, after the part's weights are freed. gloo copies that again."""
        trained, size, gathered = place.weights.trained, self._types.compute, place.following.total
        second = self._reduced / self._ranks + (0 if self._job.uses_gpu else self._reduced)
        shards = Usage() if self.steps_on_host else self._gradients(self._all if self._accumulates else place.done)
        return shards.plus(Usage(weights=gathered * size, gradients=trained * (self._reduced + max(size, second))))

    def stepping(self) -> Usage:
        return Usage() if self.steps_on_host else Usage._make(one / self._ranks for one in super().stepping())

    def traffic(self) -> Traffic:
        gathered = self._all.total * self._types.compute * (1 + self._reshards)
        copied = (2 * self._loaded() + self._all.trained * self._types.trained) / self._ranks
        sent = self._others * (gathered + self._all.trained * self._reduced)
        return Traffic(beside_passes=sent, host_each_pass=copied * self.steps_on_host)

    def _shards(self) -> Usage:
        state = self._all.trained * self._state(self._types.trained)
        return Usage(weights=self._loaded() / self._ranks, optimizer=state / self._ranks)

    def _gradients(self, weights: Weights) -> Usage:
        return Usage(gradients=weights.trained * self._types.trained / self._ranks)


class ZeroModel(EngineModel, ZeroTraits):
    """Stages 0 to 2."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert job.deepspeed
        ZeroTraits.__init__(self, job.deepspeed)
        self._zero, size = job.deepspeed["zero_optimization"], self._types.compute
        self._stage, self.steps_on_host = self._zero["stage"], self._offloads("offload_optimizer")
        accumulated = job.deepspeed.get("data_types", {}).get("grad_accum_dtype")
        self._summed = self._bytes_of(accumulated) if self._stage else size
        self._reduced = self._bytes_of(job.deepspeed.get("communication_data_type"))
        self._part = self._all.trained / (self._ranks if self._stage else 1)
        self._bucket = self._setting("reduce_bucket_size", 5e8, job.model.hidden**2)

    def starting(self) -> Usage:
        return Usage()  # a step takes more

    def resting(self) -> Usage:
        state = Usage(gradients=self._staged) if self.steps_on_host else self._partition()
        return state.plus(Usage(self._loaded(), self._all.trained * WIDE * self._has_whole_sums))

    def on_host(self) -> Usage:
        returning = self._part * self._types.compute * (self._stage < 3)
        state = self._partition().plus(Usage(returning, self._part * WIDE + self._staged))
        return state if self.steps_on_host else Usage()

    def computing(self, place: Place) -> Usage:
        size = self._types.compute
        if self._stage < 2:
            return Usage(gradients=(self._all if self._accumulates else place.done).trained * size)
        buffers = self._bucket * size * (2 if self._zero.get("overlap_comm") else 1)
        # A gradient that is larger than the bucket waits for the next one.
        waiting = place.done.largest_trained if place.done is self._job.model.head else place.weights.largest_trained
        sums = self._sums()
        if not self._accumulates and not self.steps_on_host:  # they are made as the gradients arrive
            sums = min(sums, (place.done.trained + place.weights.trained * (place.done.total > 0)) * self._summed)
        return Usage(gradients=buffers + sums + min(waiting, place.done.trained) * size)

    def holding(self, place: Place, values: int) -> float:
        is_freed = self._stage > 1 or self._accumulates
        return min(values, place.weights.largest_trained if is_freed else values) * self._types.compute

    def reducing(self, place: Place) -> Usage:
        largest, size = place.weights.largest_trained, self._types.compute
        if self._stage < 2:
            return self.computing(place).plus(Usage(gradients=self.holding(place, place.weights.trained)))
        sent = max(largest, min(self._bucket, self._all.trained)) * self._reduced * (self._reduced != size)
        # The norm is taken in float64 before a gradient leaves for the host, unless it is first added up on the card.
        for_norm = 8 * largest * (self.steps_on_host and not self._sums())
        return self.computing(place).plus(Usage(gradients=max(sent, for_norm)))

    def stepping(self) -> Usage:
        """The gradient's norm takes a float64 copy of one tensor at a time."""
        size = self._types.compute
        whole = self._all.trained * size * (self._stage < 2)
        if self.steps_on_host:
            sums = self._sums() * (self._stage > 1)
            return Usage(gradients=whole + sums + 8 * min(self._all.largest_trained, self._part) * (sums > 0))
        if self._has_whole_sums:
            upcast = max(min(_WHOLE_SUMS_BUCKET, self._all.trained), self._all.largest_trained)
            return Usage(gradients=whole + upcast * WIDE)
        flat = self._part * (size + WIDE * (size != WIDE)) if self._summed == size else 0
        for_norm, temporaries = 8 * min(self._all.largest_trained, self._part), self._temporaries(*[self._part] * 2)
        sums = self._sums() * (self._stage > 1)  # before that, they are the whole gradients themselves
        return Usage(gradients=whole + sums + max(flat, for_norm), optimizer=temporaries * WIDE)

    def traffic(self) -> Traffic:
        """Gradients are all-reduced, though a rank keeps only its part."""
        reduced, size = 2 * self._others * self._all.trained * self._reduced, self._types.compute
        gathered = self._others * self._all.trained * size * (self._stage > 0)
        copied = self._part * WIDE * self.steps_on_host, self._part * size * self.steps_on_host
        if self._stage < 2:
            return Traffic(0, 0, reduced + gathered, *copied)
        beside = reduced if self._zero.get("overlap_comm") else 0
        return Traffic(beside, reduced - beside, gathered, *copied)

    @property
    def _has_whole_sums(self) -> bool:
        """Accumulating in float32 gives ZeRO-1 another optimizer class."""
        return self._stage == 1 and self._summed != self._types.compute and not self.steps_on_host

    @property
    def _staged(self) -> float:
        """Gradients go to the host through a buffer on either side."""
        return self._all.largest_trained * self._types.compute * (self._stage < 3)

    def _partition(self) -> Usage:
        has_master = self._stage in (1, 2) or self._types.compute != WIDE or self.steps_on_host
        return Usage(optimizer=self._part * (WIDE * has_master + self._state(WIDE)))

    def _sums(self) -> float:
        is_apart = self._summed != self._types.compute
        return 0 if self.steps_on_host and not is_apart else self._part * self._summed

    def _bytes_of(self, name: str | None) -> int:
        if name is None:
            return self._reduced
        return WIDE if name == "fp32" else 2

    def _offloads(self, block: str) -> bool:
        return (self._zero.get(block) or {}).get("device", "none") != "none"

    def _setting(self, key: str, default: float, automatic: float | None = None) -> float:
        value = self._zero.get(key, default)
        return (automatic or default) if value == "auto" else float(value)


class Zero3Model(ZeroModel):
    shards_weights = gathers_by_module = True

    def loading(self) -> float:
        """Each weight goes from the mapped file to the cards' partitions."""
        return 0

    def resting(self) -> Usage:
        state = Usage() if self.steps_on_host else self._partition().plus(Usage(gradients=self._part * self._summed))
        weights = 0 if self._offloads("offload_param") else self._loaded() / self._ranks
        return state.plus(Usage(weights, self._bucket * self._reduced))

    def on_host(self) -> Usage:
        weights = self._loaded() / self._ranks * self._offloads("offload_param")
        return super().on_host().plus(Usage(weights, self._part * self._summed * self.steps_on_host))

    def computing(self, place: Place) -> Usage:
        model = self._job.model
        gathered = self._gathered(place)
        waiting = place.done.largest_trained if place.done is model.head else place.weights.largest_trained
        waiting = min(waiting, place.done.trained)
        return Usage(weights=gathered * self._types.compute, gradients=waiting * self._types.compute)

    def ending_forward(self) -> Usage:
        """The head is prefetched in one buffer with the last adapter, and is copied out of it when that is needed."""
        model = self._job.model
        has_adapter = any(projection.rank for projection in model.layers[-1].mlp)
        gathered = self._gathered(Place(model.head, Weights(), Weights())) + model.head.total * has_adapter
        return Usage(weights=gathered * self._types.compute)

    def _gathered(self, place: Place) -> float:
        """Return the values that are whole on a card, or on their way to it."""
        model = self._job.model
        distance = self._setting("stage3_max_reuse_distance", 1e9)
        ahead = self._setting("stage3_prefetch_bucket_size", 5e7, 0.9 * model.hidden**2)
        in_layers = sum(layer.weights.total for layer in model.layers)
        if place.weights is model.head:  # the last layers stay, as their recomputation comes within the distance
            return min(max(distance, model.head.total + ahead), model.head.total + in_layers)
        if place.weights is model.embedding:
            return model.embedding.total
        # Each call of a module prefetches more than it uses up, so the prefetcher runs ahead until it meets its limit.
        limit = self._setting("stage3_max_live_parameters", 1e9) if ahead else 0
        own = place.weights.total if distance > place.weights.total else place.weights.largest
        remaining = max(in_layers - place.done.total + model.head.total * (not model.is_tied), place.weights.total)
        gathered = min(max(limit, own + ahead), remaining)
        if remaining < limit:  # the embedding is next, and is fetched however large it is
            gathered += model.embedding.trained
        # An adapted layer is freed as soon as it has run.
        has_adapters = self._job.options.run.finetuning_type == "lora"
        return max(gathered - place.weights.total * has_adapters, place.weights.largest)

    def reducing(self, place: Place) -> Usage:
        """A bucket of several gradients is widened, and then joined. gloo copies it again."""
        largest, size = place.weights.largest_trained, self._types.compute
        bucket = min(self._bucket, self._all.trained)
        copies = (self._reduced != size) + (largest < bucket) + (not self._job.uses_gpu)
        buffers = max(largest, bucket) * self._reduced * copies
        if self.steps_on_host:  # a rank's part is copied back from the host, and its norm is taken in float64
            part = largest / self._ranks
            buffers += part * self._summed + 8 * min(part, _NORM_CHUNK)
        return self.computing(place)._replace(gradients=largest * size + buffers)

    def stepping(self) -> Usage:
        if self.steps_on_host:
            return Usage()
        group = min(self._part, self._setting("sub_group_size", 1e9))
        flat = group * (self._summed + WIDE * (self._summed != WIDE))
        return Usage(gradients=flat, optimizer=self._temporaries(group, group) * WIDE)

    def traffic(self) -> Traffic:
        gathered = 2 * self._all.total * self._types.compute
        copied = gathered / self._ranks * self._offloads("offload_param") + self._part * WIDE * self.steps_on_host
        return Traffic(self._others * (gathered + self._all.trained * self._reduced), host_each_pass=copied)


def engine_model(job: Job) -> EngineModel:
    if job.options.trainer.fsdp:
        return FsdpModel(job)
    if job.deepspeed:
        return (Zero3Model if job.deepspeed["zero_optimization"]["stage"] == 3 else ZeroModel)(job)
    return EngineModel(job)
