"""Granite 4: Mamba-2 layers between attention, with or without experts."""

from math import gcd

from llamafactory_sp.attention.recurrent.selection import Mixing, RecurrentSpec
from llamafactory_sp.families.family import Family
from llamafactory_sp.families.mamba2 import mamba2_forward


class GraniteHybrid(Family):
    model_types = ("granitemoehybrid",)
    is_tested = True
    mlp = "shared_mlp"
    recurrent_forwards = dict.fromkeys(("GraniteMoeHybridMambaLayer",), mamba2_forward)

    @property
    def recurrence(self) -> RecurrentSpec:
        text = self.text
        sizes = text.mamba_n_heads, text.mamba_n_groups, text.mamba_d_state, text.mamba_d_head
        return RecurrentSpec(text.mamba_d_conv, Mixing.MAMBA2, *sizes)

    def shrink(self) -> None:
        """Its Mamba heads must fill a multiple of the hidden size."""
        text = self.text
        width = text.mamba_expand * text.hidden_size
        text.mamba_d_head = gcd(width, text.mamba_d_head)
        text.mamba_n_heads = width // text.mamba_d_head
        text.mamba_n_groups = gcd(text.mamba_n_heads, text.mamba_n_groups)
