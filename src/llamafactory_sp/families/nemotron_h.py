"""Nemotron-H and the Nemotron Nano models. Each layer is one thing: Mamba-2, attention, an MLP or experts."""

from llamafactory_sp.attention.recurrent.selection import Mixing, RecurrentSpec
from llamafactory_sp.families.family import Family
from llamafactory_sp.families.mamba2 import mamba2_forward


class NemotronH(Family):
    model_types = ("nemotron_h",)
    is_tested = True
    recurrent_forwards = dict.fromkeys(("NemotronHMamba2Mixer",), mamba2_forward)
    barred_from_lora = ("out_proj",)

    @property
    def recurrence(self) -> RecurrentSpec:
        text = self.text
        sizes = text.mamba_num_heads, text.n_groups, text.ssm_state_size, text.mamba_head_dim
        return RecurrentSpec(text.conv_kernel, Mixing.MAMBA2, *sizes)

    def shrink(self) -> None:
        text = self.text
        sharing, text.n_groups = text.mamba_num_heads // text.n_groups, min(text.n_groups, 2)
        text.mamba_num_heads = text.n_groups * min(sharing, 4)
        text.moe_shared_expert_intermediate_size = text.moe_intermediate_size
