"""Running the real `train` on the traced card."""

import io
import logging
import tempfile
from contextlib import contextmanager, redirect_stdout
from typing import NamedTuple

from tests.support.traced.cuda import join_ranks
from tests.support.traced.ledger import Step
from tests.support.traced.server import TIMEOUT, on_the_card

DEFAULTS = {
    "do_train": True,
    "bf16": True,
    "template": "chatml",
    "per_device_train_batch_size": 1,
    "num_train_epochs": 1,
    "disable_shuffling": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


class Run(NamedTuple):
    start: Step
    """All that comes before the first step."""
    steps: list[Step]
    log: str


class _LastStepEnded(BaseException):
    pass


def trace(options, rows=None, *, ranks=1, saves=False, self_checks=True, timeout=TIMEOUT):
    """Trains on the rows in their order, with `options` over DEFAULTS. Unless it `saves`, it ends after the last step.

    Without rows, the options are taken as they are. Without `self_checks`, fast code counts as fit untried. They take
    a third of a trace's time or more, and on this card they only show that they can run at the model's sizes.
    """
    if rows is not None:
        longest = max((len(row["input_ids"]) for row in rows if "input_ids" in row), default=2048)
        options = DEFAULTS | {"cutoff_len": longest} | options
    with tempfile.TemporaryDirectory() as folder:
        return on_the_card(_train, {"output_dir": folder} | options, rows, ranks, saves, self_checks, timeout=timeout)


def _train(card, options, rows, ranks, saves, self_checks=True):
    import llamafactory_sp
    from llamafactory_sp.devices import self_check

    if not self_checks:
        self_check._failure = lambda check, device: None
    if ranks > 1 or options.get("deepspeed") or options.get("fsdp"):
        join_ranks(ranks)
    log = io.StringIO()
    logging.getLogger("llamafactory_sp").addHandler(logging.StreamHandler(log))
    with redirect_stdout(log), steps_of_trainer(card, saves=saves) as steps:
        llamafactory_sp.train(options, train_dataset=rows)
    return Run(steps[0], steps[1:], log.getvalue())


@contextmanager
def steps_of_trainer(card, *, saves=False):
    """Enters the card, and fills a list with the start and the steps of any loop in here that calls callbacks."""
    from transformers.trainer_callback import CallbackHandler

    call_event = CallbackHandler.call_event
    steps = []

    def noting_steps(handler, event, *args, **named):
        if event in ("on_step_begin", "on_train_end"):
            steps.append(card.next_step())
        if event == "on_train_end" and not saves:
            raise _LastStepEnded
        return call_event(handler, event, *args, **named)

    CallbackHandler.call_event = noting_steps
    try:
        with card:
            yield steps
    except _LastStepEnded:
        pass
    finally:
        CallbackHandler.call_event = call_event
