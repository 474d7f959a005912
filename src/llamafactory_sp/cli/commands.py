"""The summary, the options and the flags of each command."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, NamedTuple

from pydantic import Field

from llamafactory_sp.config.limits import MAX_CARDS

USAGE = "usage: llamafactory-sp COMMAND [CONFIG.yaml] [--option value ...] [option=value ...]"


class Flag(NamedTuple):
    """An argument that belongs to one command and is no option of a config. `kind` is its type."""

    kind: object
    default: object
    meaning: str


class Command(NamedTuple):
    summary: str
    options: tuple[str, ...] = ()
    """The options that its help lists, as single names or whole sections."""
    flags: Mapping[str, Flag] = MappingProxyType({})


_LOADING = (
    "model_name_or_path",
    "model_revision",
    "cache_dir",
    "trust_remote_code",
    "adapter_name_or_path",
    "rope_scaling",
    "rope_theta",
    "add_tokens",
    "add_special_tokens",
    "resize_vocab",
)
_CARDS = Annotated[int, Field(ge=1, le=MAX_CARDS)]
_SIZE = Annotated[float, Field(gt=0)]
_COUNT = Annotated[int, Field(ge=1)]
_TRIALS = Annotated[int, Field(ge=1, le=10_000)]
_PERCENT = Annotated[float, Field(ge=0, le=100)]
_QUANTISING = ("quantization_bit", "quantize_experts")
_NEEDLE_OPTIONS = ("cutoff_len", "template", "default_system", "enable_thinking", "flash_attn", "tiled_mlp")
_SCORE_OPTIONS = ("flash_attn", "tiled_mlp", "parallel", "sharding", "data", "vision", "distillation")
_METHODS = ("lora", "freeze", "vision", "preference", "distillation")
_TRAINING_SECTIONS = ("parallel", "sharding", "model", "data", *_METHODS, "trainer")

COMMANDS = {
    "train": Command(
        "Train and evaluate, starting the ranks unless a launcher already has.", ("run", *_TRAINING_SECTIONS)
    ),
    "plan": Command(
        "Estimate memory and time, and find the fastest layout that fits. It needs no GPU, weights or data.",
        ("stage", "finetuning_type", "pure_bf16", "gradient_dtype", *_TRAINING_SECTIONS),
        {
            "gpus": Flag(_CARDS, None, "The cards of the whole job. By default, as many as `train` would use here."),
            "gpu": Flag(str, None, "Their kind, such as a100, h100, h200 or b200. By default the one here, or h100."),
            "gpu_memory": Flag(_SIZE, None, "GiB on each card, in place of that kind's."),
            "gpus_per_machine": Flag(_CARDS, 8, "The cards that reach each other without the network."),
            "network": Flag(_SIZE, 400, "Gbit/s between machines, for each card."),
            "host_memory": Flag(_SIZE, 2048, "GiB on each machine, which bounds what can be offloaded."),
            "json": Flag(str, None, "A file for the figures and the suggested options."),
        },
    ),
    "inspect": Command(
        "Show what `train` would do with the data, without loading weights.",
        (*_LOADING, "split_special_tokens", "stage", "disable_shuffling", "parallel", "data", "vision", "trainer"),
        {"dump": Flag(str, None, "A file for the tokens and labels of every sample, as JSON lines.")},
    ),
    "verify": Command(
        "Compare one sharded step with stock transformers.",
        ("stage", "finetuning_type", "pure_bf16", "log_dir", *_TRAINING_SECTIONS),
        {
            "tiny": Flag(bool, False, "Use a few small random layers of the model's family, and load no weights."),
            "max_tokens": Flag(
                Annotated[int, Field(ge=16)],
                512,
                "Samples are cut to this length, so that stock transformers can take them whole.",
            ),
        },
    ),
    "needle": Command(
        "Score how well a model or an adapter finds one sentence in a long text, sharded like training.",
        (*_LOADING, "stage", "finetuning_type", "pure_bf16", *_QUANTISING, "parallel", *_NEEDLE_OPTIONS),
        {
            "lengths": Flag(tuple[_COUNT, ...], None, "In tokens. By default cutoff_len, halved up to five times."),
            "depths": Flag(tuple[_PERCENT, ...], (0, 25, 50, 75, 100), "Where the sentence stands, in percent."),
            "trials": Flag(_TRIALS, 1, "How many numbers are hidden in each cell, one at a time."),
            "haystack": Flag(str, None, "A text file to hide it in, in place of made-up sentences."),
            "json": Flag(
                str, None, "The file for the scores, in place of output_dir/needle.json. The heat map goes beside it."
            ),
        },
    ),
    "score": Command(
        "Write the loss of each row of the data, sharded like training. It continues after a kill.",
        (*_LOADING, "stage", "finetuning_type", "pure_bf16", *_QUANTISING, *_SCORE_OPTIONS),
        {
            "output": Flag(str, None, "The file for the rows' lines of JSON. Required."),
            "per_token": Flag(bool, False, "Also write each labelled token's loss, id, text and position."),
        },
    ),
    "export": Command(
        "Merge adapters into their base model, and save a plain model folder.",
        (*_LOADING, "export", "cutoff_len", "template", "default_system", "enable_thinking", "tool_format"),
    ),
    "env": Command("Print versions, devices, and the kernels that work on them."),
}


def command_help(name: str) -> str:
    command = COMMANDS[name]
    if not command.options:
        return f"usage: llamafactory-sp {name}\n\n{command.summary}"
    from llamafactory_sp.config.reference import Entry, format_default, help_block, help_text

    blocks = [USAGE.replace("COMMAND", name), command.summary]
    flags = [Entry(flag_name, format_default(flag.default), flag.meaning) for flag_name, flag in command.flags.items()]
    if flags:
        blocks.append(help_block(f"Flags of {name}", flags))
    blocks.append(help_text(command.options))
    return "\n\n".join(blocks)
