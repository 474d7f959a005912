"""`llamafactory-sp plan`."""

import logging
from pathlib import Path
from types import SimpleNamespace

import torch

from llamafactory_sp.cli.flags import read_arguments
from llamafactory_sp.devices.hardware import (
    CARDS,
    CPU,
    DEFAULT_CARD,
    Card,
    Cluster,
    card_here,
    card_named,
    card_to_expect,
)
from llamafactory_sp.distributed.placement import ranks_to_expect
from llamafactory_sp.errors import UserError, nearest_hint
from llamafactory_sp.tools.plan import Estimate, job_of

logger = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    flags, options = read_arguments("plan", arguments)
    cluster = _cluster(flags, options.least_ranks, use_cpu=options.trainer.use_cpu)
    estimate = Estimate.of(job_of(options, cluster))
    print(*estimate.lines(), sep="\n")
    if flags.json:
        estimate.write_json(Path(flags.json).expanduser())
    return 0


def _cluster(flags: SimpleNamespace, least_ranks: int, *, use_cpu: bool) -> Cluster:
    """Describe the cluster by the flags. What they leave out is taken from this machine."""
    gpus_here = 0 if use_cpu else torch.cuda.device_count()
    ranks = flags.gpus or ranks_to_expect(gpus_here, least_ranks)
    card = _card(flags.gpu, has_memory=bool(flags.gpu_memory)) if flags.gpu else card_to_expect(use_cpu=use_cpu)
    if card == CPU:
        card = card_here(torch.device("cpu"), min(ranks, flags.gpus_per_machine))
    return Cluster(
        card=card._replace(gib=flags.gpu_memory or card.gib),
        ranks=ranks,
        ranks_per_machine=flags.gpus_per_machine,
        network=flags.network,
        host_gib=flags.host_memory,
    )


def _card(name: str, *, has_memory: bool) -> Card:
    card = card_named(name)
    if card:
        if card.name != name.lower() and not has_memory:
            logger.warning(
                "--gpu %s is taken as %s, with %g GiB. For another size, give --gpu_memory.", name, card.name, card.gib
            )
        return card
    if not has_memory:
        raise UserError(
            f"--gpu {name} is not known. Give its --gpu_memory in GiB, or use {', '.join(CARDS)}."
            f"{nearest_hint(name.lower(), CARDS)}"
        )
    logger.warning("The speed of %s is not known, so times are those of an %s.", name, DEFAULT_CARD.name)
    return DEFAULT_CARD._replace(name=name)
