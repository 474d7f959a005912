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
        """Replace the stock temperature tuning, which counts the input's tokens, with one that reads positions."""
        for layer in layers:
            attention = layer.get_submodule("self_attn")
            if attention.attn_temperature_tuning and not attention.use_rope:
                hook = partial(_with_temperature, self.text.floor_scale, self.text.attn_scale)
                attention.register_forward_pre_hook(hook, with_kwargs=True)


def _with_temperature(
    floor_scale: int, attn_scale: float, attention: nn.Module, inputs: tuple[Tensor, ...], kwargs: dict[str, Tensor]
) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    """Add `query_scales` to the attention's arguments. Our attention multiplies the queries by them."""
    is_ordinary_pass = "shard_positions" not in kwargs
    vars(attention)["attn_temperature_tuning"] = is_ordinary_pass
    if is_ordinary_pass:
        return inputs, kwargs
    steps = (kwargs["shard_positions"] + 1) // floor_scale
    query_scales = 1 + attn_scale * steps.float().log1p()
    return inputs, kwargs | {"query_scales": query_scales}
