"""Stepping into a run at a chosen moment, and looking at what it left."""

import os
import signal
from pathlib import Path

from tests.support.ranks import this_rank


def checkpoints(options):
    return sorted(path.name for path in Path(options["output_dir"]).glob("checkpoint-*"))


def before_call(patch, owner, name, action, when):
    """Runs `action` ahead of each call of `owner.name` whose arguments satisfy `when`."""
    original = getattr(owner, name)

    def patched(*args, **settings):
        if when(*args):
            action()
        return original(*args, **settings)

    patch.setattr(owner, name, patched)


def at_step(step, rank=1):
    return lambda trainer, *rest: trainer.state.global_step == step - 1 and this_rank() == rank


def die():
    os.kill(os.getpid(), signal.SIGKILL)
