"""What each command does and takes."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

USAGE = "usage: llamafactory-sp COMMAND [CONFIG.yaml] [--option value ...] [option=value ...]"


class Flag(NamedTuple):
    default: bool | int | float | str
    meaning: str


class Command(NamedTuple):
    summary: str
    options: tuple[str, ...] = ()
    """Those that it reads: single names, or whole sections."""
    flags: Mapping[str, Flag] = MappingProxyType({})

    @property
    def flag_types(self) -> dict[str, type]:
        return {name: type(flag.default) for name, flag in self.flags.items()}


_LOADING = (
    *("model_name_or_path", "model_revision", "cache_dir", "trust_remote_code", "adapter_name_or_path"),
    *("rope_scaling", "rope_theta", "add_tokens", "add_special_tokens", "resize_vocab"),
)
_A_STEP = ("parallel", "model", "data", "lora", "freeze", "vision", "preference", "trainer")

COMMANDS = {
    "train": Command("Train and evaluate, starting the ranks unless a launcher already has.", ("run", *_A_STEP)),
    "plan": Command(
        "Estimate memory and time, and find the fastest layout that fits. It needs no GPU, weights or data.",
        ("stage", "finetuning_type", "pure_bf16", "gradient_dtype", *_A_STEP),
        {
            "gpus": Flag(0, "The cards of the whole job. By default, as many as `train` would use here."),
            "gpu": Flag("", "Their kind, such as a100, h100, h200 or b200. By default the one here, or h100."),
            "gpu_memory": Flag(0.0, "GiB on each card, in place of that kind's."),
            "gpus_per_machine": Flag(8, "The cards that reach each other without the network."),
            "network": Flag(400.0, "Gbit/s between machines, for each card."),
            "host_memory": Flag(2048.0, "GiB on each machine, which bounds what can be offloaded."),
            "json": Flag("", "A file for the figures and the suggested options."),
        },
    ),
    "inspect": Command(
        "Show what `train` would do with the data, without loading weights.",
        (*_LOADING, "split_special_tokens", "stage", "disable_shuffling", "parallel", "data", "vision", "trainer"),
        {"dump": Flag("", "A file for the tokens and labels of every sample, as JSON lines.")},
    ),
    "verify": Command(
        "Compare one sharded step with stock transformers.",
        ("stage", "finetuning_type", "pure_bf16", "log_dir", *_A_STEP),
        {
            "tiny": Flag(False, "Use a few small random layers of the model's family, and load no weights."),
            "max_tokens": Flag(512, "Samples are cut to this length, so that stock transformers can take them whole."),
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
    from llamafactory_sp.config.reference import help_block, help_text

    flags = [(flag, str(default).lower(), meaning) for flag, (default, meaning) in command.flags.items()]
    own = [help_block(f"Flags of {name}", flags)] if flags else []
    return "\n\n".join([USAGE.replace("COMMAND", name), command.summary, *own, help_text(command.options)])
