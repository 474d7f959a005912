"""Lazy tensors against ordinary ones, lazy loading against transformers', and streamed files against safetensors'."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import llamafactory_sp
from llamafactory_sp.config.options import ModelOptions
from llamafactory_sp.models.loading import boxes, weight_files
from llamafactory_sp.models.loading.lazy import LazyTensor, read_box, read_whole
from llamafactory_sp.models.loading.pretrained import load_config, load_weights
from llamafactory_sp.models.saving.streaming import write_tensors
from tests.support.boxes import assert_boxes_match
from tests.support.sweep import swept
from tests.support.training import load_stock

VALUES = torch.arange(4 * 6 * 5.0).view(4, 6, 5)
OPERATIONS = {
    "transpose": lambda x: x.transpose(0, 2).contiguous(),
    "chunk": lambda x: x.chunk(4, dim=1)[1],
    "split and squeeze": lambda x: x.split([1, 3])[0].squeeze(0),
    "unbind": lambda x: x.unbind(1)[4],
    "steps": lambda x: x[1:, ::2],
    "interleave": lambda x: x.reshape(4, 3, 2, 5).transpose(1, 2).reshape(x.shape),
    "flatten": lambda x: x.view(8, 15),
    "expand": lambda x: x[:, :1].expand(4, 3, 5),
    "cast": lambda x: x.bfloat16().float().clone(),
    "cat": lambda x: torch.cat([x, x[:, :2].double(), x.half()], dim=-2),
    "stack": lambda x: torch.stack([x[2], x[0], x[1]], dim=1),
}


def lazy(values, reads=None):
    def read(box):
        if reads is not None:
            reads.append(box)
        return values[box]

    return LazyTensor(values.shape, values.dtype, read)


def test_views_casts_and_joins_read_nothing_until_a_part_is_asked_for():
    reads = []
    results = {name: operation(lazy(VALUES, reads)) for name, operation in OPERATIONS.items()}
    assert not reads
    assert_boxes_match(results, {name: operation(VALUES) for name, operation in OPERATIONS.items()})


def test_other_operations_see_the_values_and_a_write_reaches_aliases_but_no_copy():
    weight = nn.Parameter(lazy(VALUES))
    assert (weight.sum(1) + 1).equal(VALUES.sum(1) + 1)
    copied = copy.deepcopy(weight)
    weight.data.mul_(2)
    assert read_whole(weight).equal(2 * VALUES)
    assert read_whole(copied).equal(VALUES)
    assert isinstance(copied, nn.Parameter)
    assert not weight.equal(copied)
    with pytest.raises(llamafactory_sp.UserError, match="cpu_ram_efficient_loading"):
        weight.data[0].zero_()
    weight.data = torch.ones(3)
    assert type(weight) is nn.Parameter
    assert weight.tolist() == [1, 1, 1]


def loaded_lazily(folder):
    options = ModelOptions(model_name_or_path=str(folder))
    return load_weights(load_config(options, (), 8), options, torch.float32, lazily=True)


@pytest.mark.parametrize(
    ("family", "as_bin"),
    [
        ("mixtral", False),
        ("gpt2", True),
        *(swept(family, False) for family in ("qwen3_5_moe_text", "deepseek_v3", "gpt_oss", "nemotron_h", "qwen2_vl")),
        swept("mixtral", True),
    ],
)
def test_any_part_of_a_weight_is_what_transformers_loads(tiny_model, tmp_path, family, as_bin):
    folder = shutil.copytree(tiny_model(family), tmp_path / "base")
    if as_bin:
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    model = loaded_lazily(folder)
    stock = load_stock(folder)
    assert all(isinstance(weight, LazyTensor) for weight in model.parameters())
    assert_boxes_match(dict(model.named_parameters()), dict(stock.named_parameters()))
    torch.testing.assert_close(dict(model.named_buffers()), dict(stock.named_buffers()), rtol=0, atol=0)


def test_only_the_bytes_of_a_slice_are_read(tiny_model, monkeypatch):
    sizes = []
    read_values = weight_files._read_values

    def counting(*arguments):
        values = read_values(*arguments)
        sizes.append(values.numel())
        return values

    monkeypatch.setattr(weight_files, "_read_values", counting)
    stack = loaded_lazily(tiny_model("mixtral")).model.layers[0].mlp.experts.gate_up_proj
    assert not sizes
    for box in (slice(1, 3), slice(0, 96), slice(0, 32)), (slice(0, 2), slice(24, 72), slice(0, 32)):
        sizes.clear()
        num_values = sum(read_box(stack, piece).numel() for piece in boxes.pieces(stack, box))
        assert sum(sizes) == num_values == torch.Size(boxes.shape_of(box)).numel()


def test_a_streamed_file_has_the_bytes_that_safetensors_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(boxes, "PIECE_VALUES", 7)
    tensors = {str(dtype): VALUES.to(dtype) for dtype in (torch.bool, torch.half, torch.bfloat16, torch.int64)}
    tensors |= {"é": VALUES[0, 0, :3].clone(), "scalar": torch.tensor(2.0), "empty": torch.ones(0, 3)}
    save_file(tensors | {"turned": VALUES.mT.contiguous()}, tmp_path / "stock", {"format": "pt"})
    write_tensors(tmp_path / "ours", tensors | {"turned": lazy(VALUES).mT})
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "stock").read_bytes()
    assert len(list(tmp_path.iterdir())) == 2
