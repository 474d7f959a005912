import math
from pathlib import Path

import pytest
from transformers import TrainingArguments

from llamafactory_sp import UserError
from llamafactory_sp.config import files
from llamafactory_sp.config.command_line import read_command_line
from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.limits import CEILINGS
from llamafactory_sp.config.parsing import TYPES
from llamafactory_sp.config.validation import launch_problems
from llamafactory_sp.config.values import read_value
from llamafactory_sp.training.options import parse_options
from scripts.options_page import markdown_page

ROOT = Path(__file__).parents[2]
YAML = 'cutoff_len: 64\nsave_strategy: no\nlearning_rate: "1e-5"\ndataset: [a, b]\nrun_name: 007\ntemplate:\n'


@pytest.fixture
def parse(tmp_path):
    def parse_with_file(line="FILE", content=YAML, name="run.yaml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return parse_options(
            read_command_line([str(tmp_path / name) if word == "FILE" else word for word in line.split()])
        )

    return parse_with_file


@pytest.mark.parametrize("content", [YAML, YAML.encode("utf-8-sig"), "---\r\n" + YAML.replace("\n", " \r\n\r\n")])
def test_yaml_means_what_it_says(parse, content):
    options = parse(content=content, name="RUN.YML")
    assert (options.data.cutoff_len, options.data.dataset, options.data.template) == (64, ("a", "b"), None)
    assert [getattr(options.trainer, name) for name in ("save_strategy", "learning_rate", "run_name")] == [
        "no",
        1e-5,
        "007",
    ]


@pytest.mark.parametrize(
    ("line", "content", "expected"),
    [
        ("FILE", "fused_kernels: True", "true"),
        ("FILE", "fused_kernels: off", "false"),
        ("FILE", "fused_kernels: Auto", "auto"),
        ("--fused_kernels", "", "true"),
        ("fused_kernels=0", "", "false"),
    ],
)
def test_a_choice_that_is_true_or_false_takes_any_spelling(parse, line, content, expected):
    assert parse(line, content).model.fused_kernels == expected


def test_json_and_nested_values(parse):
    assert parse(content='{"cutoff_len": 64, "save_strategy": false}', name="run.json").trainer.save_strategy == "no"
    assert parse(content="lr_scheduler_kwargs: {min_lr: 1e-6}").trainer.lr_scheduler_kwargs == {"min_lr": 1e-6}
    assert parse('--lr_scheduler_kwargs {"min_lr":1e-6}').trainer.lr_scheduler_kwargs == {"min_lr": 1e-6}


@pytest.mark.parametrize(
    "line",
    [
        "FILE --cutoff_len 9 --bf16 --packing True",
        "--cutoff_len=9 --packing true --bf16 FILE",
        "cutoff_len=9 FILE bf16=true packing=yes",
        "--local_rank=4 FILE --cutoff-len 9 --bf16 packing=True",
        "--bf16 --packing 1 FILE --local-rank 4 cutoff_len=9",
    ],
)
def test_files_flags_and_overrides_mix_and_the_command_line_wins(parse, line):
    options = parse(line)
    assert (options.data.cutoff_len, options.trainer.bf16, options.data.packing) == (9, True, True)
    assert options.data.dataset == ("a", "b")


def test_flag_spellings(parse):
    options = parse(
        "FILE --weight_decay 0. --max_steps -1 --dataset c,d --report_to x y --no_remove_unused_columns run_name=null"
    )
    assert options.data.dataset == ("c", "d")
    names = ("weight_decay", "max_steps", "report_to", "remove_unused_columns", "run_name")
    assert [getattr(options.trainer, name) for name in names] == [0.0, -1, ["x", "y"], False, None]


def test_old_names(parse):
    options = parse("--evaluation_strategy epoch --no_cuda --shuffle_for_sequence_parallel false --save_safetensors")
    assert (options.trainer.eval_strategy, options.trainer.use_cpu, options.shuffles) == ("epoch", True, False)
    assert parse("FILE --evaluation_strategy epoch", "eval_strategy: steps").trainer.eval_strategy == "epoch"


@pytest.mark.parametrize("ratio", [0.03, 0.5, 1.0])
def test_warmup_ratio_rounds_up(parse, ratio):
    warmup_steps = parse(f"--warmup_ratio {ratio}").trainer.warmup_steps
    assert TrainingArguments(warmup_steps=warmup_steps, use_cpu=True).get_warmup_steps(101) == math.ceil(ratio * 101)


def test_options_that_we_lack_pass_at_their_default(parse):
    assert parse("--use_galore false --galore_rank 16 --neftune_noise_alpha null --cutoff_len 9").data.cutoff_len == 9


@pytest.mark.parametrize("name", ["use_v1_kernels", "use_unsloth", "include_effective_tokens_per_second"])
def test_upstreams_switches_for_speed_change_nothing(parse, name):
    assert parse(f"--{name} true --cutoff_len 9") == parse("--cutoff_len 9")


def test_options_without_effect_get_one_notice(parse, caplog):
    content = "top_p: 0.9\nuse_fast_tokenizer: false\nvllm_config: {a: 1}\ngalore_rank: 8\ntop_k:\n"
    assert parse("FILE --low_cpu_mem_usage false --cutoff_len 9", content) == parse("--cutoff_len 9")
    names = "top_p, use_fast_tokenizer, vllm_config, galore_rank, low_cpu_mem_usage"
    assert caplog.messages == [f"Without effect on training, as in LLaMA-Factory: {names}."]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--cutof_len 9", r"cutof_len is not an option. Did you mean cutoff_len\?"),
        ("--cutoff_len long", "cutoff_len must be a whole number, not 'long'"),
        ("--cutoff_len", "--cutoff_len needs a value"),
        ("--learning_rate nan", "learning_rate must be a number"),
        ("--sequence_parallel_size 0", "must be at least 1"),
        ("--lora_dropout 1 --pref_beta 0", "(?s)lora_dropout=1 must be below 1.*pref_beta=0 must be above 0"),
        ("--seed 4294967296", "must be below 4294967296"),
        ("--max_samples 9223372036854775808", "max_samples=9223372036854775808 does not fit in 64 bits"),
        ("--gradient_accumulation_steps 200000", "per_device_train_batch_size=8 is more than the limit of 1,048,576"),
        ("--cutoff_len true", "must be a whole number"),
        ("--lr_scheduler_type cosin", r"Did you mean cosine\?"),
        ("--use_galore", "use_galore is a LLaMA-Factory option"),
        ("--neftune_noise_alpha 5", "neftune_noise_alpha is not supported"),
        ("--auto_find_batch_size --torch_compile --do_predict", r"(?s)auto_find_batch_size.*torch_compile.*do_predict"),
        ("--parallelism_config x", "parallelism_config is not supported"),
        ("--train_sampling_strategy group_by_length", "Use random or sequential"),
        ("--val_size 0.1 --eval_dataset a", "Choose one"),
        ("--interleave_probs 0.5,0.5", "needs mix_strategy"),
        ("--stage pt --mask_history", "no meaning under stage: pt"),
        ("--activation_budget_gib -1", "must be at least 0"),
        ("--activation_budget_gib 2 --disable_gradient_checkpointing", "Choose one"),
        ("train.py", "neither a .yaml"),
        ("gone.yaml", "gone.yaml: No such file"),
    ],
)
def test_a_bad_option_is_named(parse, line, message):
    with pytest.raises(UserError, match=message):
        parse(line)


@pytest.mark.parametrize(("name", "ceiling"), CEILINGS.items())
def test_an_option_may_reach_its_documented_limit_and_no_more(parse, name, ceiling):
    assert read_value(name, ceiling, TYPES[name]) == ceiling
    with pytest.raises(UserError, match=f"{name}={ceiling + 1} must be at most {ceiling}"):
        parse(f"--{name} {ceiling + 1}")
    page = (Path(__file__).parents[2] / "docs" / "troubleshooting.md").read_text().partition("## Limits")[2]
    (line,) = [line for line in page.splitlines() if f"`{name}`" in line]
    assert line.endswith(f"| {ceiling:,} |")


def test_unknown_keys_can_be_allowed(parse, monkeypatch, caplog):
    monkeypatch.setenv("ALLOW_EXTRA_ARGS", "1")
    assert parse("--mine 3 --cutoff_len 9").data.cutoff_len == 9
    assert "mine is not an option" in caplog.text


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cutoff_len: 1\ncutoff_len: 2", "run.yaml:2: cutoff_len is set twice"),
        ("a: 1\n\tb: 2", "run.yaml:2: invalid YAML"),
        ("cutoff_len:64", "option: value"),
        (YAML.encode("utf-16"), "run.yaml is not UTF-8 text.*Save it as UTF-8"),
        ("run_name: Grüße".encode("cp1252"), "run.yaml:1: .*legacy encoding"),
        (ALIAS_BOMB, "Use fewer aliases"),
        ("a: &a [*a]", "limit of 100 levels"),
        ("a: " + "[" * 5000, "limit of 100 levels"),
        (f"a: &a {'x' * 5000}\nb: [{'*a,' * 1000}]", "expands past the limit of 4,194,304 characters"),
        ("#" * 2**22 + "\n", "longer than the limit of 4,194,304 characters"),
        ("dataset: *.jsonl", "starts with . in quotes"),
        ("".join(f"key{n}: 1\n" for n in range(99)), "key49 is not an option.*\nThe remaining options were not"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_named(parse, content, message):
    with pytest.raises(UserError, match=message):
        parse(content=content)


def test_values_are_counted_before_the_rest_is_parsed(parse, monkeypatch):
    monkeypatch.setattr(files, "MAX_YAML_VALUES", 100)
    with pytest.raises(UserError, match="more than the limit of 100 values"):
        parse(content="dataset: [" + "a," * 5000 + "never closed")


def test_nan_is_not_taken_for_a_conflict(tmp_path):
    (tmp_path / "a.json").write_text('{"a": NaN}')
    assert math.isnan(read_json_object(tmp_path / "a.json")["a"])


@pytest.mark.parametrize(
    ("line", "ranks", "message"),
    [
        (
            "--sequence_parallel_size 4",
            6,
            "sequence_parallel_size=4 does not divide the 6 launched ranks. Use 1, 2, 3 or 6.",
        ),
        ("--sequence_parallel_size 2", 1, "torchrun --nproc_per_node 2 src/train.py"),
        ("", 1, "Neither do_train nor do_eval"),
        ("--do_eval", 1, "Set eval_dataset or val_size"),
    ],
)
def test_launch_problems(parse, line, ranks, message):
    assert message in "\n".join(launch_problems(parse(line), ranks))


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_the_example_configs_are_valid(path, caplog):
    options = parse_options(read_command_line([str(path)]))
    if not options.export.export_dir:
        assert list(launch_problems(options, options.least_ranks)) == []
    assert options.trainer.deepspeed is None or (ROOT / options.trainer.deepspeed).is_file()
    assert caplog.messages == []


def test_the_readmes_config_is_whole(parse, caplog):
    options = parse(content=(ROOT / "README.md").read_text().split("A whole config:\n\n```yaml")[1].split("```")[0])
    assert (list(launch_problems(options, 2)), caplog.messages) == ([], [])
    assert all((ROOT / name).is_file() for name in options.data.dataset)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [("cutoff_len", "1e5", 100_000), ("cutoff_len", 64.0, 64), ("dataset", {"b", Path("a")}, ("a", "b"))],
)
def test_values_from_python(name, value, expected):
    assert parse_options({name: value}).by_name()[name] == expected


def test_the_reference_page_is_current():
    assert (ROOT / "docs" / "options.md").read_text() == markdown_page() + "\n", "run `make docs`"
