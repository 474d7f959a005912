"""A step's time, from its operations and transfers and the card's data sheet. No figure here is our measurement."""

from collections import Counter
from statistics import fmean

from llamafactory_sp.models.tiled_mlp import TILE_TOKENS
from llamafactory_sp.training.planning.hardware import GIB
from llamafactory_sp.training.planning.job import WIDE, Job
from llamafactory_sp.training.planning.memory import Memory
from llamafactory_sp.training.planning.skeleton import Attention, Layer, Skeleton
from llamafactory_sp.training.planning.workload import Load

_LAYER_SHARE = 0.55
"""Of the card's peak, for a layer's products together with the work between them."""
_EXPERT_SHARE = 0.3
_TOWER_SHARE = 0.35
_PLAIN_ATTENTION_SHARE = 0.1
_EXPOSED_SHARE = 0.2
"""Of work that runs beside other work, since the two compete."""
_LAYER_SECONDS, _RING_STEP_SECONDS = 1e-3, 1e-4
"""The host's time to launch one pass of each."""
_HOST_ADAM_VALUES = 4e9
"""A second, for a whole machine."""


def seconds_per_step(memory: Memory) -> float:
    """Once the run has found its activation budget."""
    job, engine = memory.job, memory.engine
    cluster, traffic = job.cluster, engine.traffic()
    bandwidth, budget = cluster.bandwidth(cluster.ranks, uses_all_ports=True), _budget(memory)

    def micro_batch(load: Load) -> float:
        own = Memory(job, load)
        kept, speeds = own.kept(budget), _Speeds(job, load)
        layers = Counter(zip(job.model.layers, kept, strict=True))
        seconds = speeds.of_head() + sum(count * speeds.of_layer(*kind) for kind, count in layers.items())
        seconds += speeds.of_tower(job.model, has_backward=True)
        if job.reference and job.options.data.streaming:
            seconds += speeds.without_gradients(job.reference)
        copied = 2 * own.checkpointed * job.offloads_checkpoints * kept.count(False) / len(kept)
        seconds = _overlapped(seconds, (copied + traffic.host_each_pass) / cluster.host_bandwidth)
        return _overlapped(seconds, traffic.beside_passes / bandwidth) + traffic.between_layers / bandwidth

    stepping = traffic.each_step / bandwidth + traffic.host_each_step / cluster.host_bandwidth
    if engine.steps_on_host:
        stepping += job.model.weights.trained / cluster.ranks * cluster.local_ranks / _HOST_ADAM_VALUES
    return job.batching.accumulation * fmean(map(micro_batch, job.workload.typical(job.batching))) + stepping


def seconds_before_training(job: Job, steps_per_epoch: int) -> float:
    """Return the time of the reference model's one pass over the data. A stream pays for that in each step instead."""
    if not job.reference or job.options.data.streaming:
        return 0
    reference = job.reference
    seconds = fmean(_Speeds(job, load).without_gradients(reference) for load in job.workload.typical(job.batching))
    return steps_per_epoch * job.batching.accumulation * seconds


def _budget(memory: Memory) -> float:
    """As `ActivationBudget` would find it."""
    job = memory.job
    if not job.finds_budget:
        return (job.options.model.activation_budget_gib or 0) * GIB
    free = max(job.cluster.usable_bytes - memory.peak.total, 0)
    return memory.checkpointed * (not job.offloads_checkpoints) + free / 2


def _overlapped(one: float, other: float) -> float:
    return max(one, other) + _EXPOSED_SHARE * min(one, other)


class _Speeds:
    """Seconds for one micro-batch, forward and backward."""

    def __init__(self, job: Job, load: Load) -> None:
        self._job, self._load, card = job, load, job.cluster.card
        is_wide, kernel = job.types.compute == WIDE, job.options.model.flash_attn
        self._flops = job.peak_flops(card)
        is_flash2 = kernel == "fa2" or job.options.parallel.ring_engine != "native"
        self._attention_share = card.flash2_share if is_flash2 else card.attention_share
        if job.uses_gpu and (is_wide or kernel == "disabled"):
            self._attention_share = _PLAIN_ATTENTION_SHARE

    def of_head(self) -> float:
        model, load = self._job.model, self._load
        values = model.vocabulary * model.hidden
        passes = 2 + (model.head.trained >= values) + (self._job.options.run.stage == "dpo" or not model.has_plain_head)
        return 2 * passes * values * load.tokens * load.labelled_share / (_LAYER_SHARE * self._flops)

    def of_tower(self, model: Skeleton, *, has_backward: bool) -> float:
        tower, images = model.tower, self._load.images
        if not (tower and images):
            return 0
        has_backward = has_backward and tower.is_trained
        passes = 1 + has_backward * (1 + self._job.checkpoints)
        gradients = has_backward * tower.layers.trained / max(tower.layers.total, 1)
        products = (passes + gradients) * (tower.layer_flops(images) + tower.projector_flops(images))
        attention = (passes + 1.5 * has_backward) * tower.attention_flops(images)
        return (products / _TOWER_SHARE + attention / self._job.cluster.card.flash2_share) / self._flops

    def without_gradients(self, model: Skeleton) -> float:
        """Return the time of a forward pass alone."""
        seconds = 2 * model.vocabulary * model.hidden * self._load.labelled / (_LAYER_SHARE * self._flops)
        for layer, count in Counter(model.layers).items():
            seconds += count * self.of_layer(layer.frozen(), is_kept=False)
        return seconds + self.of_tower(model, has_backward=False)

    def of_layer(self, layer: Layer, is_kept: bool) -> float:
        job, tokens = self._job, self._load.tokens
        recomputes = layer.has_backward and not is_kept
        passes = 1 + layer.has_backward + recomputes
        tiles = -(-tokens // TILE_TOKENS) if job.options.model.tiled_mlp else 1
        mlp_passes = passes + (tiles > 1 and layer.has_backward)
        values = sum(one.multiplications(passes) for one in layer.mixer) / _LAYER_SHARE
        values += sum(one.multiplications(mlp_passes) for one in layer.mlp) / _LAYER_SHARE
        if layer.experts:
            values += layer.experts.multiplications(mlp_passes) / _EXPERT_SHARE
        values += (passes + 1) * layer.state_multiplications / _PLAIN_ATTENTION_SHARE
        seconds = max(2 * values * tokens / self._flops, _LAYER_SECONDS * (passes + mlp_passes * (tiles - 1) / 4))
        if layer.attention:
            forward, backward = self._attention(layer.attention)
            again = recomputes and not job.options.parallel.keep_attention_results
            seconds += forward * (1 + again) + backward * layer.has_backward
        return seconds

    def _attention(self, attention: Attention) -> tuple[float, float]:
        """Forward, and backward at 2.5 times the operations."""
        job, load, size, cluster = self._job, self._load, self._job.types.compute, self._job.cluster
        pooled = job.ulysses_size if load.ring_tokens else 1
        heads = -(-attention.heads // pooled) * pooled  # the rank with the most heads decides
        kernels = 4 * load.pairs(attention.window) * heads * attention.head_dim / (self._attention_share * self._flops)
        steps = job.ring_size - 1 if load.ring_tokens else 0
        if attention.window and load.ring_tokens:  # only the neighbours within its reach are visited
            steps = min(steps, 2 * -(-2 * attention.window // (pooled * load.ring_tokens)))
        keys = load.ring_tokens * 2 * attention.head_dim * max(attention.kv_heads, pooled)
        ring = cluster.bandwidth(job.options.parallel.sequence_parallel_size)
        traded = (2 * load.ring_tokens * attention.query_width + keys) * size * (pooled - 1) / pooled
        trading, launches = traded / cluster.bandwidth(pooled), steps * _RING_STEP_SECONDS
        return (
            _overlapped(kernels, steps * keys * size / ring) + trading + launches,
            _overlapped(2.5 * kernels, steps * keys * (size + WIDE) / ring) + 2 * (trading + launches),
        )
