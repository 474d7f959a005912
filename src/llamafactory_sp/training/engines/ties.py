"""Making the ranks agree on which weights are tied, before FSDP2 shards them."""

import torch.distributed as dist
from torch import nn

from llamafactory_sp.models.anatomy import Model, without_adapter


def keep_ties(model: Model) -> None:
    """Tie the weights as they are on the first rank. The others go by the config, not by what the files held."""
    first_names: dict[nn.Parameter, str] = {}
    ties = {}  # from a weight's later names to its first
    for name, weight in model.named_parameters(remove_duplicate=False):
        first_name = first_names.setdefault(weight, name)
        if first_name != name:
            ties[name] = first_name

    base = without_adapter(model)
    head = base.get_output_embeddings()
    kept = ties
    if base.get_input_embeddings().weight is not head.weight:
        # The two are then sharded apart, and the frozen originals inside an adapter cannot span both.
        kept = {name: first for name, first in ties.items() if _owner(model, name) not in head.modules()}
    message = [kept]
    dist.broadcast_object_list(message)  # the first rank may be alone in having seen the weights
    kept = message[0]

    for name in ties.keys() - kept.keys():
        weight = model.get_parameter(name)
        _put(model, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
    for name, first in kept.items():
        _put(model, name, model.get_parameter(first))


def _owner(model: Model, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def _put(model: Model, name: str, weight: nn.Parameter) -> None:
    setattr(_owner(model, name), name.rpartition(".")[2], weight)
