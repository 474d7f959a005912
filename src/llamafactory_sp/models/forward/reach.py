"""Checking on the loaded model that every layer which mixes tokens does it through us."""

from collections.abc import Set

from transformers import PreTrainedModel

from llamafactory_sp.errors import UserError
from llamafactory_sp.families import decoder_of, recurrent_forward
from llamafactory_sp.models.anatomy import decoder_layers

_TOKEN_BY_TOKEN = ("mlp", "moe")


class Unshardable(UserError):
    """Every rank meets it at the same place of its first forward pass, unless the probe has met it before."""

    def __init__(self, feature: str) -> None:
        super().__init__(
            f"The model cannot be sharded exactly: it has {feature}. "
            "If transformers has the model, remove trust_remote_code to use its code."
        )
        self.feature = feature


class Reach:
    """A layer with attention of its own would see its rank's tokens alone, across samples, and raise nothing."""

    def __init__(self, model: PreTrainedModel) -> None:
        kinds = dict(enumerate(decoder_of(model.config).layer_types))
        self._layers = {
            number: set(layer.modules())
            for number, layer in enumerate(decoder_layers(model))
            if kinds.get(number) not in _TOKEN_BY_TOKEN and not any(map(recurrent_forward, layer.modules()))
        }

    def check(self, callers: Set[object]) -> None:
        """Those are the modules that called our attention in a forward pass."""
        if missing := [number for number, modules in self._layers.items() if modules.isdisjoint(callers)]:
            where = "" if len(missing) == len(self._layers) else f" in layer {missing[0]}"
            raise Unshardable(f"attention of its own{where}, outside transformers' attention interface")
