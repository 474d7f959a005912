"""The Mamba-2 layer, which Granite 4, Nemotron-H and Falcon-H1 share."""

from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig

from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.attention.recurrent.mamba2 import MambaInputs
from llamafactory_sp.attention.recurrent.selection import Mixing, RecurrentSpec
from llamafactory_sp.families.convolution import convolve

if TYPE_CHECKING:
    from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1Mixer
    from transformers.models.granitemoehybrid.modeling_granitemoehybrid import GraniteMoeHybridMambaLayer
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer


def mamba2_forward(
    layer: "GraniteMoeHybridMambaLayer | NemotronHMamba2Mixer",
    hidden_states: Tensor,
    *,
    shard_attention: MicroBatchAttention,
    **unused: object,
) -> Tensor:
    """Replace the layer's forward, for one shard: [1, T/P, hidden] -> [1, T/P, hidden]."""
    output, gate = scan(layer, layer.in_proj(hidden_states), shard_attention)
    return layer.out_proj(layer.norm(output, gate)[None].to(gate.dtype))


def scan(
    layer: "GraniteMoeHybridMambaLayer | NemotronHMamba2Mixer | FalconH1Mixer",
    projected: Tensor,
    attention: MicroBatchAttention,
) -> tuple[Tensor, Tensor]:
    """Convolve and scan the projected tokens [1, T/P, C]. Return the output and its gate, each [T/P, H x V]."""
    recurrence = attention.recurrence(projected.device)
    value_size = layer.intermediate_size
    key_size = (layer.conv_dim - value_size) // 2
    gate, *parts, step = projected.squeeze(0).split([value_size, value_size, key_size, key_size, layer.num_heads], 1)
    value, key, query = convolve(parts, layer.conv1d, layer.activation, recurrence)
    step_limits = layer.time_step_limit or (0.0,)
    inputs = MambaInputs(
        query=query.unflatten(1, (layer.n_groups, -1)),
        key=key.unflatten(1, (layer.n_groups, -1)),
        value=value.unflatten(1, (layer.num_heads, -1)),
        step=functional.softplus(step.float() + layer.dt_bias).clamp(*step_limits),
        rate=-layer.A_log.float().exp()[None],
        skip=layer.D.float()[None],
    )
    return recurrence.mamba2(inputs).flatten(1).contiguous(), gate


def mamba2_spec(text: PreTrainedConfig) -> RecurrentSpec:
    """Return the sizes from a config that names them as Granite's and Falcon's do."""
    return RecurrentSpec(
        convolution_width=text.mamba_d_conv,
        rule=Mixing.MAMBA2,
        heads=text.mamba_n_heads,
        groups=text.mamba_n_groups,
        key_width=text.mamba_d_state,
        value_width=text.mamba_d_head,
    )
