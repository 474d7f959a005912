"""Running each MLP a tile of tokens at a time, so that its large activations never exist for a whole shard."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from llamafactory_sp.errors import UserError
from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.anatomy import decoder_layers
from llamafactory_sp.models.chunking import split_evenly
from llamafactory_sp.models.memory.first_pass import FirstPass, once
from llamafactory_sp.models.memory.kept_products import is_recomputing, keeping_nothing

TILE_TOKENS = 1024
GPU_TILE_TOKENS = 8192
"""A GPU takes longer over such a tile than the host takes to launch its kernels. An 8B model's needs about 1 GiB."""


def has_mlps(model: PreTrainedModel) -> bool:
    """Return whether every decoder layer has its MLP where tiling looks for it."""
    return all(hasattr(layer, decoder_of(model.config).mlp) for layer in decoder_layers(model))


def mlps_of(model: PreTrainedModel) -> list[nn.Module]:
    """Return the MLP of each decoder layer."""
    name = decoder_of(model.config).mlp
    if not has_mlps(model):
        raise UserError(f"tiled_mlp finds no `{name}` in the layers of {model.config.model_type}. Remove it.")
    return [layer.get_submodule(name) for layer in decoder_layers(model)]


class MlpTiling:
    """Makes a model's MLPs run in tiles. An MLP gets only its input, so the number of tiles is kept here."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._count = 1
        self._has_tiled = False
        for mlp in mlps_of(model):
            mlp.forward = partial(self._in_tiles, mlp.forward)

    def prepare(self, most_tokens: int, device: torch.device) -> None:
        """Set the number of tiles for the next forward pass.

        `most_tokens` is the largest shard of any rank, so that all ranks call the MLP's parts equally often.
        """
        tile_tokens = GPU_TILE_TOKENS if device.type == "cuda" else TILE_TOKENS
        self._count = math.ceil(most_tokens / tile_tokens)
        # Once a shard has been tiled, even a single tile is checkpointed. Otherwise a short shard would hold more for
        # each token than the activation budget has measured on long ones.
        if self._count > 1:
            self._has_tiled = True

    def _in_tiles(self, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor | tuple[Tensor, None]:
        is_repeat = is_recomputing()  # `keeping_nothing` hides this
        with keeping_nothing():
            if not self._has_tiled:
                return forward(hidden)
            length = hidden.shape[1]
            if length < self._count:  # experts cannot take an empty tile
                hidden = functional.pad(hidden, (0, 0, 0, self._count - length))
            tiles = split_evenly(hidden, self._count, dim=1)
            # A tile is recomputed on its own and with its layer. Both get the results of its first pass.
            calls = [partial(_run_tile, forward, once(FirstPass)) for _ in tiles]
            if is_repeat:
                outputs = _recompute(calls, tiles)
            else:
                outputs = [checkpoint(call, tile, use_reentrant=False) for call, tile in zip(calls, tiles, strict=True)]
        if isinstance(outputs[0], tuple):
            # The second value holds router scores, which the layer drops. Llama 4's tokens have no batch dimension.
            batched = [output[0].view(1, -1, hidden.shape[2]) for output in outputs]
            return torch.cat(batched, dim=1)[:, :length], None
        return torch.cat(outputs, dim=1)[:, :length]


def _run_tile(forward: Callable[[Tensor], Tensor], first_pass: FirstPass, tile: Tensor) -> Tensor:
    with first_pass.running():
        return forward(tile)


def _recompute(calls: Sequence[Callable[[Tensor], Tensor]], tiles: list[Tensor]) -> list[Tensor]:
    """In a layer's recomputation, first save the tiles' inputs as the forward pass did.

    Most layers need nothing more, so their recomputation stops there, and the MLP does not run a third time.
    """
    for tile in tiles:
        checkpoint(lambda unused: None, tile, use_reentrant=False)
    with saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing):  # this graph is never differentiated
        return [call(tile) for call, tile in zip(calls, tiles, strict=True)]
