"""Granite 4: Mamba-2 layers between attention, with or without experts."""

from math import gcd

from llamafactory_sp.attention.recurrent.selection import RecurrentSpec
from llamafactory_sp.families.family import Family
from llamafactory_sp.families.mamba2 import mamba2_forward, mamba2_spec


class GraniteHybrid(Family):
    model_types = ("granitemoehybrid",)
    is_tested = True
    mlp = "shared_mlp"
    recurrent_forwards = dict.fromkeys(("GraniteMoeHybridMambaLayer",), mamba2_forward)

    @property
    def recurrence(self) -> RecurrentSpec:
        return mamba2_spec(self.text)

    def shrink(self) -> None:
        """Fit the Mamba heads to the new hidden size, a multiple of which they must fill exactly."""
        text = self.text
        inner_size = text.mamba_expand * text.hidden_size
        text.mamba_d_head = gcd(inner_size, text.mamba_d_head)
        text.mamba_n_heads = inner_size // text.mamba_d_head
        text.mamba_n_groups = gcd(text.mamba_n_heads, text.mamba_n_groups)
