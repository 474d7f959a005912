"""Keeping weights tied, or apart, while accelerate moves a model to FSDP2."""

from functools import partial

import torch.distributed as dist
from torch import nn

from llamafactory_sp.models.anatomy import Model, without_adapter


def keep_ties(model: Model) -> None:
    """accelerate calls `tie_weights`, which goes by the config: it knows no adapter, nor what the checkpoint held."""
    base = without_adapter(model)
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    first_names: dict[nn.Parameter, str] = {}
    ties = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if (first := first_names.setdefault(weight, name)) != name:
            ties[name] = first
    # Unless these two are tied they are sharded apart, and the frozen originals inside an adapter cannot span both.
    in_head = {name for name in ties if _owner(model, name) in head.modules()}
    kept = [ties if embedding.weight is head.weight else {name: ties[name] for name in ties.keys() - in_head}]
    dist.broadcast_object_list(kept)  # the first rank may be alone in having seen the weights
    for name in ties.keys() - kept[0].keys():
        weight = model.get_parameter(name)
        _put(model, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
    vars(model)["tie_weights"] = partial(_tie, model, kept[0])


def _tie(model: Model, ties: dict[str, str]) -> None:
    for name, first in ties.items():
        _put(model, name, model.get_parameter(first))


def _owner(model: Model, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def _put(model: Model, name: str, weight: nn.Parameter) -> None:
    setattr(_owner(model, name), name.rpartition(".")[2], weight)
