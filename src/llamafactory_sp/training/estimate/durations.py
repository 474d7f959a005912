"""Estimate the time of each part of a model for one micro-batch, from its operations and the card's data sheet."""

import math
from collections import Counter

from llamafactory_sp.attention.recurrent.selection import Mixing
from llamafactory_sp.families import decoder_of
from llamafactory_sp.training.estimate.job import FLOAT32_BYTES, Job
from llamafactory_sp.training.estimate.layers import Attention, Indexing, Layer
from llamafactory_sp.training.estimate.load import Load, PartLoad
from llamafactory_sp.training.estimate.skeleton import Skeleton
from llamafactory_sp.training.estimate.streams import layer_traffic

# The shares of the card's peak FLOPS that each kind of work reaches.
_PRODUCT_SHARE = 0.7  # a large matrix product alone
_FUSED_LAYER_SHARE = 0.6  # a layer's products together with the work between them
_STOCK_LAYER_SHARE = 0.5
_FUSED_EXPERT_SHARE = 0.45
_STOCK_EXPERT_SHARE = 0.3
_TOWER_SHARE = 0.35
_LARGE_HEAD_SHARE = 0.15
_PLAIN_ATTENTION_SHARE = 0.1
_SPARSE_ATTENTION_SHARE = 0.35
_INDEXER_SHARE = 0.35
_PLAIN_INDEXED_SHARE = 0.03

_MEMORY_SHARE = 0.85
"""The share of the card's memory bandwidth that indexed attention and the work on the streams reach."""
_KIMI_DECAY_BYTES = 160
"""The memory traffic that a decay for each channel adds to each run of a layer, for each token and channel."""
_SCORE_PASSES = 6
"""An indexer's scores are written or read this often, mostly to find the best."""
_EXPOSED_SHARE = 0.2
"""This share of overlapped work still adds to the time, since it competes with the work beside it."""
_LAYER_SECONDS = 1e-3
"""The host's time to launch one pass of a layer."""
_RING_STEP_SECONDS = 1e-4
"""The host's time to launch one step of the ring."""
_EXCHANGE_SECONDS = 1e-4
"""The time of one exchange with the experts' owners, however few the tokens."""
_EXCHANGE_MEMORY_PASSES = 3
"""An exchange reads or writes its rows this often, to sort them on either side."""
_BUSIEST_EXPERTS = 1.25
"""Under expert parallelism, a layer waits for a rank whose experts get this many times the mean load."""
_ATTENTION_BACKWARD_COST = 2.5
"""Attention's backward pass takes this many times the operations of its forward pass."""
_SPARSE_BACKWARD_COST = 3.5
"""Our sparse kernel computes the scores twice, for the queries' gradient and for the rows'."""


def exchanged_bytes(job: Job, layer: Layer, tokens: int, *, is_whole: bool) -> float:
    """Return the bytes of the rows that a rank exchanges for a layer's experts, including those that it keeps."""
    if not layer.experts:
        return 0
    rows = tokens * layer.experts.top_k
    return _exchanges(job, layer, tokens, is_whole=is_whole) * rows * job.model.hidden * job.types.compute


def _exchanges(job: Job, layer: Layer, tokens: int, *, is_whole: bool) -> int:
    """Return how often a layer's rows travel. Each pass sends them to their experts and back."""
    if job.expert_parallel_size == 1:
        return 0
    count = 2 * layer.passes
    is_tiled = job.tiles(tokens) > 1
    if layer.has_backward and (is_tiled or not is_whole):
        # A recomputation stops at the last saved tensor. Mostly the results need not come back for that.
        stops_early = not layer.mlp and (is_tiled or not layer.saves_mlp_result)
        count += 1 if stops_early else 2
    return count


def _multiplications(products: list[tuple[int, int]]) -> int:
    return sum(width * depth for width, depth in products)


def overlapped(first: float, second: float) -> float:
    """Return the time of two pieces of work that run side by side."""
    return max(first, second) + _EXPOSED_SHARE * min(first, second)


class Durations:
    """The seconds that each part of the model takes for one micro-batch, forward and backward."""

    def __init__(self, job: Job, load: Load) -> None:
        self._job = job
        self._load = load
        self._flops = job.peak_flops(job.cluster.card)
        self._layer_share = _FUSED_LAYER_SHARE if job.is_fused else _STOCK_LAYER_SHARE
        self._expert_share = _FUSED_EXPERT_SHARE if job.is_fused else _STOCK_EXPERT_SHARE
        self._expert_load = min(_BUSIEST_EXPERTS, job.expert_parallel_size)

    def of_head(self) -> float:
        model = self._job.model
        passes = 3 if model.trains_head else 2
        if self._job.options.run.stage == "dpo" or not model.has_plain_head:  # the logits are recomputed
            passes += 1
        return 2 * passes * model.head_values * self._load.labelled / (self._layer_share * self._flops)

    def of_tower(self, model: Skeleton, *, has_backward: bool) -> float:
        tower = model.tower
        images = self._load.images
        if not (tower and images):
            return 0
        product_passes = 1.0
        attention_passes = 1.0
        if has_backward and tower.is_trained:
            forward_passes = 2 if self._job.checkpoints else 1
            product_passes = forward_passes + 1 + tower.trained_share
            attention_passes = forward_passes + _ATTENTION_BACKWARD_COST
        products = product_passes * (tower.layer_flops(images) + tower.projector_flops(images))
        attention = attention_passes * tower.attention_flops(images)
        return (products / _TOWER_SHARE + attention / self._job.cluster.card.flash2_share) / self._flops

    def without_gradients(self, model: Skeleton) -> float:
        """Return the time of a forward pass alone."""
        seconds = 2 * model.head_values * self._load.labelled / (self._layer_share * self._flops)
        for layer, count in Counter(model.layers).items():
            seconds += count * self.of_layer(layer.frozen(), is_whole=False)
        return seconds + self.of_tower(model, has_backward=False)

    def of_layer(self, layer: Layer, is_whole: bool, saved_multiplications: float = 0) -> float:
        """Return a layer's time. Under `is_whole` it keeps all its activations, and so is not recomputed."""
        job = self._job
        tokens = self._load.tokens
        tiles = job.tiles(tokens)
        recomputes = layer.has_backward and not is_whole
        runs = layer.passes + 1 if recomputes else layer.passes

        # `work` counts multiplications for each token, divided by the share of the peak at which they run.
        work = sum(projection.multiplications(layer.passes) for projection in layer.projections) / self._layer_share
        if layer.experts:
            work += self._expert_load * layer.experts.multiplications(layer.passes) / self._expert_share
        work += (runs + 1) * layer.state_multiplications / _PLAIN_ATTENTION_SHARE
        in_layer = _multiplications(layer.recomputed_products())
        in_mlp = in_layer - _multiplications(layer.recomputed_products(with_mlp=False))
        if recomputes:
            work += in_layer / self._layer_share
        # Each tile is a checkpoint. Recomputing the layer leaves the MLP to those, unless its result is saved.
        if tiles > 1 and layer.has_backward and (is_whole or layer.saves_mlp_result):
            work += in_mlp / self._layer_share

        on_device = 2 * (work * tokens - saved_multiplications / _PRODUCT_SHARE) / self._flops
        spec = layer.recurrence
        if spec and spec.rule == Mixing.KIMI_DELTA_RULE:
            on_device += runs * tokens * spec.heads * spec.key_width * _KIMI_DECAY_BYTES / job.cluster.memory_bandwidth
        forwards = 2 if recomputes else 1
        on_streams = layer_traffic(job, layer, forwards=forwards, backwards=layer.passes - 1)
        on_device += tokens * on_streams / (_MEMORY_SHARE * job.cluster.memory_bandwidth)
        on_host = _LAYER_SECONDS * runs * (1 + (tiles - 1) / 4)
        seconds = max(on_device, on_host) + self._exchange(layer, is_whole=is_whole)

        if layer.indexing:
            return seconds + self._indexed(layer, layer.indexing, recomputes=recomputes)
        if not layer.attention:
            return seconds
        for part in self._load.parts:
            forward, backward = self._attention(layer.attention, part)
            seconds += forward
            if recomputes and not job.options.parallel.keep_attention_results:
                seconds += forward
            if layer.has_backward:
                seconds += backward
        return seconds

    def _indexed(self, layer: Layer, indexing: Indexing, *, recomputes: bool) -> float:
        """Return the seconds of indexed attention. A recomputation repeats all of it but the indexer."""
        job = self._job
        load = self._load
        spec = indexing.spec
        is_plain = job.uses_gpu and job.options.model.flash_attn == "disabled"
        memory_bandwidth = _MEMORY_SHARE * job.cluster.memory_bandwidth
        forwards = 2 if recomputes else 1
        backwards = 1 if layer.has_backward else 0
        seconds = 2 * indexing.multiplications(forwards + backwards) * load.tokens / (self._layer_share * self._flops)

        if spec.has_indexer:
            pairs = sum(part.scored_pairs(spec.rule.most_picks) for part in load.parts)
            share = _PLAIN_INDEXED_SHARE if is_plain else _INDEXER_SHARE
            seconds += pairs * spec.index_flops_per_pair / (share * self._flops)
            seconds += pairs / spec.rule.pool_size * _SCORE_PASSES * FLOAT32_BYTES / memory_bandwidth

        # Each query reads its own rows, and adds to their gradient. With few heads that takes longer than the products.
        row_bytes = spec.heads.token_width * job.types.compute
        grad_row_bytes = spec.heads.token_width * FLOAT32_BYTES
        per_pick = spec.flops_per_pick / ((_PLAIN_INDEXED_SHARE if is_plain else _SPARSE_ATTENTION_SHARE) * self._flops)
        forward = max(per_pick, row_bytes / memory_bandwidth)
        backward = max(_SPARSE_BACKWARD_COST * per_pick, (2 * row_bytes + 2 * grad_row_bytes) / memory_bandwidth)
        seconds += load.pairs(spec.rule.budget) * (forwards * forward + backwards * backward)

        # Nothing is computed while the rows travel.
        token_bytes = (forwards + backwards) * row_bytes + backwards * grad_row_bytes
        if spec.has_indexer:
            token_bytes += spec.index_dim * job.types.compute
        for part in load.parts:
            seconds += (part.ranks - 1) * part.ring_tokens * token_bytes / job.cluster.bandwidth(part.ranks)
        return seconds

    def _exchange(self, layer: Layer, *, is_whole: bool) -> float:
        """Return the seconds in which tokens travel to their experts and back. Nothing is computed meanwhile."""
        job = self._job
        size = job.expert_parallel_size
        if size == 1 or not layer.experts:
            return 0
        tokens = self._load.tokens
        busiest_bytes = self._expert_load * exchanged_bytes(job, layer, tokens, is_whole=is_whole)
        on_links = busiest_bytes * (size - 1) / size / job.cluster.bandwidth(size)
        in_memory = busiest_bytes * _EXCHANGE_MEMORY_PASSES / job.cluster.memory_bandwidth
        calls = job.tiles(tokens) * _exchanges(job, layer, tokens, is_whole=is_whole)
        return on_links + in_memory + calls * _EXCHANGE_SECONDS

    def _attention_share(self, attention: Attention) -> float:
        job = self._job
        card = job.cluster.card
        kernel = job.options.model.flash_attn
        if job.uses_gpu and kernel == "disabled":
            return _PLAIN_ATTENTION_SHARE
        if job.repeats_kv_heads(attention) and job.types.compute != FLOAT32_BYTES:
            return _LARGE_HEAD_SHARE
        # cuDNN takes neither windows nor a softcap.
        needs_flash = attention.window or decoder_of(job.model.config).attention_softcap
        is_flash2 = kernel == "fa2" or job.options.parallel.ring_engine != "native" or needs_flash
        return card.flash2_share if is_flash2 else card.attention_share

    def _attention(self, attention: Attention, part: PartLoad) -> tuple[float, float]:
        """Return the seconds of attention's forward pass and of its backward pass, with their communication."""
        job = self._job
        size = job.types.compute
        ulysses = job.ulysses_size(part) if part.ring_tokens else 1
        heads = math.ceil(attention.heads / ulysses) * ulysses  # the rank with the most heads decides
        flops = part.pairs(attention.window) * attention.flops_per_pair * heads / attention.heads
        kernel_seconds = flops / (self._attention_share(attention) * self._flops)

        steps = job.ring_steps(attention, part)
        kv_values = part.ring_tokens * (attention.head_dim + attention.value_dim) * max(attention.kv_heads, ulysses)
        ring_bandwidth = job.cluster.bandwidth(part.ranks)
        forward_ring = steps * kv_values * size / ring_bandwidth
        backward_ring = steps * kv_values * (size + FLOAT32_BYTES) / ring_bandwidth  # their gradients travel too

        all_to_all_bytes = (2 * part.ring_tokens * attention.query_width + kv_values) * size * (ulysses - 1) / ulysses
        blocking = all_to_all_bytes / job.cluster.bandwidth(ulysses) + steps * _RING_STEP_SECONDS
        forward = overlapped(kernel_seconds, forward_ring) + blocking
        backward = overlapped(_ATTENTION_BACKWARD_COST * kernel_seconds, backward_ring) + 2 * blocking
        return forward, backward
