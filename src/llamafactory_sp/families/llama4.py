"""Llama 4, whose layers attend within chunks, or to everything with queries that grow with their position."""

from functools import partial

from torch import Tensor, nn

from llamafactory_sp.families.family import Family


class Llama4(Family):
    model_types = ("llama4_text",)
    is_tested = True
    has_balancing_loss = False  # its config has the settings, but the model reads none of them
    mlp = "feed_forward"
    barred_from_lora = ("router",)  # which returns its scores beside its logits

    def adapt(self, layers: nn.ModuleList) -> None:
        for attention in (layer.get_submodule("self_attn") for layer in layers):
            if attention.attn_temperature_tuning and not attention.use_rope:
                vars(attention)["attn_temperature_tuning"] = False
                tuned = partial(_with_temperature, self.text.floor_scale, self.text.attn_scale)
                attention.register_forward_pre_hook(tuned, with_kwargs=True)


def _with_temperature(
    step: int, scale: float, attention: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Tensor]
) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    steps = (named["shard_positions"] + 1) // step
    return inputs, named | {"query_scales": 1 + scale * steps.float().log1p()}
