"""What transformers 4 reads in our files.

The last test runs it, if TRANSFORMERS_4 names a folder that was filled by
`pip install --no-deps --target FOLDER transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.2 peft==0.17.1`
and `pip install --target FOLDER requests`.
"""

import json
import math
import os
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer, GemmaTokenizer, LlamaTokenizer

import llamafactory_sp
from llamafactory_sp.cli.main import main
from llamafactory_sp.families import TEXT_FAMILIES, VISION_FAMILIES
from tests.support import older_reader
from tests.support.models import SMOLLM2, token_rows
from tests.support.sweep import swept, with_own_code

LONGER = ("rope_theta=500", "rope_scaling=yarn", "cutoff_len=1024")
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512}


def export(base, folder, *more):
    assert main(["export", f"model_name_or_path={base}", f"export_dir={folder}", "template=chatml", *more]) == 0
    return folder


def read_json(path):
    return json.loads(path.read_text())


def test_a_run_states_rope_and_tokenizer_in_the_old_words_too(run_options, tiny_model, tmp_path):
    base = tiny_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    options = {"model_name_or_path": base, "rope_scaling": "yarn", "cutoff_len": 1024, "add_special_tokens": "<a>"}
    llamafactory_sp.train(run_options | options, train_dataset=token_rows((9, 9)))
    config, tokenizer = (read_json(tmp_path / "out" / name) for name in ("config.json", "tokenizer_config.json"))
    assert (config["rope_theta"], config["rope_scaling"], config["torch_dtype"]) == (1e6, YARN, "float32")
    assert AutoConfig.from_pretrained(tmp_path / "out").rope_parameters == YARN | {"rope_theta": 1e6}
    assert tokenizer["tokenizer_class"] in ("Qwen2Tokenizer", "PreTrainedTokenizerFast")
    assert not isinstance(tokenizer.get("extra_special_tokens"), list)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen3_moe", {"num_experts": 32, "rope_scaling": YARN}),
        ("gemma3_text", {"rope_theta": 500, "rope_local_base_freq": 10_000, "rope_scaling": YARN}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}),
    ],
)
def test_an_export_has_the_old_keys_of_its_family(tiny_model, tmp_path, family, expected):
    config = read_json(export(tiny_model(family), tmp_path / "merged", *LONGER) / "config.json")
    assert {name: config[name] for name in expected} == expected


def test_a_base_that_version_4_cannot_express_is_pointed_out(tiny_model, tmp_path, caplog):
    export(tiny_model("olmo3"), tmp_path / "scaled", *LONGER[1:])
    assert "transformers 5" not in caplog.text
    export(tiny_model("olmo3"), tmp_path / "moved", *LONGER)
    assert "Serve this model with transformers 5" in caplog.text


@pytest.mark.parametrize("family", [swept(family) for family in with_own_code(TEXT_FAMILIES + VISION_FAMILIES)])
def test_the_old_words_change_nothing_for_transformers_5(tiny_model, tmp_path, family):
    folder = export(base := tiny_model(family), tmp_path / "merged")
    assert older_reader.load(folder)(older_reader.IDS).logits.equal(older_reader.load(base)(older_reader.IDS).logits)
    before, after = (
        AutoTokenizer.from_pretrained(one)(older_reader.TEXT.replace("<|im_end|>", "")) for one in (base, folder)
    )
    assert after == before


_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0, 2, 3, 4], "long_factor": [5.0, 6, 7, 8]}
# Left out: families that version 4 lacks, and those whose tiny base it cannot read or computes in another way.
READ_BY_VERSION_4 = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_next"), LONGER),
    **dict.fromkeys(("gemma2", "gemma3_text", "deepseek_v3", "glm4_moe", "seed_oss"), LONGER),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v", "idefics3", "smollm3", "lfm2"), LONGER),
    **dict.fromkeys(("gpt_oss", "olmo2", "llama4_text"), LONGER[:1]),
    "olmo3": LONGER[1:],
}


@pytest.mark.sweep
@pytest.mark.timeout(900)
@pytest.mark.skipif("TRANSFORMERS_4" not in os.environ, reason="needs TRANSFORMERS_4")
def test_transformers_4_gives_the_same_tokens_and_logits(run_options, tiny_model, tmp_path):
    folders = [
        export(tiny_model(family), tmp_path / family, "add_special_tokens=<a>", *more)
        for family, more in READ_BY_VERSION_4.items()
    ]
    granite = tiny_model("granitemoehybrid", time_step_limit=(0.0, math.inf))  # version 4 knows no other
    folders.append(export(granite, tmp_path / "granite", *LONGER))
    phi3 = tiny_model("phi3", rope_parameters=_LONGROPE, original_max_position_embeddings=16)
    folders.append(export(phi3, tmp_path / "phi3"))
    letters = {one: number for number, one in enumerate(["<unk>", "<s>", "</s>", "▁", *sorted({*older_reader.TEXT})])}
    for name, tokenizer in {
        "bytes": AutoTokenizer.from_pretrained(SMOLLM2),
        "with-bos": LlamaTokenizer(letters, [], add_bos_token=True),
        "without-bos": GemmaTokenizer(letters, [], bos_token="<s>", eos_token="</s>"),
    }.items():
        tokenizer.save_pretrained(base := shutil.copytree(tiny_model(vocab_size=49_200), tmp_path / f"{name}-base"))
        folders.append(export(base, tmp_path / name, "add_special_tokens=<a>"))
    base = shutil.copytree(tiny_model(tie_word_embeddings=True, vocab_size=320), tmp_path / "base")
    options = {"model_name_or_path": base, "finetuning_type": "lora", "add_tokens": "<a>", "learning_rate": 0.1}
    llamafactory_sp.train(run_options | options, train_dataset=token_rows((9, 9)))
    folders.append(tmp_path / "out")

    variables = os.environ | {"PYTHONPATH": os.environ["TRANSFORMERS_4"]}
    subprocess.run([sys.executable, "-P", older_reader.__file__, *folders], env=variables, check=True, timeout=600)
    misread = {}
    for folder in folders:
        (found, logits), (expected, expected_logits) = torch.load(folder / "read.pt"), older_reader.read(folder)
        if found != expected or not torch.allclose(logits, expected_logits, atol=1e-4):
            misread[folder.name] = (found, expected) if found != expected else "logits"
    assert not misread, "\n".join(f"{name}: {cause}" for name, cause in misread.items())
