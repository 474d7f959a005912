"""LoRA+: a higher learning rate for an adapter's second matrices, which start at zero."""

from collections import defaultdict
from collections.abc import Iterator

from torch import nn
from torch.optim import Optimizer

from llamafactory_sp.config.options import Options
from llamafactory_sp.training.engines.engine import Engine


def loraplus_problems(engine: Engine, options: Options) -> Iterator[str]:
    if not (options.loraplus_rates and options.trainer.do_train):
        return
    if engine.sets_learning_rate:
        yield "The DeepSpeed config's optimizer and scheduler have one rate for all weights. For LoRA+, remove both."
    if options.trainer.optim.endswith(("layerwise", "lomo")):
        yield f"optim={options.trainer.optim} has one rate for all weights. For LoRA+, choose another."


def split_by_rate(optimizer: Optimizer, model: nn.Module, engine: Engine, rates: tuple[float, float]) -> None:
    """Split a new optimizer's groups by learning rate. The first keeps `learning_rate`, which is the one logged."""
    rate_of_b, rate_of_embedding = rates
    rate_of = {}
    for name, weight in model.named_parameters():
        if "lora_embedding_B" in name:
            rate_of[weight] = rate_of_embedding
        elif "lora_B" in name or len(engine.whole_shape(weight)) == 1:
            rate_of[weight] = rate_of_b
    groups = list(optimizer.param_groups)
    optimizer.param_groups.clear()
    for group in groups:
        by_rate = defaultdict(list)
        for weight in sorted(group["params"], key=lambda weight: weight in rate_of):
            by_rate[rate_of.get(weight, group["lr"])].append(weight)
        for rate, weights in by_rate.items():
            optimizer.add_param_group(group | {"params": weights, "lr": rate})
