"""`llamafactory-sp plan`."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field

from llamafactory_sp.cli.commands import COMMANDS
from llamafactory_sp.config.command_line import read_command_line
from llamafactory_sp.config.options import Options
from llamafactory_sp.config.values import read_value
from llamafactory_sp.distributed.placement import ranks_to_expect
from llamafactory_sp.errors import UserError, nearest_hint
from llamafactory_sp.tools.plan import Forecast, job_of
from llamafactory_sp.training.options import parse_options
from llamafactory_sp.training.planning.hardware import CARDS, CPU, DEFAULT_CARD, Card, Cluster, card_here, card_named

logger = logging.getLogger(__name__)

_FLAGS = COMMANDS["plan"].flag_types
_MOST_CARDS = 2**17


def main(arguments: list[str]) -> int:
    raw = read_command_line(arguments, _FLAGS)
    given = {name: value for name in _FLAGS if (value := raw.pop(name, None)) is not None}
    flags = {name: read_value(name, value, _bounded(_FLAGS[name])) for name, value in given.items()}
    options = parse_options(raw)
    forecast = Forecast.of(job_of(options, _cluster(flags, options)))
    print(*forecast.lines(), sep="\n")
    if path := flags.get("json"):
        forecast.write_json(Path(path).expanduser())
    return 0


def _bounded(kind: type) -> object:
    return {int: Annotated[int, Field(ge=1, le=_MOST_CARDS)], float: Annotated[float, Field(gt=0)]}.get(kind, kind)


def _cluster(flags: dict[str, Any], options: Options) -> Cluster:
    gpus_here = 0 if options.trainer.use_cpu else torch.cuda.device_count()
    ranks = flags.get("gpus") or ranks_to_expect(gpus_here, options.parallel.sequence_parallel_size)
    names = {"gpus_per_machine": "ranks_per_machine", "network": "network", "host_memory": "host_gib"}
    cluster = Cluster(card=DEFAULT_CARD, ranks=ranks, **{names[name]: flags[name] for name in names if name in flags})
    if "gpu" in flags:
        card = _card(flags["gpu"], has_memory="gpu_memory" in flags)
    else:
        card = CPU if options.trainer.use_cpu else card_here(torch.device("cuda", 0), 1) if gpus_here else DEFAULT_CARD
    if card == CPU:
        card = card_here(torch.device("cpu"), cluster.local_ranks)
    return replace(cluster, card=card._replace(gib=flags.get("gpu_memory", card.gib)))


def _card(name: str, *, has_memory: bool) -> Card:
    if card := card_named(name):
        return card
    if not has_memory:
        raise UserError(
            f"--gpu {name} is not known. Give its --gpu_memory in GiB, or use {', '.join(CARDS)}."
            f"{nearest_hint(name.lower(), CARDS)}"
        )
    logger.warning("The speed of %s is not known, so times are those of an %s.", name, DEFAULT_CARD.name)
    return DEFAULT_CARD._replace(name=name)
