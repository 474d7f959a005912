"""Giving Liger the norms, the rotation and the MLPs that it has kernels for."""

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from transformers import PreTrainedModel
from transformers.integrations.liger import apply_liger_kernel

from llamafactory_sp.models.expert_stacks import is_stock_experts

# These would replace the model's forward, which is ours.
_LOSSES = ("cross_entropy", "fused_linear_cross_entropy")


def apply_liger(model: PreTrainedModel) -> None:
    """Apply Liger's kernels, but not to PEFT's wrappers or to the experts.

    Liger finds modules by their place and would patch those too, so we restore their attributes afterwards.
    """
    originals = {
        module: dict(vars(module))
        for module in model.modules()
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper) or is_stock_experts(module)
    }
    apply_liger_kernel(model, dict.fromkeys(_LOSSES, False))
    for module, attributes in originals.items():
        vars(module).clear()
        vars(module).update(attributes)
