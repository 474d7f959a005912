"""LFM2, its mixture of experts and LFM3, many of whose layers are gated short convolutions."""

from typing import TYPE_CHECKING

from torch import Tensor

from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.attention.recurrent.selection import RecurrentSpec
from llamafactory_sp.families.convolution import convolve
from llamafactory_sp.families.family import Family

if TYPE_CHECKING:
    from transformers.models.lfm2.modeling_lfm2 import Lfm2ShortConv


def _short_convolution_forward(
    layer: "Lfm2ShortConv", hidden_states: Tensor, *, shard_attention: MicroBatchAttention, **unused: object
) -> Tensor:
    """Replace the layer's forward, for one shard: [1, T/P, hidden] -> [1, T/P, hidden]."""
    input_gate, output_gate, tokens = layer.in_proj(hidden_states).squeeze(0).chunk(3, 1)
    recurrence = shard_attention.recurrence(tokens.device)
    (mixed,) = convolve([input_gate * tokens], layer.conv, activation=None, recurrence=recurrence)
    return layer.out_proj((output_gate * mixed)[None])


class Lfm2(Family):
    model_types = ("lfm2", "lfm2_moe", "lfm3")
    is_tested = True
    mlp = "feed_forward"
    recurrent_forwards = dict.fromkeys(
        ("Lfm2ShortConv", "Lfm2MoeShortConv", "Lfm3ShortConv"), _short_convolution_forward
    )

    @property
    def recurrence(self) -> RecurrentSpec:
        return RecurrentSpec(convolution_width=self.text.conv_L_cache)

    def shrink(self) -> None:
        """Keep at most one dense layer, so that the few layers that are left include experts."""
        if hasattr(self.text, "num_dense_layers"):
            self.text.num_dense_layers = min(self.text.num_dense_layers, 1)
