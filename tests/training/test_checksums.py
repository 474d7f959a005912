"""Damage that keeps a file's size, and a base model that is known by its content."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import llamafactory_sp
from llamafactory_sp.distributed.world import World
from llamafactory_sp.training.checkpoints import checksums
from llamafactory_sp.training.checkpoints.base import identify_base
from llamafactory_sp.training.checkpoints.damage import damage_to
from llamafactory_sp.training.options import parse_options
from tests.support.engines import ENGINES
from tests.support.models import token_rows
from tests.support.ranks import join_cpu_world, run_ranks, this_rank
from tests.support.training import load_stock, logged, save_adapter

ROWS = token_rows((12, 5), (15, 5), (18, 5))


@pytest.fixture
def options(run_options):
    return run_options | {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "learning_rate": 0.01}


def train(options, **settings):
    return llamafactory_sp.train(options | settings, train_dataset=ROWS)


def flip_a_bit(path, place=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if place is None else place] ^= 1
    path.write_bytes(content)


def base_of(options, world=World()):  # noqa: B008
    return {option: one.checksum for option, one in identify_base(parse_options(options), None, "", world).items()}


def test_every_byte_and_the_order_of_the_blocks_count(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_BLOCK_BYTES", 8)
    monkeypatch.setattr(checksums, "_READ_BYTES", 3)
    content = bytes(range(1, 21))
    variants = [content, content[8:16] + content[:8] + content[16:]]
    variants += [content[:place] + b"\0" + content[place + 1 :] for place in range(20)]
    for number, variant in enumerate(variants):
        (tmp_path / str(number)).write_bytes(variant)
    found = checksums.file_checksums(tmp_path, {path.name: 20 for path in tmp_path.iterdir()})
    assert len(set(found.values())) == len(variants)


def test_a_changed_file_is_treated_like_a_cut_one(options, caplog):
    options |= {"finetuning_type": "lora"}
    train(options)
    expected = logged(options, "loss")
    newest = Path(options["output_dir"], "checkpoint-2")
    for name in ("adapter_model.safetensors", "optimizer.pt", "scheduler.pt"):
        flip_a_bit(newest / name)
        assert damage_to(newest, World()) == f"{newest} is damaged: {name} does not match its checksum."
        flip_a_bit(newest / name)

    state = newest / "trainer_state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"logging_steps": 7}))
    (newest / "README.md").write_text("My own model card.")
    assert not damage_to(newest, World())

    record = json.loads((newest / "llamafactory_sp.json").read_text())
    state.write_bytes(bytes(record["files"][state.name]))
    train(options)
    assert "trainer_state.json does not match its checksum. The run goes back to checkpoint-1." in caplog.text
    assert logged(options, "loss") == expected


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("engine", "is_shared"),
    [("ddp", True), ("zero2", True), ("zero3", True), ("fsdp2", True), ("ddp", False), ("zero3", False)],
)
def test_two_machines_find_a_changed_bit_in_any_file(options, tmp_path, engine, is_shared):
    def on_rank():
        folder = tmp_path / ("out" if is_shared else f"out-{this_rank()}")
        train(options | ENGINES[engine], output_dir=str(folder))
        world = join_cpu_world()
        checkpoint = folder / "checkpoint-2"
        assert not damage_to(checkpoint, world)
        files = [path for path in checkpoint.rglob("*") if path.is_file() and path.stat().st_size]
        names = [str(path.relative_to(checkpoint)) for path in files if path.suffix not in (".json", ".py")]
        for owner, owned in enumerate(world.gather(names)):
            for name in owned:
                if world.rank == owner:
                    flip_a_bit(checkpoint / name)
                world.barrier()
                assert f"{name} does not match" in damage_to(checkpoint, world)
                if world.rank == owner:
                    flip_a_bit(checkpoint / name)
        return len(names)

    assert min(run_ranks(2, on_rank, ranks_per_machine=1)) >= 3


def test_a_base_that_moved_resumes_and_other_weights_in_its_place_do_not(options, tmp_path, caplog):
    options |= {"finetuning_type": "lora"}
    train(options, max_steps=1)
    moved = shutil.copytree(options["model_name_or_path"], tmp_path / "moved")
    train(options, model_name_or_path=str(moved))
    assert "Resuming from" in caplog.text
    assert not [record for record in caplog.records if record.levelname == "WARNING"]

    flip_a_bit(moved / "model.safetensors", -4)
    with pytest.raises(llamafactory_sp.UserError, match=f"model_name_or_path={moved} holds other weights than {moved}"):
        train(options, model_name_or_path=str(moved))


def test_a_base_keeps_its_checksum_in_other_files_but_not_with_two_weights_swapped(options, tmp_path):
    base = Path(options["model_name_or_path"])
    load_stock(base).save_pretrained(tmp_path / "parts", max_shard_size="20kB")
    assert len(list(tmp_path.glob("parts/*.safetensors"))) > 2
    assert base_of(options | {"model_name_or_path": tmp_path / "parts"}) == base_of(options)

    weights = load_file(base / "model.safetensors")
    gate, up = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up"))
    save_file(weights | {gate: weights[up], up: weights[gate]}, tmp_path / "model.safetensors")
    assert base_of(options | {"model_name_or_path": tmp_path}) != base_of(options)


@pytest.mark.sweep
def test_the_checksum_of_a_base_does_not_depend_on_the_machines(options):
    assert run_ranks(4, lambda: base_of(options, join_cpu_world()), ranks_per_machine=2) == [base_of(options)] * 4


@pytest.mark.sweep
def test_adapters_and_the_reference_count_as_the_base(options, tmp_path, tiny_model):
    pairs = [{"instruction": "Say one", "chosen": "one", "rejected": "two"}]
    adapter = save_adapter(options["model_name_or_path"], tmp_path / "adapter")
    options |= {"stage": "dpo", "finetuning_type": "lora", "adapter_name_or_path": str(adapter)}
    options |= {"ref_model": options["model_name_or_path"]}
    llamafactory_sp.train(options, train_dataset=pairs)
    with pytest.raises(llamafactory_sp.UserError, match=r"ref_model=\S+ holds other weights"):
        llamafactory_sp.train(options | {"ref_model": tiny_model(initializer_range=0.17)}, train_dataset=pairs)
    with pytest.raises(llamafactory_sp.UserError, match="It was trained with ref_model"):
        llamafactory_sp.train(options | {"ref_model": None}, train_dataset=pairs)
    flip_a_bit(adapter / "adapter_model.safetensors", -4)
    with pytest.raises(llamafactory_sp.UserError, match=r"adapter_name_or_path=\S+ holds other weights"):
        llamafactory_sp.train(options, train_dataset=pairs)


@pytest.mark.sweep
@pytest.mark.parametrize(("method", "option"), [("full", "model_name_or_path"), ("lora", "adapter_name_or_path")])
def test_a_resume_may_also_name_its_checkpoint_as_what_it_starts_from(options, method, option):
    options |= {"finetuning_type": method}
    train(options)
    folder = Path(options["output_dir"])
    (file,) = folder.glob("*.safetensors")
    expected = {name: weight.clone() for name, weight in load_file(file).items()}
    shutil.rmtree(folder / "checkpoint-2")
    train(options | {option: str(folder / "checkpoint-1")})
    torch.testing.assert_close(load_file(file), expected, rtol=0, atol=0)
    train(options)  # the new checkpoint still knows the first base
