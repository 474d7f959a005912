"""What lies beside the weights: the base's other files, its settings, and the options of the run."""

import base64
import json
import os
import shutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import huggingface_hub
import pytest
import yaml
from transformers import AutoTokenizer

import llamafactory_sp
from llamafactory_sp.cli.main import main
from llamafactory_sp.config.files import read_config
from llamafactory_sp.config.options import ModelOptions
from llamafactory_sp.config.resolved import RESOLVED_CONFIG, resolved_yaml
from llamafactory_sp.models.loading.pretrained import load_config
from llamafactory_sp.models.loading.tokenizer import load_processor, load_tokenizer
from llamafactory_sp.models.saving import companions
from llamafactory_sp.training.estimate.savers import SAVERS
from llamafactory_sp.training.options import parse_options
from tests.support.models import token_rows
from tests.support.ranks import run_ranks
from tests.support.sweep import swept

ROOT = Path(__file__).parents[2]
ROWS = token_rows((9, 9))
SECRET = "0pen5esame"
TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
KEPT = ("NOTICE", "LICENSE.txt", "USE_POLICY.md", "tokenizer.model", "modeling_own.py")
LEFT = ("README.md", "params.json", "consolidated.pth", "eval_results.json", "rows.jsonl", ".env", "run.yaml")
LEFT += ("eval_loss_by_position.json", "train.json", "credentials.json", "hf_token.txt", "notes.md", "zero_to_fp32.py")


@pytest.fixture
def base(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "base")
    for name in KEPT + LEFT:
        (folder / name).write_text(f"the base's {name}")
    return folder


def copied_to(folder):
    return {name for name in KEPT + LEFT if (folder / name).exists() and "the base's" in (folder / name).read_text()}


@pytest.mark.parametrize("method", ["full", swept("lora")])
def test_a_saved_model_has_the_bases_files_its_cache_and_the_options(base, run_options, tmp_path, method):
    options = run_options | {"model_name_or_path": str(base), "finetuning_type": method, "hub_token": SECRET}
    llamafactory_sp.train(options | {"save_strategy": "steps", "save_merged_model": True}, train_dataset=ROWS)
    output = tmp_path / "out"
    models = [output, output / "checkpoint-1"]
    if method == "lora":
        models = [output / "merged-for-serving", tmp_path / "export"]
        export = [f"model_name_or_path={base}", f"adapter_name_or_path={output}", f"export_dir={models[1]}"]
        assert main(["export", *export]) == 0
    for folder in models:
        assert json.loads((folder / "config.json").read_text())["use_cache"] is True
    for folder in (output, *models):
        assert copied_to(folder) == set(KEPT)
        saved = parse_options(read_config(folder / RESOLVED_CONFIG))
        assert (saved.data.template, saved.run.finetuning_type) == ("chatml", method)
    assert not [path for path in output.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.sweep
def test_new_tokens_retire_the_vocabulary_that_an_earlier_run_copied(base, run_options, tmp_path):
    options = run_options | {"model_name_or_path": str(base), "overwrite_output_dir": True}
    llamafactory_sp.train(options, train_dataset=ROWS)
    llamafactory_sp.train(options | {"add_tokens": "<a>"}, train_dataset=ROWS)
    assert copied_to(tmp_path / "out") == set(KEPT) - {"tokenizer.model"}


@pytest.mark.sweep
def test_the_settings_of_a_processor_that_cannot_load_are_copied(tiny_model, run_options, tmp_path):
    base = shutil.copytree(tiny_model("gemma3"), tmp_path / "base")
    (base / "processor_config.json").unlink()
    (base / "preprocessor_config.json").write_text(settings := json.dumps({"image_processor_type": "Unknown"}))
    llamafactory_sp.train(run_options | {"model_name_or_path": str(base)}, train_dataset=ROWS)
    assert (tmp_path / "out" / "preprocessor_config.json").read_text() == settings
    saved, published = (json.loads((folder / "config.json").read_text()) for folder in (tmp_path / "out", base))
    assert saved.get("use_cache") == published.get("use_cache")


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        (lambda tokenizer: None, {"tokenizer.model", "tekken.json"}),
        (lambda tokenizer: setattr(tokenizer, "chat_template", "another"), {"tokenizer.model"}),
        (lambda tokenizer: tokenizer.add_tokens(["<a>"]), set()),
    ],
    ids=["nothing", "the template", "the tokens"],
)
def test_other_forms_of_the_tokenizer_are_copied_unless_they_are_stale(base, change, kept):
    (base / "tekken.json").touch()
    options = ModelOptions(model_name_or_path=str(base))
    change(tokenizer := load_tokenizer(options, ()))
    assert companions.read_companions(options, tokenizer).keys() & {"tokenizer.model", "tekken.json"} == kept


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder in which the Hub's cache holds harbour/pilot. The Hub itself is never asked."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    folder = tmp_path / "models--harbour--pilot" / "snapshots" / ("a" * 40)
    folder.mkdir(parents=True)
    (folder.parents[1] / "refs").mkdir()
    (folder.parents[1] / "refs" / "main").write_text(folder.name)
    return folder


def test_an_adapter_from_the_hub_brings_its_rope_and_its_tokenizer(tiny_model, snapshot):
    options = ModelOptions(model_name_or_path=str(tiny_model()))
    rope = {"rope_type": "default", "rope_theta": 5e6}
    changes = {"format_version": 1, "rope_parameters": rope, "max_position_embeddings": 4096}
    (snapshot / "base_model_changes.json").write_text(json.dumps(changes))
    load_tokenizer(replace(options, add_tokens=("<a>",)), ()).save_pretrained(snapshot)
    (absent := snapshot.parents[1] / ".no_exist" / snapshot.name).mkdir(parents=True)
    (absent / "config.json").touch()  # how the cache notes a file that the repository lacks
    assert load_config(options, ["harbour/pilot"], 8).rope_parameters == rope
    assert "<a>" in load_tokenizer(options, ["harbour/pilot"]).vocab


def test_the_files_of_a_hub_model_are_fetched_at_the_revision_that_was_loaded(snapshot, tmp_path, monkeypatch):
    (snapshot / "config.json").write_text("{}")

    def download(name, *, revision, **settings):
        (snapshot.with_name(revision) / "LICENSE").write_text(name)

    options = ModelOptions(model_name_or_path="harbour/pilot", cache_dir=str(tmp_path))
    assert companions.read_companions(options, None) == {}  # offline
    monkeypatch.setattr(companions, "snapshot_download", download)
    assert companions.read_companions(options, None) == {"LICENSE": b"harbour/pilot"}


def read_back(options, folder):
    (folder / RESOLVED_CONFIG).write_text(resolved_yaml(options))
    return parse_options(read_config(folder / RESOLVED_CONFIG))


AWKWARD = {
    **{"default_system": "null", "run_name": "007", "enable_thinking": None, "add_tokens": ["a,b", "[c]"]},
    **{"warmup_ratio": 0.1, "learning_rate": 1e-5, "rope_scaling": {"rope_type": "yarn", "factor": 2}},
    **{"dataset": "hf://datasets/a/b@main/*.jsonl,s3://c/d?.json", "val_size": 3, "do_train": True, "fsdp": True},
}


@pytest.mark.parametrize("raw", [{}, AWKWARD, read_config(ROOT / "configs" / "qwen3_8b_lora.yaml")], ids=range(3))
def test_the_saved_options_are_read_back_the_same(raw, tmp_path):
    options = parse_options(raw | {"include_num_input_tokens_seen": False})  # which its default, "no", is read as
    again = read_back(options, tmp_path)
    assert again.by_name() == options.by_name()
    assert again.given & set(SAVERS) == options.given & set(SAVERS)  # or a run could no longer choose them
    assert yaml.safe_load(resolved_yaml(options)).keys() >= options.by_name().keys() - {"hub_token", *SAVERS}


def test_the_saved_options_do_not_contradict_a_tokenized_path(tmp_path):
    again = read_back(parse_options({"tokenized_path": "tokens", "cutoff_len": 9}), tmp_path)
    assert again.data.cutoff_len == 9
    assert again.given.isdisjoint({"mask_history", "enable_thinking", "image_max_pixels"})


@pytest.mark.sweep
def test_a_key_in_the_deepspeed_config_reaches_comet_and_no_file(run_options):
    deepspeed = {"zero_optimization": {"stage": 1}, "comet": {"api_key": SECRET}}
    options = run_options | {"deepspeed": deepspeed, "save_strategy": "epoch"}

    def train():
        llamafactory_sp.train(options, train_dataset=ROWS)
        return os.environ["COMET_API_KEY"]

    assert run_ranks(1, train) == [SECRET]
    files = [path for path in Path(options["output_dir"]).rglob("*") if path.is_file()]
    assert [path.name for path in files if SECRET.encode() in path.read_bytes()] == []


def test_the_saved_options_hold_no_secret(tmp_path):
    deepspeed = {"zero_optimization": {"stage": 2}, "comet": {"project": "ferry", "api_key": SECRET}}
    (tmp_path / "zero.json").write_text(json.dumps(deepspeed))
    sources = {
        f"https://me:{SECRET}@host/a.jsonl": "https://host/a.jsonl",
        f"s3://id:{SECRET}/{SECRET}@bucket/b.jsonl": "s3://bucket/b.jsonl",
        f"https://{SECRET}@host:8080/c@main.jsonl": "https://host:8080/c@main.jsonl",
        f"https://host/d.jsonl?X-Amz-Signature={SECRET}&token={SECRET}&part=1": "https://host/d.jsonl?part=1",
    }
    raw = {"dataset": list(sources), "hub_token": SECRET, "swanlab_api_key": SECRET, "run_name": f"hf_{SECRET * 4}"}
    again = read_back(parse_options(raw | {"deepspeed": str(tmp_path / "zero.json")}), tmp_path)
    assert SECRET not in (tmp_path / RESOLVED_CONFIG).read_text()
    assert list(again.data.dataset) == list(sources.values())
    assert again.trainer.deepspeed == deepspeed | {"comet": {"project": "ferry"}}


def write_tekken(folder):
    """The special tokens come first, and then the bytes."""
    specials = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 262, "default_num_special_tokens": 6}
    tekken = {
        "config": {"pattern": r"\S+|\s+", "version": "v3", **sizes},
        "vocab": [
            {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
            for byte in range(256)
        ],
        "special_tokens": [{"rank": rank, "token_str": one, "is_control": True} for rank, one in enumerate(specials)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))


def test_a_mistral_with_only_tekken_has_its_own_first_and_last_token(tiny_model, tmp_path):
    """With mistral-common installed too."""
    shutil.copy(tiny_model("mistral") / "config.json", tmp_path)
    write_tekken(tmp_path)
    tokenizer = load_tokenizer(ModelOptions(model_name_or_path=str(tmp_path)), ())
    assert tokenizer.encode("Hi") == [1, 6 + ord("H"), 6 + ord("i")]
    assert (tokenizer.eos_token_id, len(tokenizer)) == (2, 262)


@pytest.mark.skipif(not find_spec("mistral_common"), reason="needs mistral-common")
def test_mistral_common_does_not_take_the_place_of_a_processors_tokenizer(tiny_model, tmp_path):
    write_tekken(base := shutil.copytree(tiny_model("mistral3"), tmp_path / "base"))
    options = ModelOptions(model_name_or_path=str(base))
    processor = load_processor(load_config(options, (), 8), load_tokenizer(options, ()), options)
    assert processor.image_token_id == load_config(options, (), 8).image_token_id
    assert "mistral_format" not in processor.to_json_string()


@pytest.mark.sweep
def test_a_mistral_with_only_tekken_trains_and_is_saved_with_its_tokens(tiny_model, run_options, tmp_path):
    base = shutil.copytree(tiny_model("mistral", vocab_size=262), tmp_path / "base", ignore=lambda *_: TOKENIZER)
    write_tekken(base)
    rows = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]}]
    llamafactory_sp.train(run_options | {"model_name_or_path": str(base), "template": "mistral"}, train_dataset=rows)
    saved = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (saved.encode("H"), saved.eos_token_id, len(saved)) == ([1, 6 + ord("H")], 2, 262)


@pytest.mark.sweep
def test_train_takes_the_saved_options_and_gives_the_same_weights(run_options, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROWS[0]))
    llamafactory_sp.train(run_options | {"dataset": str(tmp_path / "rows.jsonl"), "learning_rate": 0.01})
    assert main(["train", str(tmp_path / "out" / RESOLVED_CONFIG), f"output_dir={tmp_path / 'again'}"]) == 0
    first, second = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("out", "again"))
    assert first == second
