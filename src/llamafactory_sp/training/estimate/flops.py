"""The operations that a model needs for a micro-batch, whatever way they are computed: the numerator of MFU."""

from collections import Counter

from llamafactory_sp.training.estimate.skeleton import Layer, Skeleton
from llamafactory_sp.training.estimate.tower import Tower
from llamafactory_sp.training.estimate.workload import Load


def model_flops(model: Skeleton, load: Load) -> float:
    """Return one rank's share of the forward and the backward pass. Padding and recomputation do not count."""
    flops = sum(count * _of_layer(layer, load) for layer, count in Counter(model.layers).items())
    head = model.vocabulary * model.hidden
    head_passes = 2 + (model.head.trained >= head)
    flops += 2 * head * head_passes * load.labelled
    if model.tower:
        flops += _of_tower(model.tower, load)
    return flops


def _of_layer(layer: Layer, load: Load) -> float:
    # The backward pass takes one product for the input's gradient, and one more for that of a trained weight.
    passes = 1 + layer.has_backward
    multiplications: float = sum(projection.multiplications(passes) for projection in (*layer.mixer, *layer.mlp))
    if layer.experts:
        multiplications += layer.experts.multiplications(passes)
    # Both factors of these products need a gradient.
    mixing_passes = 1 + 2 * layer.has_backward
    multiplications += mixing_passes * layer.state_multiplications
    flops = 2 * multiplications * load.real_tokens
    if layer.attention:
        flops += mixing_passes * layer.attention.flops_per_pair * load.pairs(layer.attention.window)
    return flops


def _of_tower(tower: Tower, load: Load) -> float:
    trained_share = tower.layers.trained / max(tower.layers.total, 1)
    flops = (1 + tower.is_trained + trained_share) * tower.layer_flops(load.images)
    flops += (1 + 2 * tower.is_trained) * tower.attention_flops(load.images)
    projector_passes = 1 + tower.is_trained + (tower.projector.trained > 0)
    return flops + projector_passes * tower.projector_flops(load.images)
