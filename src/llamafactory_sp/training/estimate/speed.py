"""A step's time, from its operations and transfers and the card's data sheet. No figure here is our measurement."""

from collections import Counter
from statistics import fmean

from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.memory.activation_budget import SPARE_SHARE_OF_CARD
from llamafactory_sp.training.estimate.hardware import GIB
from llamafactory_sp.training.estimate.job import WIDE, Job
from llamafactory_sp.training.estimate.memory import Memory
from llamafactory_sp.training.estimate.skeleton import Attention, Layer, Skeleton
from llamafactory_sp.training.estimate.workload import Load

_PRODUCT_SHARE = 0.7
"""Of the card's peak, for a large product alone."""
_FUSED_LAYER_SHARE = 0.6
_STOCK_LAYER_SHARE = 0.5
"""These two are for a layer's products together with the work between them."""
_FUSED_EXPERT_SHARE = 0.45
_STOCK_EXPERT_SHARE = 0.3
_TOWER_SHARE = 0.35
_WIDE_HEAD_SHARE = 0.15
_PLAIN_ATTENTION_SHARE = 0.1
_OPTIMIZER_BYTES = 40
"""The memory traffic of clipping and of a fused AdamW, for each float32 weight."""
_OUTSIDE_TORCH_BYTES = 2 * GIB
"""About what CUDA's context and NCCL's buffers take of a card."""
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
        keeping = own.keeping(budget)
        speeds = _Speeds(job, load)
        spared = [own.kept_multiplications(number, kept) for number, kept in enumerate(keeping)]
        layers = Counter(zip(job.model.layers, (kept.is_whole for kept in keeping), spared, strict=True))
        seconds = speeds.of_head() + sum(count * speeds.of_layer(*kind) for kind, count in layers.items())
        seconds += speeds.of_tower(job.model, has_backward=True)
        if job.reference and job.options.data.streaming:
            seconds += speeds.without_gradients(job.reference)
        copied = 2 * own.checkpointed * job.offloads_checkpoints * fmean(not kept.is_whole for kept in keeping)
        seconds = _overlapped(seconds, (copied + traffic.host_each_pass) / cluster.host_bandwidth)
        return _overlapped(seconds, traffic.beside_passes / bandwidth) + traffic.between_layers / bandwidth

    stepping = traffic.each_step / bandwidth + traffic.host_each_step / cluster.host_bandwidth
    if engine.steps_on_host:
        stepping += job.model.weights.trained / cluster.ranks * cluster.local_ranks / _HOST_ADAM_VALUES
    else:
        own_values = job.model.weights.trained / (cluster.ranks if engine.shards_optimizer else 1)
        stepping += own_values * _OPTIMIZER_BYTES / cluster.memory_bandwidth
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
    reachable = (1 - SPARE_SHARE_OF_CARD) * job.cluster.card.gib * GIB - _OUTSIDE_TORCH_BYTES
    return memory.checkpointed * (not job.offloads_checkpoints) + max(reachable - memory.peak.total, 0)


def _multiplications(products: list[tuple[int, int]]) -> int:
    return sum(width * depth for width, depth in products)


def _overlapped(one: float, other: float) -> float:
    return max(one, other) + _EXPOSED_SHARE * min(one, other)


class _Speeds:
    """Seconds for one micro-batch, forward and backward."""

    def __init__(self, job: Job, load: Load) -> None:
        self._job = job
        self._load = load
        self._flops = job.peak_flops(job.cluster.card)
        self._layer_share = _FUSED_LAYER_SHARE if job.is_fused else _STOCK_LAYER_SHARE
        self._expert_share = _FUSED_EXPERT_SHARE if job.is_fused else _STOCK_EXPERT_SHARE

    def of_head(self) -> float:
        model, load = self._job.model, self._load
        values = model.vocabulary * model.hidden
        passes = 2 + (model.head.trained >= values) + (self._job.options.run.stage == "dpo" or not model.has_plain_head)
        return 2 * passes * values * load.labelled / (self._layer_share * self._flops)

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
        seconds = 2 * model.vocabulary * model.hidden * self._load.labelled / (self._layer_share * self._flops)
        for layer, count in Counter(model.layers).items():
            seconds += count * self.of_layer(layer.frozen(), is_whole=False)
        return seconds + self.of_tower(model, has_backward=False)

    def of_layer(self, layer: Layer, is_whole: bool, spared_multiplications: float = 0) -> float:
        job, tokens = self._job, self._load.tokens
        recomputes = layer.has_backward and not is_whole
        passes = 1 + layer.has_backward
        tiles = job.tiles(tokens)
        # Multiplications for each token, divided by the share of the peak at which they run.
        work = sum(one.multiplications(passes) for one in (*layer.mixer, *layer.mlp)) / self._layer_share
        if layer.experts:
            work += layer.experts.multiplications(passes) / self._expert_share
        work += (passes + 1 + recomputes) * layer.state_multiplications / _PLAIN_ATTENTION_SHARE
        in_layer = _multiplications(layer.recomputed_products())
        in_mlp = in_layer - _multiplications(layer.recomputed_products(with_mlp=False))
        work += recomputes * in_layer / self._layer_share
        # Each tile is a checkpoint. A recomputation of the layer leaves the MLP to those, unless a norm follows it.
        if tiles > 1 and layer.has_backward and (is_whole or layer.ends_in_norm):
            work += in_mlp / self._layer_share
        on_device = 2 * (work * tokens - spared_multiplications / _PRODUCT_SHARE) / self._flops
        if layer.experts and layer.experts.is_adapted:
            # For each tile PEFT reads and writes the merged matrices in every pass, and their gradient after the last.
            merged_bytes = 2 * layer.experts.matrices * job.types.compute
            on_device += tiles * (passes + recomputes) * merged_bytes / job.cluster.memory_bandwidth
        on_host = _LAYER_SECONDS * (passes + recomputes) * (1 + (tiles - 1) / 4)
        seconds = max(on_device, on_host)
        if layer.attention:
            forward, backward = self._attention(layer.attention)
            again = recomputes and not job.options.parallel.keep_attention_results
            seconds += forward * (1 + again) + backward * layer.has_backward
        return seconds

    def _attention_share(self, attention: Attention) -> float:
        job = self._job
        card = job.cluster.card
        kernel = job.options.model.flash_attn
        if job.uses_gpu and kernel == "disabled":
            return _PLAIN_ATTENTION_SHARE
        if job.repeats_kv_heads(attention) and job.types.compute != WIDE:
            return _WIDE_HEAD_SHARE
        # cuDNN takes neither windows nor a softcap.
        needs_flash = attention.window or decoder_of(job.model.config).attention_softcap
        is_flash2 = kernel == "fa2" or job.options.parallel.ring_engine != "native" or needs_flash
        return card.flash2_share if is_flash2 else card.attention_share

    def _attention(self, attention: Attention) -> tuple[float, float]:
        """Forward, and backward at 2.5 times the operations."""
        job, load, size, cluster = self._job, self._load, self._job.types.compute, self._job.cluster
        pooled = job.ulysses_size if load.ring_tokens else 1
        heads = -(-attention.heads // pooled) * pooled  # the rank with the most heads decides
        flops = load.pairs(attention.window) * attention.flops_per_pair * heads / attention.heads
        kernels = flops / (self._attention_share(attention) * self._flops)
        steps = job.ring_steps(attention, load)
        keys = load.ring_tokens * (attention.head_dim + attention.value_dim) * max(attention.kv_heads, pooled)
        ring = cluster.bandwidth(job.options.parallel.sequence_parallel_size)
        traded = (2 * load.ring_tokens * attention.query_width + keys) * size * (pooled - 1) / pooled
        trading, launches = traded / cluster.bandwidth(pooled), steps * _RING_STEP_SECONDS
        return (
            _overlapped(kernels, steps * keys * size / ring) + trading + launches,
            _overlapped(2.5 * kernels, steps * keys * (size + WIDE) / ring) + 2 * (trading + launches),
        )
