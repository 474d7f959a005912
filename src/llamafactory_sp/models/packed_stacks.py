"""A stack of experts in 4 or 8 bits. bitsandbytes has quantised layers only for single matrices."""

from collections.abc import Callable
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

_RUN_VALUES = 2**30
"""bitsandbytes' kernels count in 32 bits, so a larger stack is quantised in several runs of experts."""
_BLOCK_VALUES_IN_8_BITS = 256


class PackedStack(nn.Parameter):
    """The codes of a frozen stack, as [experts, bytes]. Engines treat it like any other frozen weight."""

    ds_shape: torch.Size
    """The shape of the values. PEFT looks for it under ZeRO-3's name, and so makes an adapter of the right size."""
    value_dtype: torch.dtype
    _run_length: int
    _dequantisers: list[Callable[..., Tensor]]

    @classmethod
    def of(cls, values: Tensor, settings: BitsAndBytesConfig) -> Self:
        from bitsandbytes import functional

        run_length = max(_RUN_VALUES // values[0].numel(), 1)
        codes = []
        dequantisers: list[Callable[..., Tensor]] = []
        for run in values.split(run_length):
            matrix = run.flatten(0, 1).contiguous()
            if settings.load_in_8bit:
                run_codes, state = functional.quantize_blockwise(matrix, blocksize=_BLOCK_VALUES_IN_8_BITS)
                dequantisers.append(partial(functional.dequantize_blockwise, quant_state=state))
            else:
                run_codes, state = functional.quantize_4bit(
                    matrix,
                    compress_statistics=settings.bnb_4bit_use_double_quant,
                    quant_type=settings.bnb_4bit_quant_type,
                )
                dequantisers.append(partial(functional.dequantize_4bit, quant_state=state))
            codes.append(run_codes.view(len(run), -1))
        packed = cls(torch.cat(codes), requires_grad=False)
        packed.ds_shape = values.shape
        packed.value_dtype = values.dtype
        packed._run_length = run_length
        packed._dequantisers = dequantisers
        return packed

    def unpacked(self) -> Tensor:
        """Return the values that the codes stand for."""
        if len(self._dequantisers) == 1:
            return self._dequantisers[0](self.view(-1, 1)).view(self.ds_shape)
        values = torch.empty(self.ds_shape, dtype=self.value_dtype, device=self.device)
        runs = zip(self.split(self._run_length), values.split(self._run_length), self._dequantisers, strict=True)
        for codes, run, dequantise in runs:
            run.copy_(dequantise(codes.view(-1, 1)).view(run.shape))
        return values


def dtype_of(weight: Tensor) -> torch.dtype:
    """Return the type of a stack's values, whether it is packed or not."""
    return weight.value_dtype if isinstance(weight, PackedStack) else weight.dtype


def values_of(weight: Tensor) -> Tensor:
    """Return a stack's values, whether it is packed or not."""
    return weight.unpacked() if isinstance(weight, PackedStack) else weight


def unpack_stacks(model: nn.Module) -> None:
    """Replace each packed stack by its values, on which transformers' and PEFT's own code can run."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if isinstance(weight, PackedStack):
                setattr(module, name, nn.Parameter(weight.unpacked(), requires_grad=False))
