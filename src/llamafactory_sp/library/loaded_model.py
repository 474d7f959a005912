"""Looking at a model that a program has loaded itself: whether it can be sharded, where it runs, and in which type."""

import logging

import torch
import torch.distributed as dist
from peft import PeftModel, PeftType
from peft.tuners.tuners_utils import BaseTuner
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from llamafactory_sp.attention.kernels.interface import matmul_dtype
from llamafactory_sp.errors import UserError
from llamafactory_sp.models.anatomy import with_head_exposed
from llamafactory_sp.models.checks.support import ATTENTION_DROPOUT, examine_architecture
from llamafactory_sp.models.support import Support

logger = logging.getLogger(__name__)

# transformers imports a repository's own code under this name.
_REMOTE_CODE = "transformers_modules."


def transformers_model_in(model: object) -> PreTrainedModel:
    """Return the transformers model inside any wrappers, such as PEFT's or DDP's."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    for module in modules:
        if isinstance(module, PeftModel):
            _check_adapters(module)
        if isinstance(module, PreTrainedModel):
            return module
    raise UserError(f"The model must be one of transformers, or a PEFT model of one, not a {type(model).__name__}.")


def _check_adapters(model: PeftModel) -> None:
    """Refuse an adapter that adds tokens, or that needs a whole sequence to decide what it does."""
    for config in model.peft_config.values():
        changes_only_layers = isinstance(model.base_model, BaseTuner)
        looks_at_sequence = config.peft_type in (PeftType.XLORA, PeftType.POLY)
        starts_at_tokens = getattr(config, "alora_invocation_tokens", None)
        if not changes_only_layers or looks_at_sequence or starts_at_tokens:
            raise UserError(
                f"The adapter of this {type(config).__name__} depends on the whole sequence, so it cannot be sharded "
                "exactly. Use one that only changes weights, such as plain LoRA."
            )


def check_shardable(model: PreTrainedModel) -> Support:
    """Refuse a model that would not give its stock results on a shard."""
    config = model.config
    name = type(model).__name__
    if (
        config.is_encoder_decoder
        or not model.can_generate()
        or with_head_exposed(model).get_output_embeddings() is None
    ):
        raise UserError(f"{name} is no decoder-only language model with a head. Load one with AutoModelForCausalLM.")
    defined_in = type(model).forward.__module__
    if not defined_in.startswith(("transformers.", _REMOTE_CODE)):
        raise UserError(f"{name} has a forward of its own, which log_probs would skip. Use transformers' own class.")

    architecture = examine_architecture(config, name, trust_remote_code=defined_in.startswith(_REMOTE_CODE))
    if architecture.obstacles:
        raise UserError(f"{name} cannot be sharded exactly: it has {architecture.obstacles}. Choose another model.")
    for setting in ATTENTION_DROPOUT:
        if getattr(config.get_text_config(), setting, 0):
            logger.warning("log_probs applies no attention dropout, although the model's config sets %s.", setting)
    return Support(
        is_shardable=True,
        is_tested=architecture.is_tested,
        # Whether starts can be shared depends on the samples' lengths too, so each call decides.
        can_share=False,
        shares_prefixes=False,
        sharing_notice="",
        aux_loss_coef=0.0,
    )


def device_of(model: PreTrainedModel) -> torch.device:
    """Return the device on which the model computes now. Under FSDP2's offloading, its weights lie elsewhere."""
    weight = next(model.get_input_embeddings().parameters())
    if isinstance(weight, DTensor) and weight.device_mesh.device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return weight.device


def device_to_prepare_for(model: PreTrainedModel) -> torch.device:
    """Return the device on which the model will compute. Under NCCL that is a GPU, to which FSDP2 may yet move it."""
    gpus = {weight.device for weight in model.parameters() if weight.is_cuda}
    if len(gpus) > 1:
        raise UserError("The model is spread over several GPUs. Load it without device_map, and shard it with FSDP2.")
    if gpus:
        return gpus.pop()
    if dist.is_initialized() and "nccl" in dist.get_backend_config():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def compute_dtype_of(model: PreTrainedModel, device: torch.device) -> torch.dtype:
    """Return the type of the model's matrix products: autocast's, or else FSDP2's, or else that of its weights."""
    dtype = model.dtype
    for module in model.modules():
        if isinstance(module, FSDPModule):
            dtype = module._get_fsdp_state()._mp_policy.param_dtype or dtype  # FSDP2 has no public name for it
    return matmul_dtype(device, dtype)
