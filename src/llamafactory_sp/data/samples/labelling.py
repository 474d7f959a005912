"""From the turns of a dialogue to one sample: cut to the budget, and labelled."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.conversations.conversation import UnusableRow
from llamafactory_sp.data.samples.cutting import markup_runs, shortened
from llamafactory_sp.data.samples.sample import IGNORED, Labelled
from llamafactory_sp.data.templates.interface import Dialogue, Turn
from llamafactory_sp.data.templates.text_encoder import joined, listed
from llamafactory_sp.sharding.blocks import consecutive


def label_dialogue(dialogue: Dialogue, options: DataOptions, outline: Dialogue | None = None) -> Labelled:
    """Cut a dialogue to `cutoff_len` and label it. A cut keeps the markup that the outline shows."""
    ending = [] if dialogue.deferred_eos is None else [dialogue.deferred_eos]
    kept = dialogue.turns
    if dialogue.length > options.cutoff_len:
        kept = _fitted(dialogue, outline, options.cutoff_len - len(ending), from_end=options.mask_history)

    input_ids: list[int] = []
    labels: list[int] = []
    for place, turn in enumerate(kept):
        source = listed(turn.source)
        target = listed(turn.target)
        input_ids += source + target
        labels += source if options.train_on_prompt and turn.may_train_source else [IGNORED] * len(source)
        if ending and source and _predicts_eos(kept, place, options):
            labels[-len(source)] = ending[0]
        labels += target if turn.is_trained else [IGNORED] * len(target)
        if turn.end_label is not None and turn.is_trained and turn.is_finished:
            labels[-1] = turn.end_label
    trailer = listed(dialogue.trailer[: options.cutoff_len - len(input_ids) - len(ending)])
    labels += ending if kept[-1].is_trained and kept[-1].is_finished else [IGNORED] * len(ending)
    labels += [IGNORED] * len(trailer)
    return Labelled([*input_ids, *ending, *trailer], labels, dialogue.length)


def _predicts_eos(turns: list[Turn], place: int, options: DataOptions) -> bool:
    """Return whether a deferred EOS is the label of the first token of the turn at that place."""
    # Under `mask_history`, LLaMA-Factory has it in place of every prompt but the last.
    is_last = place + 1 == len(turns)
    if place == 0:
        return options.mask_history and not is_last
    previous = turns[place - 1]
    if not previous.is_finished:
        return False
    if options.mask_history:
        return previous.is_masked_history and not is_last
    return previous.is_trained


def _fitted(dialogue: Dialogue, outline: Dialogue | None, budget: int, *, from_end: bool) -> list[Turn]:
    """Take turns in order, or from the end, until the budget is spent. The last one taken may be cut."""
    numbers = range(len(dialogue.turns))
    keeps_prefix = from_end and budget > dialogue.prefix_length
    prefix = dialogue.turns[0].source[: dialogue.prefix_length] if keeps_prefix else []
    kept: dict[int, Turn] = {}
    for number in reversed(numbers) if from_end else numbers:
        turn = dialogue.turns[number]
        room = budget - len(prefix) if number else budget  # the first turn holds the prefix itself
        length = len(turn.source) + len(turn.target)
        if length > room:
            outlined = outline.turns[number] if outline else Turn([], [])
            cut = _cut_turn(turn, outlined, room, is_alone=not kept, is_followed=from_end and bool(kept))
            if cut is not None:
                kept[number] = cut
            break
        kept[number] = turn
        budget -= length

    turns = [kept[number] for number in sorted(kept)]
    if 0 not in kept:
        turns[0] = turns[0]._replace(source=joined([prefix, turns[0].source]))
    return turns


def _cut_turn(turn: Turn, outline: Turn, budget: int, *, is_alone: bool, is_followed: bool) -> Turn | None:
    """Return None if there is no room for the turn's markup, and the sample can do without the turn."""
    source_runs = markup_runs(turn.source, outline.source)
    # An answer that is cut at the sample's end gets no end token, which would teach the model to stop there.
    target_runs = markup_runs(turn.target, outline.target if is_followed else [])
    source_markup = sum(map(len, source_runs))
    target_markup = sum(map(len, target_runs))
    if not is_alone and budget <= source_markup + target_markup:
        return None
    source_length, target_length = _lengths(len(turn.source), source_runs, len(turn.target), budget)
    if not is_alone:
        source_length = min(max(source_length, source_markup), budget - target_markup)
        target_length = min(max(target_length, target_markup), budget - source_length)
    return turn._replace(
        source=shortened(turn.source, source_runs, source_length, needs_text=is_alone),
        target=shortened(turn.target, target_runs, target_length),
        is_finished=target_length >= len(turn.target),
    )


def _lengths(source: int, runs: Sequence[range], target: int, budget: int) -> tuple[int, int]:
    """Share the budget as LLaMA-Factory does, but leave the prompt room for its markup, or at least for its header."""
    source_length, target_length = share_budget(source, target, budget)
    markup = sum(map(len, runs))
    least = markup if 2 * markup <= budget else min(len(runs[-1]), budget - 1)
    source_length = max(source_length, least)
    return source_length, min(target_length, budget - source_length)


def label_pair(chosen: Dialogue, rejected: Dialogue, cutoff_len: int, outline: Dialogue | None = None) -> Labelled:
    """The prompt is their common start. It is cut once, by the chosen side's outline, to fit beside the longer rest."""
    sides = [_Side.of(chosen), _Side.of(rejected)]
    most = min(side.first_target for side in sides)
    shared = int(np.argmax(np.append(sides[0].ids[:most] != sides[1].ids[:most], True)))
    for side in sides:
        # A model's own template may open the two answers differently, as when only one has a thought.
        if side.header_start <= shared:
            side.labels[shared : side.first_target] = side.ids[shared : side.first_target]
    prompt = listed(sides[0].ids[:shared])
    room = longer = max(len(side.ids) for side in sides) - shared
    if shared + longer > cutoff_len:
        whole = markup_runs(sides[0].prompt, _Side.of(outline).prompt if outline else [])
        runs = [range(run.start, min(run.stop, shared)) for run in whole if run.start <= shared]
        length, room = _lengths(shared, runs, longer, cutoff_len)
        prompt = shortened(prompt, runs, length, needs_text=True)
    rests = [(side.ids[shared:][:room].tolist(), side.labels[shared:][:room].tolist()) for side in sides]
    if not prompt or any(set(labels) <= {IGNORED} for _, labels in rests):
        raise UnusableRow("the prompt or one of the answers has no tokens")
    input_ids = [token for ids, _ in rests for token in prompt + ids]
    labels = [label for _, of_rest in rests for label in [IGNORED] * len(prompt) + of_rest]
    return Labelled(input_ids, labels, shared + longer, rejected_from=len(prompt) + len(rests[0][0]))


class _Side(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    header_start: int
    first_target: int

    @property
    def prompt(self) -> np.ndarray:
        return self.ids[: self.first_target]

    @classmethod
    def of(cls, dialogue: Dialogue) -> "_Side":
        eos = dialogue.deferred_eos
        parts = [*(part for turn in dialogue.turns for part in turn[:2]), [] if eos is None else [eos]]
        ids = np.concatenate([np.asarray(part, np.int32) for part in parts])
        labels, targets = np.full_like(ids, IGNORED), consecutive(map(len, parts))[1::2]
        trained = [(turn, target) for turn, target in zip(dialogue.turns, targets, strict=True) if turn.is_trained]
        for turn, target in trained:
            labels[target.start : target.stop] = ids[target.start : target.stop]
            if eos is not None:
                labels[target.stop] = eos
            elif turn.end_label is not None:
                labels[target.stop - 1] = turn.end_label
        turn, target = trained[0]
        return cls(ids, labels, target.start - turn.header, target.start)


def share_budget(source: int, target: int, budget: int) -> tuple[int, int]:
    """A side that needs under half of the budget stays whole. Otherwise they share it in proportion."""
    if 2 * target < budget:
        limit = budget
    elif 2 * source < budget:
        limit = budget - source
    else:
        limit = int(budget * (target / (source + target)))  # in floating point, to round as LLaMA-Factory does
    target = min(target, limit)
    return min(source, max(budget - target, 0)), target
