"""`export` merges a piece at a time, and gives the weights that PEFT merges in memory."""

import pytest
import torch
from peft import PeftModel

from llamafactory_sp.cli.main import main
from llamafactory_sp.models.loading import weight_files
from llamafactory_sp.models.saving import writer
from llamafactory_sp.models.saving.writer import ModelWriter
from tests.support.sweep import swept
from tests.support.training import load_stock, save_adapter

ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize(
    ("family", "second_adapter"),
    [
        ("mixtral", {"target_modules": ["q_proj", "o_proj"], "use_dora": True}),
        swept("gpt_oss", ON_EXPERTS | {"r": 3, "use_rslora": True}),
        swept("llama4_text", {"target_modules": ["v_proj"], "init_lora_weights": "pissa"}),
    ],
    ids=["mixtral", "gpt_oss", "llama4_text"],
)
def test_each_file_reads_only_its_own_part_of_the_base(tiny_model, tmp_path, monkeypatch, family, second_adapter):
    base = tiny_model(family)
    adapters = [save_adapter(base, tmp_path / "first", **ON_EXPERTS)]
    adapters.append(save_adapter(base, tmp_path / "second", **second_adapter))
    file_bytes = 50_000
    read_bytes = [0]  # before the first file, and then for each file
    read_values = weight_files._read_values
    write_tensors = writer.write_tensors
    write_whole = ModelWriter.write_whole

    def counted_read(*args):
        values = read_values(*args)
        read_bytes[-1] += values.nbytes
        return values

    def counted_write(path, tensors):
        read_bytes.append(0)
        write_tensors(path, tensors)

    monkeypatch.setattr(weight_files, "_read_values", counted_read)
    monkeypatch.setattr(writer, "write_tensors", counted_write)
    monkeypatch.setattr(ModelWriter, "write_whole", lambda self, folder, _: write_whole(self, folder, file_bytes))
    names = [f"model_name_or_path={base}", f"adapter_name_or_path={adapters[0]},{adapters[1]}"]
    assert main(["export", *names, f"export_dir={tmp_path / 'merged'}"]) == 0
    assert len(read_bytes) > 4
    assert 0 < max(read_bytes) <= file_bytes

    expected = load_stock(base)
    for adapter in adapters:
        expected = PeftModel.from_pretrained(expected, adapter).merge_and_unload()
    torch.testing.assert_close(load_stock(tmp_path / "merged").state_dict(), expected.state_dict())
