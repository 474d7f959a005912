"""Reading FP8 and MXFP4 checkpoints as bfloat16.

transformers can do that too, but then loads the whole model on every rank under ZeRO-3, and cannot read blocks that
overhang a matrix, as DeepSeek's do.
"""

import math
import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from llamafactory_sp.errors import UserError
from llamafactory_sp.models.loading.boxes import Box
from llamafactory_sp.models.loading.lazy import LazyTensor, read_box

_FORMATS = {"fp8": "FP8", "fbgemm_fp8": "FP8", "float-quantized": "FP8", "mxfp4": "MXFP4"}
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_ACTIVATION_SCALES = (
    ".activation_scale",
    "_activation_scale",
    ".input_scale",
    "_input_scale",
    ".input_scale_ub",
    ".k_scale",
    ".v_scale",
)
_MATRIX_NAME = re.compile(r"(weight|weight_packed|_proj|_blocks)$")


def stored_quantisation(config: PreTrainedConfig) -> dict:
    """Return the quantisation settings that the config states. They are empty for plain weights."""
    for holder in (config, config.get_text_config()):
        settings = vars(holder).get("quantization_config")
        if settings:
            return settings
    return {}


def forget_quantisation(config: PreTrainedConfig) -> None:
    for holder in (config, config.get_text_config()):
        vars(holder).pop("quantization_config", None)


def dequantised_format(config: PreTrainedConfig) -> str | None:
    """Return the name of the format that the config states, if it is one that is read as bfloat16."""
    settings = stored_quantisation(config)
    method = settings.get("quant_method", "")
    if method == "compressed-tensors":
        return _FORMATS.get(settings.get("format", ""))
    if method == "modelopt" and "FP8" in str(settings.get("quant_algo")):
        return "FP8"
    return _FORMATS.get(method)


def format_of_tensors(stored: Mapping[str, Tensor]) -> str | None:
    """Return the name of the tensors' format, or None if they are plain. Any other quantisation is refused.

    Some tools, such as ModelOpt, leave no word of it in the config, and transformers would take the codes for weights.
    """
    formats = set()
    for name, tensor in stored.items():
        is_integer_matrix = not tensor.is_floating_point() and tensor.dim() > 1 and _MATRIX_NAME.search(name)
        if tensor.dtype in _FP8:
            formats.add("FP8")
        elif _is_mxfp4(name, tensor):
            formats.add("MXFP4")
        elif is_integer_matrix or name.endswith("pre_quant_scale"):  # which scales a layer's inputs, as in AWQ
            raise UserError(
                f"The checkpoint holds {name} ({str(tensor.dtype).removeprefix('torch.')}), so it is quantised in a "
                "format other than FP8 and MXFP4. Use a 16-bit copy of the model."
            )
    return " and ".join(sorted(formats)) or None


def _is_mxfp4(name: str, tensor: Tensor) -> bool:
    return tensor.dtype == torch.uint8 and name.endswith("_blocks")


def dequantised(stored: Mapping[str, Tensor], config: PreTrainedConfig) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that a bfloat16 checkpoint would hold. Those that need dequantising are lazy."""
    scale_names = {name: _scale_name(name, stored) for name in stored}
    used = set(scale_names.values())
    block = _block_size(stored_quantisation(config))
    for name, tensor in stored.items():
        if name in used or name.endswith(_ACTIVATION_SCALES):
            continue
        scale_name = scale_names[name]
        if scale_name is None:
            yield name, tensor
        elif tensor.dtype in _FP8:
            yield name, _from_fp8(name, tensor, stored[scale_name], block)
        else:
            yield name.removesuffix("_blocks"), _from_mxfp4(tensor, stored[scale_name])


def _scale_name(name: str, stored: Mapping[str, Tensor]) -> str | None:
    """Return the name of the tensor that holds this one's scales, or None if this one is not quantised."""
    if stored[name].dtype in _FP8:
        # The weight is multiplied by any of these, even by the one that is called inverse.
        candidates = [f"{name}_scale_inv", f"{name}_scale", f"{name}_weight_scale"]
    elif _is_mxfp4(name, stored[name]):
        candidates = [name.removesuffix("blocks") + "scales"]
    else:
        return None
    for candidate in candidates:
        if candidate in stored:
            return candidate
    raise UserError(
        f"The checkpoint holds the quantised {name}, but no {candidates[0]}. Use a 16-bit copy of the model."
    )


def _block_size(settings: dict) -> list[int] | None:
    """Return the rows and columns of the blocks that share a scale, if the settings state them."""
    if settings.get("weight_block_size"):
        return settings["weight_block_size"]
    for group in settings.get("config_groups", {}).values():
        weight_settings = group.get("weights") or {}
        if weight_settings.get("block_structure"):
            return weight_settings["block_structure"]
    return None


def _from_fp8(name: str, weight: Tensor, scales: Tensor, block: list[int] | None) -> LazyTensor:
    """Return an FP8 weight times its scales, in bfloat16. A scale serves the whole matrix, a row or a block."""
    if scales.dim() == weight.dim() + 2:
        scales = scales.squeeze((-3, -1))  # ModelOpt's [blocks, 1, blocks, 1]
    scales = scales.reshape(scales.shape + (1,) * (weight.dim() - scales.dim()))
    sides = _sides_of_blocks(name, weight.shape, scales.shape, block)

    def read(box: Box) -> Tensor:
        blocks = tuple(_blocks_of(span, side) for span, side in zip(box, sides, strict=True))
        factors = _to_fast_device(read_box(scales, blocks))
        if factors.dtype == torch.uint8:  # each byte is an exponent
            factors = (factors.float() - 127).exp2()
        for axis, (span, side) in enumerate(zip(box, sides, strict=True)):
            if factors.shape[axis] > 1:
                factors = factors.repeat_interleave(side, axis).narrow(axis, span.start % side, span.stop - span.start)
        values = _to_fast_device(read_box(weight, box))
        return (values.float() * factors.float()).bfloat16().cpu()

    return LazyTensor(weight.shape, torch.bfloat16, read)


def _sides_of_blocks(name: str, shape: torch.Size, scale_shape: torch.Size, block: list[int] | None) -> list[int]:
    """Return how many values share a scale along each dimension of the weight."""
    sides = []
    for axis in range(-len(shape), 0):
        count = scale_shape[axis]
        length = shape[axis]
        if count in (1, length):
            sides.append(length // count)
            continue
        side = block[axis] if block and axis >= -2 else length // count
        # Blocks may overhang the matrix, so a size that no config states is certain only if it is a power of two.
        is_certain = bool(block) or side.bit_count() == 1
        if not is_certain or count != math.ceil(length / side):
            raise UserError(
                f"The scales of {name} do not fit its shape {list(shape)} in blocks of "
                f"{block or 'a known size'}. Use a 16-bit copy of the model."
            )
        sides.append(side)
    return sides


def _from_mxfp4(codes: Tensor, scales: Tensor) -> LazyTensor:
    """Return experts [E, in, out] from codes [E, out, blocks, bytes], of which each byte holds two values."""
    num_experts, num_outputs, num_blocks, block_bytes = codes.shape
    side = 2 * block_bytes

    def read(box: Box) -> Tensor:
        experts, inputs, outputs = box
        blocks = (experts, outputs, _blocks_of(inputs, side))
        values = convert_moe_packed_tensors(
            _to_fast_device(read_box(codes, (*blocks, slice(0, block_bytes)))),
            _to_fast_device(read_box(scales, blocks)),
        )
        return values.narrow(1, inputs.start % side, inputs.stop - inputs.start).cpu()

    return LazyTensor((num_experts, num_blocks * side, num_outputs), torch.bfloat16, read)


def _blocks_of(span: slice, side: int) -> slice:
    """Return the blocks of this size that a span of values touches."""
    return slice(span.start // side, math.ceil(span.stop / side))


def _to_fast_device(tensor: Tensor) -> Tensor:
    """A rank's one thread would take an hour for a large model, while the others wait in a collective."""
    return tensor.cuda() if torch.cuda.is_initialized() else tensor
