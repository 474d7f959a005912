"""Checking on the loaded model that every layer which mixes tokens does it through us."""

from collections.abc import Set

from torch import nn
from transformers import PreTrainedModel

from llamafactory_sp.errors import UserError
from llamafactory_sp.families import decoder_of, recurrent_forward
from llamafactory_sp.families.family import BESIDE_ATTENTION
from llamafactory_sp.models.anatomy import decoder_layers

_TOKEN_BY_TOKEN = ("mlp", "moe")


class Unshardable(UserError):
    """The model has a feature that cannot be sharded exactly.

    Every rank raises this at the same place in its first forward pass, unless the probe has found the feature before.
    """

    def __init__(self, feature: str) -> None:
        super().__init__(
            f"The model cannot be sharded exactly: it has {feature}. "
            "If transformers has the model, remove trust_remote_code to use its code."
        )
        self.feature = feature


class Reach:
    """Checks that every attention layer calls our attention.

    A layer with attention of its own would see only its rank's tokens, across samples, and would raise nothing.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        layer_types = dict(enumerate(decoder_of(model.config).layer_types))
        self._modules_by_layer: dict[int, set[nn.Module]] = {}
        for number, layer in enumerate(decoder_layers(model)):
            is_recurrent = any(recurrent_forward(module) for module in layer.modules())
            kind = layer_types.get(number)
            has_attention = kind == BESIDE_ATTENTION if is_recurrent else kind not in _TOKEN_BY_TOKEN
            if has_attention:
                self._modules_by_layer[number] = set(layer.modules())

    def check(self, callers: Set[object]) -> None:
        """Raise unless each attention layer has a module among `callers`, which called us in a forward pass."""
        missing = [number for number, modules in self._modules_by_layer.items() if modules.isdisjoint(callers)]
        if not missing:
            return
        where = "" if len(missing) == len(self._modules_by_layer) else f" in layer {missing[0]}"
        raise Unshardable(f"attention of its own{where}, outside transformers' attention interface")
