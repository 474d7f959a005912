"""Kimi Linear and Ling 3, most of whose layers are Kimi delta attention."""

from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from llamafactory_sp.attention.kernels.interface import accumulator_dtype
from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.attention.recurrent.delta_rule import DeltaInputs
from llamafactory_sp.attention.recurrent.selection import Mixing, RecurrentSpec
from llamafactory_sp.families.convolution import convolve
from llamafactory_sp.families.family import Family

if TYPE_CHECKING:
    from transformers.models.bailing_hybrid.modeling_bailing_hybrid import BailingHybridDeltaAttention
    from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention


def kimi_delta_forward(
    layer: "KimiLinearDeltaAttention", hidden_states: Tensor, *, shard_attention: MicroBatchAttention, **unused: object
) -> Tensor:
    """Replace the forward of a layer that has the parts of Kimi Linear's, for one shard."""
    gate = layer.g_b_proj(layer.g_a_proj(hidden_states))
    return _mix(layer, hidden_states, gate, shard_attention)


def _bailing_forward(
    layer: "BailingHybridDeltaAttention",
    hidden_states: Tensor,
    *,
    shard_attention: MicroBatchAttention,
    **unused: object,
) -> Tensor:
    """Replace the forward of a Ling layer, whose output's gate comes from one projection."""
    return _mix(layer, hidden_states, layer.g_proj(hidden_states), shard_attention)


def _mix(
    layer: "KimiLinearDeltaAttention | BailingHybridDeltaAttention",
    hidden_states: Tensor,
    gate: Tensor,
    attention: MicroBatchAttention,
) -> Tensor:
    """Run the layer, given its output's gate: [1, T/P, hidden] -> [1, T/P, hidden]."""
    recurrence = attention.recurrence(hidden_states.device)
    parts = [projection(hidden_states).squeeze(0) for projection in (layer.q_proj, layer.k_proj, layer.v_proj)]
    query, key, value = convolve(parts, layer.conv1d, layer.activation, recurrence)
    log_decay = layer.forget_gate(hidden_states).squeeze(0)  # [T/P, H, K]. Each family has its own formula.
    inputs = DeltaInputs(
        query=query.unflatten(1, (-1, layer.head_dim)),
        key=key.unflatten(1, (-1, layer.head_dim)),
        value=value.unflatten(1, (-1, layer.head_dim)),
        write=layer.b_proj(hidden_states).squeeze(0).sigmoid(),
        log_decay=log_decay.to(accumulator_dtype(log_decay.dtype)),
    )
    output = layer.o_norm(recurrence.delta_rule(inputs).flatten(0, 1), gate.reshape(-1, layer.head_dim))
    return layer.o_proj(output.reshape(gate.shape))


class KimiDelta(Family):
    model_types: ClassVar[tuple[str, ...]] = ("kimi_linear", "bailing_hybrid")
    is_tested = True
    recurrent_forwards: ClassVar = {
        "KimiLinearDeltaAttention": kimi_delta_forward,
        "BailingHybridDeltaAttention": _bailing_forward,
    }

    @property
    def recurrence(self) -> RecurrentSpec:
        text = self.text
        return RecurrentSpec(
            convolution_width=text.linear_conv_kernel_dim,
            rule=Mixing.KIMI_DELTA_RULE,
            heads=text.linear_num_heads,
            groups=text.linear_num_heads,
            key_width=text.linear_head_dim,
            value_width=text.linear_head_dim,
        )

    def shrink(self) -> None:
        self.text.linear_num_heads = min(self.text.linear_num_heads, self.text.num_attention_heads)
