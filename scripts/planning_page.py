"""Rewrite the tables of estimates that end two pages, from the code of `plan` and the configs of published models."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from transformers import AutoConfig

from llamafactory_sp.devices.hardware import CARDS, GIB, Cluster
from llamafactory_sp.tools.plan import job_of
from llamafactory_sp.training.estimate.job import Job
from llamafactory_sp.training.estimate.memory import Memory
from llamafactory_sp.training.estimate.search import Choice, fastest, longest_reach
from llamafactory_sp.training.estimate.speed import seconds_per_step
from llamafactory_sp.training.estimate.workload import EqualSamples
from llamafactory_sp.training.options import parse_options

DOCS = Path(__file__).parent.parent / "docs"
MARK = "<!-- `make docs` generates the rest of this page. -->"
K = 2**10
M = 2**20
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_LARGE_EXPERTS = _EXPERTS | {"moe_intermediate_size": 1536}
MODELS = {
    "Qwen3-0.6B": ("qwen3", (28, 1024, 3072, 16, 8), {"vocab_size": 151936, "tie_word_embeddings": True}),
    "Qwen3-8B": ("qwen3", (36, 4096, 12288, 32, 8), {"vocab_size": 151936}),
    "Qwen3-30B-A3B": ("qwen3_moe", (48, 2048, 6144, 32, 4), {"vocab_size": 151936, **_EXPERTS}),
    "Qwen3-32B": ("qwen3", (64, 5120, 25600, 64, 8), {"vocab_size": 151936}),
    "Qwen3-235B-A22B": ("qwen3_moe", (94, 4096, 12288, 64, 4), {"vocab_size": 151936, **_LARGE_EXPERTS}),
    "Llama-3.1-70B": ("llama", (80, 8192, 28672, 64, 8), {"vocab_size": 128256}),
}
# TRL recomputes attention, as we do without its kept results.
AS_IN_TRL = {"fsdp": True, "use_unsloth_gc": True, "keep_attention_results": False, "activation_budget_gib": 0}
ON_THE_HOST = {"fsdp_config": {"cpu_offload": True}}
_WORDS = {"flash_attn": "torch's flash kernel", "fsdp_config": "weights on the host", "tiled_mlp": "tiled MLPs"}
# Each has the model, the tokens, the cards, further options, and the published step time and peak.
PUBLISHED = (
    ("Qwen3-8B", M, 8, {}, "364 to 380 s", "56.2 GB"),
    ("Qwen3-8B", M, 8, {"flash_attn": "fa2"}, "606 s", ""),
    ("Qwen3-8B", 2 * M, 16, {}, "696 s", ""),
    ("Qwen3-8B", 4 * M, 32, {}, "1,346 s", ""),
    ("Qwen3-0.6B", M, 8, {}, "137 s", "27.9 GB"),
    ("Qwen3-0.6B", 4 * M, 8, {}, "2,135 s", "73.7 GB"),
    ("Qwen3-30B-A3B", M, 8, ON_THE_HOST, "483 s", "46.0 GB"),
    ("Qwen3-32B", M, 8, ON_THE_HOST | {"tiled_mlp": True}, "1,295 s", "60.8 GB"),
)
LENGTHS = (32 * K, 128 * K, M)
TOKENS_A_STEP = 4 * M


@cache
def _job(model: str, method: str) -> Job:
    model_type, sizes, rest = MODELS[model]
    with tempfile.TemporaryDirectory() as folder:
        settings = dict(zip(_SIZES, sizes, strict=True)) | {"tie_word_embeddings": False} | rest
        AutoConfig.for_model(model_type, head_dim=128, dtype="bfloat16", **settings).save_pretrained(folder)
        options = {"model_name_or_path": folder, "finetuning_type": method, "bf16": True, "do_train": True}
        return job_of(parse_options(options | {"per_device_train_batch_size": 1}), Cluster(card=CARDS["h100"], ranks=1))


def job(model: str, length: int, cards: int, method: str = "full") -> Job:
    """Return a job in which all cards form one group, and a step is one sample."""
    base = _job(model, method).changed({"sequence_parallel_size": cards})
    return replace(base, workload=EqualSamples(length), cluster=replace(base.cluster, ranks=cards))


def markdown_pages() -> dict[Path, str]:
    """Return the whole text that each page should have."""
    tables = {DOCS / "planning.md": _layouts(), DOCS / "performance.md": _published()}
    pages = {}
    for page, table in tables.items():
        written = page.read_text().partition(MARK)[0]
        pages[page] = "\n".join([written + MARK, "", *table, ""])
    return pages


def _published() -> Iterator[str]:
    yield "| Model | Tokens | H100s | With | Published step | Estimate | Published peak | Estimate |"
    yield "|---|---|---|---|---|---|---|---|"
    for model, length, cards, changes, seconds, peak in PUBLISHED:
        memory = Memory(job(model, length, cards).changed(AS_IN_TRL | changes))
        extra = ", ".join(_WORDS[name] for name in changes)
        ours = f"{memory.peak.total / 1e9:.1f} GB" if peak else ""
        yield _row(model, _tokens(length), cards, extra, seconds, f"{seconds_per_step(memory):,.0f} s", peak, ours)


def _layouts() -> Iterator[str]:
    yield _row("Model", "H100s", *map(_tokens, LENGTHS), "Longest sample")
    yield "|---" * (len(LENGTHS) + 3) + "|"
    models = ("Qwen3-8B", "Qwen3-32B", "Llama-3.1-70B")
    for model in models:
        for cards in (8, 64, 512):
            yield _layout_row(model, "full", cards)
    for model in models:
        yield _layout_row(model, "lora", 8)


def _layout_row(model: str, method: str, cards: int) -> str:
    cells = []
    for length in LENGTHS:
        accumulation = {"gradient_accumulation_steps": TOKENS_A_STEP // length}
        cells.append(_cell(fastest(job(model, length, cards, method).changed(accumulation))))
    longest, _ = longest_reach(job(model, M, cards, method))
    title = f"{model}, LoRA" if method == "lora" else model
    return _row(title, cards, *cells, _tokens(longest))


def _cell(choice: Choice | None) -> str:
    if not choice:
        return "does not fit"
    memory = choice.memory
    options = memory.job.options
    words = [f"P = {options.parallel.sequence_parallel_size}"]
    if options.parallel.sequence_parallel_mode == "hybrid":
        words.append("hybrid")
    words.append(f"{memory.engine.name} on the host" if memory.engine.steps_on_host else memory.engine.name)
    if options.sharding.dp_replicate_size > 1:
        words[-1] += f" in {options.sharding.dp_replicate_size} replicas"
    if options.model.tiled_mlp:
        words.append("tiled")
    if options.model.use_unsloth_gc:
        words.append("offloaded")
    if not options.parallel.keep_attention_results:
        words.append("no results kept")
    return f"{', '.join(words)}: {memory.peak.total / GIB:.0f} GiB, {choice.seconds:,.0f} s"


def _tokens(count: int) -> str:
    """Write a length such as 128k or 1.5M, rounded down."""
    if count == 0:
        return "none"
    if count < M:
        return f"{count // K}k"
    tenths = 10 * count // M
    return f"{tenths / 10:g}M"


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    for page, text in markdown_pages().items():
        page.write_text(text)
