"""transformers' callbacks: its schedules for logging, evaluating and saving, `report_to`, and the user's own."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, Literal, cast

from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl, TrainerState
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler, ExportableState

from llamafactory_sp.distributed.world import World
from llamafactory_sp.training.engines.prepared import PreparedModel

Event = Literal[
    "on_init_end",
    "on_train_begin",
    "on_epoch_begin",
    "on_step_begin",
    "on_substep_end",
    "on_pre_optimizer_step",
    "on_optimizer_step",
    "on_step_end",
    "on_log",
    "on_prediction_step",
    "on_evaluate",
    "on_push_begin",
    "on_save",
    "on_epoch_end",
    "on_train_end",
]
_EVENTS_BEFORE_A_DECISION = ("on_train_begin", "on_step_end", "on_log", "on_evaluate", "on_save", "on_epoch_end")


class Callbacks:
    def __init__(
        self,
        of_user: Sequence[TrainerCallback],
        prepared: PreparedModel,
        tokenizer: object,
        state: TrainerState,
        world: World,
    ) -> None:
        """All ranks call this together."""
        self.state = state
        self.control = TrainerControl()
        self.tokenizer = tokenizer
        self._arguments = prepared.arguments
        self._world = world
        self._may_disagree = world.sum(len(of_user))[0] > 0  # a program may give them to one rank alone
        reporters = get_reporting_integration_callbacks(self._arguments.report_to)
        everyone = [DefaultFlowCallback, *reporters, *of_user]
        self.handler: Any = CallbackHandler(everyone, prepared.model, tokenizer, prepared.optimizer, prepared.scheduler)
        cast(dict, state.stateful_callbacks).setdefault("TrainerControl", self.control.state())

    def fire(self, event: Event, **details: object) -> None:
        """Call every callback. Where the loop decides next, a request on any rank becomes that of all ranks."""
        self.control = getattr(self.handler, event)(self._arguments, self.state, self.control, **details)
        if self._may_disagree and event in _EVENTS_BEFORE_A_DECISION:
            flags = [field.name for field in fields(TrainerControl)]
            votes = self._world.sum(*(bool(getattr(self.control, flag)) for flag in flags))
            for flag, vote in zip(flags, votes, strict=True):
                setattr(self.control, flag, vote > 0)

    def export_states(self) -> None:
        """Put the callbacks' own states into the run's, in transformers' form: a list if a class has several."""
        stored = cast(dict, self.state.stateful_callbacks)
        stored["TrainerControl"] = self.control.state()
        for name, callbacks in self._stateful_by_name().items():
            states = [callback.state() for callback in callbacks]
            stored[name] = states if len(states) > 1 else states[0]

    def restore_states(self) -> None:
        """Give the callbacks the attributes that a checkpoint holds for them, such as a count of evaluations."""
        for name, callbacks in self._stateful_by_name().items():
            stored = cast(dict, self.state.stateful_callbacks).get(name, [])
            states = stored if isinstance(stored, list) else [stored]
            for callback, state in zip(callbacks, states, strict=False):
                for attribute, value in state.get("attributes", {}).items():
                    setattr(callback, attribute, value)

    def _stateful_by_name(self) -> dict[str, list[ExportableState]]:
        by_name = defaultdict(list)
        for callback in self.handler.callbacks:
            if isinstance(callback, ExportableState):
                by_name[type(callback).__name__].append(callback)
        return by_name
