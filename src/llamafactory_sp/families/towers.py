"""Runs a vision tower's attention as one variable-length call a layer, with lengths that the host knows."""

import copy
import logging
from collections.abc import Mapping

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from llamafactory_sp.attention.kernels.interface import Qkv, Softmax
from llamafactory_sp.attention.separate import SeparateAttention

logger = logging.getLogger(__name__)

# Only for a name with "flash" in it do towers hand over all images at once, and build no mask.
_ATTENTION_NAME = "llamafactory_sp_flash_for_towers"


class TowerAttention:
    """The `tower_attention` argument of a tower that `connect_tower` has changed.

    It gives every layer the `default` attention, except for those in `by_module`.
    """

    def __init__(
        self, default: SeparateAttention, by_module: Mapping[nn.Module, SeparateAttention] | None = None
    ) -> None:
        self._default = default
        self._by_module = by_module or {}

    def of(self, module: nn.Module) -> SeparateAttention:
        return self._by_module.get(module, self._default)


def connect_tower(tower: PreTrainedModel) -> None:
    """Give the tower our attention, unless it has it already."""
    shared_config = tower.config
    if shared_config._attn_implementation == _ATTENTION_NAME:
        return
    dropout = getattr(shared_config, "attention_dropout", 0)
    if dropout:
        logger.warning("Attention dropout in the vision tower (attention_dropout=%g) is ignored.", dropout)
    AttentionInterface.register(_ATTENTION_NAME, _attend)
    # `set_attn_implementation` would look for a flash-attn package of that name. So would any model that is built from
    # this config later, which is why the tower gets a copy.
    own_config = copy.copy(shared_config)
    own_config._attn_implementation = _ATTENTION_NAME
    for module in tower.modules():
        if getattr(module, "config", None) is shared_config:
            vars(module)["config"] = own_config


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tower_attention: TowerAttention,
    scaling: float,
    **unused: object,
) -> tuple[Tensor, None]:
    """Attend as transformers' `AttentionInterface` expects: [B, H, T, D] -> [B, T, H, D], and no weights."""
    assert attention_mask is None, "the tower built a mask"
    inputs = Qkv(_tokens_first(query), _tokens_first(key), _tokens_first(value))
    output = tower_attention.of(module)(inputs, Softmax(scaling))
    return output.unflatten(0, (len(query), -1)), None


def _tokens_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)  # [B, H, T, D] -> [B x T, H, D]
