"""Falcon-H1, which has Mamba-2 beside attention in every layer."""

from typing import TYPE_CHECKING, cast

from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.attention.recurrent.selection import RecurrentSpec
from llamafactory_sp.families.family import Family
from llamafactory_sp.families.mamba2 import mamba2_spec, scan

if TYPE_CHECKING:
    from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1Mixer


def _forward(
    layer: "FalconH1Mixer", hidden_states: Tensor, *, shard_attention: MicroBatchAttention, **unused: object
) -> Tensor:
    """Replace the layer's forward, for one shard: [1, T/P, hidden] -> [1, T/P, hidden]."""
    projected = layer.in_proj(hidden_states * cast(float, layer.ssm_in_multiplier))
    # Under autocast the multipliers may be in float32, and would take the scan there with them.
    projected = projected * layer.get_buffer("mup_vector").to(projected.dtype)
    output, gate = scan(layer, projected, shard_attention)
    gated = layer.norm(output, gate) if layer.mamba_rms_norm else output * functional.silu(gate)
    return layer.out_proj(gated[None].to(gate.dtype))


class FalconH1(Family):
    model_types = ("falcon_h1",)
    is_tested = True
    mlp = "feed_forward"
    recurrent_forwards = dict.fromkeys(("FalconH1Mixer",), _forward)
    barred_from_lora = ("out_proj",)

    @property
    def logit_scale(self) -> float:
        return self.text.lm_head_multiplier if self._has_logit_rule else 1

    @property
    def recurrence(self) -> RecurrentSpec:
        return mamba2_spec(self.text)

    def shrink(self) -> None:
        text = self.text
        heads_per_group = text.mamba_n_heads // text.mamba_n_groups
        text.mamba_n_groups = min(text.mamba_n_groups, 2)
        text.mamba_n_heads = text.mamba_n_groups * min(heads_per_group, 4)
        text.mamba_d_ssm = text.mamba_n_heads * text.mamba_d_head
