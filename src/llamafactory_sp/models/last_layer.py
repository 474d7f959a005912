"""Sparing the last layer the work that no loss reads: the prompts' queries, and the MLP on unlabelled rows."""

from typing import Any

from torch import Tensor, nn

from llamafactory_sp.data.shards import Shard
from llamafactory_sp.models.anatomy import decoder_layers
from llamafactory_sp.models.families import TEXT_FAMILIES, VISION_FAMILIES


class Answers:
    """What the loss reads of a shard. A plain class, so that FSDP2 hands it on as it is."""

    def __init__(self, shard: Shard) -> None:
        self.prompts: tuple[int, ...] = tuple(shard["prompts"])  # pinning memory may have made it a list
        rows = shard["labelled_rows"]
        self.rows: Tensor = rows if len(rows) else rows.new_zeros(1)  # experts cannot take an empty input


def can_trim_last_layer(model: Any) -> bool:
    """Other code may run a layer twice, or mix the tokens after it."""
    decoder = model.config.get_text_config().model_type
    is_known = decoder in TEXT_FAMILIES or decoder.removesuffix("_text") in VISION_FAMILIES
    return is_known and type(model).__module__.startswith("transformers.")


class LastLayerTrimming:
    """Acts on the forward passes that are given `answers=`. Hooks, since Liger and tiling replace an MLP's forward."""

    def __init__(self, model: Any) -> None:
        self._rows: Tensor | None = None
        self._length = 0
        layer = decoder_layers(model)[-1]
        for part in layer.children():  # recomputation runs their hooks, but not the layer's own
            part.register_forward_pre_hook(self._enter_attention, with_kwargs=True)
        layer.mlp.register_forward_pre_hook(self._take_rows)
        layer.mlp.register_forward_hook(self._put_rows_back)

    def _enter_attention(self, part: nn.Module, inputs: Any, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The MLP is called with its input alone, so its rows are noted on the way."""
        if "shard_attention" not in settings:
            return inputs, settings
        answers: Answers | None = settings.get("answers")
        self._rows = answers.rows if answers else None
        return inputs, (settings | {"skipped_prompts": answers.prompts} if answers else settings)

    def _take_rows(self, mlp: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        (hidden,) = inputs
        self._length = hidden.shape[1]
        return inputs if self._rows is None else (hidden.index_select(1, self._rows),)

    def _put_rows_back(self, mlp: nn.Module, inputs: Any, output: Any) -> Any:
        if self._rows is None:
            return output
        taken = output[0] if isinstance(output, tuple) else output  # with router scores, which the layer drops
        hidden = taken.new_zeros(1, self._length, taken.shape[-1]).index_copy_(1, self._rows, taken)
        return (hidden, None) if isinstance(output, tuple) else hidden
