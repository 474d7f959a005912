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
        return RecurrentSpec(
            convolution_width=text.conv_kernel,
            rule=Mixing.MAMBA2,
            heads=text.mamba_num_heads,
            groups=text.n_groups,
            key_width=text.ssm_state_size,
            value_width=text.mamba_head_dim,
        )

    def shrink(self) -> None:
        text = self.text
        heads_per_group = text.mamba_num_heads // text.n_groups
        text.n_groups = min(text.n_groups, 2)
        text.mamba_num_heads = text.n_groups * min(heads_per_group, 4)
        text.moe_shared_expert_intermediate_size = text.moe_intermediate_size
