"""Quantising the routed experts for QLoRA, a stack at a time as they load.

transformers' own quantisers for bitsandbytes take only linear layers. They would leave the experts, which are most of
such a model, in 16 bits.
"""

from typing import Any, cast

from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer
from transformers.utils.quantization_config import QuantizationMethod

from llamafactory_sp.errors import UserError
from llamafactory_sp.models.expert_stacks import STACK_NAMES, is_known_experts, unknown_experts
from llamafactory_sp.models.packed_stacks import PackedStack

_METHOD = "llamafactory_sp_bitsandbytes"


def quantise_experts_too(settings: BitsAndBytesConfig) -> None:
    """Make `from_pretrained` choose our quantiser for these settings. They serve for one call."""
    vars(settings)["quant_method"] = f"{_METHOD}_{8 if settings.load_in_8bit else 4}bit"


def _is_stack(model: nn.Module, name: str) -> bool:
    owner_name, _, own_name = name.rpartition(".")
    return own_name in STACK_NAMES and is_known_experts(model.get_submodule(owner_name))


class _WithExperts(HfQuantizer):
    """Adds the stacks of experts to what one of transformers' quantisers takes."""

    def __init__(self, quantization_config: BitsAndBytesConfig, **kwargs: Any) -> None:
        quantization_config.quant_method = QuantizationMethod.BITS_AND_BYTES  # by which the libraries know such a model
        super().__init__(quantization_config, **kwargs)

    def preprocess_model(self, model: PreTrainedModel, dtype: Any = None, **kwargs: Any) -> None:
        unknown = unknown_experts(model)
        if unknown:
            raise UserError(
                f"quantization_bit cannot quantise {unknown[0]}, as {model.config.model_type} holds its experts in a "
                "form of its own. Set quantize_experts: false to keep them in 16 bits, or remove quantization_bit."
            )
        super().preprocess_model(model, dtype, **kwargs)

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        return _is_stack(model, param_name) or super().param_needs_quantization(model, param_name, **kwargs)

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantise(super().get_quantize_ops(), cast(BitsAndBytesConfig, self.quantization_config))


class _Quantise(ConversionOps):
    """Packs the stacks among newly read tensors, and leaves the others to transformers' own operation."""

    def __init__(self, stock: ConversionOps, settings: BitsAndBytesConfig) -> None:
        self._stock = stock
        self._settings = settings

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        converted: dict[str, Any] = {}
        for name, value in input_dict.items():
            if _is_stack(kwargs["model"], name):
                values: Tensor = value[0] if isinstance(value, list) else value
                converted[name] = PackedStack.of(values, self._settings)
            else:
                converted |= self._stock.convert({name: value}, *args, **kwargs)
        return converted


@register_quantizer(f"{_METHOD}_4bit")
class _In4Bits(_WithExperts, Bnb4BitHfQuantizer):
    pass


@register_quantizer(f"{_METHOD}_8bit")
class _In8Bits(_WithExperts, Bnb8BitHfQuantizer):
    pass
