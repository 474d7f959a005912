"""From the turns of a dialogue to one sample: cut to the budget, and labelled."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.conversations.conversation import UnusableRow
from llamafactory_sp.data.samples.cutting import markup_runs, shortened
from llamafactory_sp.data.samples.radix_tree import common_length
from llamafactory_sp.data.samples.sample import IGNORED, Labelled
from llamafactory_sp.data.templates.interface import Dialogue, Turn
from llamafactory_sp.data.templates.text_encoder import Ids, joined, listed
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
        labels += _labels(source, is_trained=options.train_on_prompt and turn.may_train_source)
        if ending and source and _predicts_eos(kept, place, options):
            labels[-len(source)] = ending[0]
        labels += _labels(target, is_trained=turn.is_trained)
        if turn.end_label is not None and turn.is_trained and turn.is_finished:
            labels[-1] = turn.end_label
    trailer = listed(dialogue.trailer[: options.cutoff_len - len(input_ids) - len(ending)])
    labels += _labels(ending, is_trained=kept[-1].is_trained and kept[-1].is_finished)
    labels += [IGNORED] * len(trailer)
    return Labelled([*input_ids, *ending, *trailer], labels, dialogue.length)


def _labels(ids: list[int], *, is_trained: bool) -> list[int]:
    return ids if is_trained else [IGNORED] * len(ids)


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
    """Cut a turn to the budget. Return None if its markup does not fit, and the sample can do without the turn."""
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
    minimum = markup if 2 * markup <= budget else min(len(runs[-1]), budget - 1)
    source_length = max(source_length, minimum)
    return source_length, min(target_length, budget - source_length)


def label_pair(chosen: Dialogue, rejected: Dialogue, cutoff_len: int, outline: Dialogue | None = None) -> Labelled:
    """Cut and label a preference pair, as prompt + chosen followed by prompt + rejected.

    The prompt is their common start. It is cut once, by the chosen side's outline, to fit beside the longer answer.
    """
    sides = [_Side.of(chosen), _Side.of(rejected)]
    shared = common_length(sides[0].prompt, sides[1].prompt)
    for side in sides:
        # A model's own template may open the two answers differently, as when only one has a thought.
        if side.header_start <= shared:
            side.labels[shared : side.first_target] = side.ids[shared : side.first_target]

    prompt = listed(sides[0].ids[:shared])
    uncut_length = max(len(side.ids) for side in sides)
    answer_length = uncut_length - shared
    if uncut_length > cutoff_len:
        outlined_prompt: Ids = _Side.of(outline).prompt if outline else []
        all_runs = markup_runs(sides[0].prompt, outlined_prompt)
        runs = [range(run.start, min(run.stop, shared)) for run in all_runs if run.start <= shared]
        prompt_length, answer_length = _lengths(shared, runs, answer_length, cutoff_len)
        prompt = shortened(prompt, runs, prompt_length, needs_text=True)

    answer = slice(shared, shared + answer_length)
    input_ids: list[int] = []
    labels: list[int] = []
    for side in sides:
        if not prompt or (side.labels[answer] == IGNORED).all():
            raise UnusableRow("the prompt or one of the answers has no tokens")
        input_ids += prompt + side.ids[answer].tolist()
        labels += [IGNORED] * len(prompt) + side.labels[answer].tolist()
    rejected_from = len(prompt) + len(sides[0].ids[answer])
    return Labelled(input_ids, labels, uncut_length, rejected_from=rejected_from)


class _Side(NamedTuple):
    """One whole side of a preference pair, with where its first trained answer and that answer's header start."""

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
        parts = dialogue.sources_and_targets()
        targets = consecutive(map(len, parts))[1::2]
        if eos is not None:
            parts.append([eos])
        ids = np.concatenate([np.asarray(part, np.int32) for part in parts])
        labels = np.full_like(ids, IGNORED)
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
    """Return the lengths of a prompt and its answer within the budget.

    A side that needs under half of it stays whole, and otherwise they share it in proportion.
    """
    if 2 * target < budget:
        limit = budget
    elif 2 * source < budget:
        limit = budget - source
    else:
        limit = int(budget * (target / (source + target)))  # in floating point, to round as LLaMA-Factory does
    target = min(target, limit)
    return min(source, max(budget - target, 0)), target
