"""The operations that a model needs for a micro-batch, whatever way they are computed: the numerator of MFU."""

from collections import Counter

from llamafactory_sp.training.estimate.layers import Layer
from llamafactory_sp.training.estimate.load import Load
from llamafactory_sp.training.estimate.skeleton import Skeleton
from llamafactory_sp.training.estimate.tower import Tower


def model_flops(model: Skeleton, load: Load) -> float:
    """Return one rank's share of the forward and the backward pass. Padding and recomputation do not count."""
    flops = sum(count * _of_layer(layer, load) for layer, count in Counter(model.layers).items())
    head_passes = 3 if model.trains_head else 2
    flops += 2 * model.head_values * head_passes * load.labelled
    if model.tower:
        flops += _of_tower(model.tower, load)
    return flops


def teacher_flops(teacher: Skeleton, load: Load) -> float:
    """Return the same for a frozen model, whose head has no backward pass either."""
    return model_flops(teacher, load) - 2 * teacher.head_values * load.labelled


def _of_layer(layer: Layer, load: Load) -> float:
    # The backward pass takes one product for the input's gradient, and one more for that of a trained weight.
    passes = layer.passes
    multiplications: float = sum(projection.multiplications(passes) for projection in layer.projections)
    if layer.experts:
        multiplications += layer.experts.multiplications(passes)
    # Both factors of these products need a gradient.
    mixing_passes = 3 if layer.has_backward else 1
    multiplications += mixing_passes * layer.state_multiplications
    flops = 2 * multiplications * load.real_tokens
    if layer.indexing:
        spec = layer.indexing.spec
        flops += 2 * layer.indexing.multiplications(passes) * load.real_tokens
        flops += mixing_passes * spec.flops_per_pick * load.pairs(spec.rule.budget)
        flops += spec.index_flops_per_pair * sum(part.scored_pairs(spec.rule.most_picks) for part in load.parts)
    elif layer.attention:
        flops += mixing_passes * layer.attention.flops_per_pair * load.pairs(layer.attention.window)
    return flops


def _of_tower(tower: Tower, load: Load) -> float:
    passes = 2 if tower.is_trained else 1
    attention_passes = 3 if tower.is_trained else 1
    projector_passes = passes + 1 if tower.projector.trained else passes
    flops = (passes + tower.trained_share) * tower.layer_flops(load.images)
    flops += attention_passes * tower.attention_flops(load.images)
    return flops + projector_passes * tower.projector_flops(load.images)
