"""From the turns of a dialogue to one sample: cut to the budget, and labelled."""

from typing import NamedTuple

import numpy as np

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.conversation import UnusableRow
from llamafactory_sp.data.samples import IGNORED, Labelled
from llamafactory_sp.data.templates.interface import Dialogue, Turn
from llamafactory_sp.data.templates.text_encoder import Ids, joined
from llamafactory_sp.sharding.blocks import consecutive


def label_dialogue(dialogue: Dialogue, options: DataOptions) -> Labelled:
    """Turns are taken in order until the budget is spent; under `mask_history` the last comes first."""
    direction, eos = -1 if options.mask_history else 1, dialogue.deferred_eos
    ending = [] if eos is None else [eos]
    budget, kept = options.cutoff_len - len(ending), list[Turn]()
    for turn in dialogue.turns[::direction]:
        if len(turn.source) + len(turn.target) > budget:
            if kept and budget <= turn.header:
                break
            source, room = _cut(turn.source, turn.header, len(turn.target), budget)
            turn = turn._replace(source=source, target=turn.target[:room])
        kept.append(turn)
        if not (budget := budget - len(turn.source) - len(turn.target)):
            break

    input_ids: list[int] = []
    labels: list[int] = []
    kept = kept[::direction]
    for place, turn in enumerate(kept):
        source, target = _listed(turn.source), _listed(turn.target)
        input_ids += source + target
        labels += source if options.train_on_prompt and turn.may_train_source else [IGNORED] * len(source)
        # Under mask_history LLaMA-Factory has it in place of every prompt but the last.
        if (
            ending
            and source
            and (place + 1 < len(kept) if options.mask_history else place and kept[place - 1].is_trained)
        ):
            labels[-len(source)] = ending[0]
        labels += target if turn.is_trained else [IGNORED] * len(target)
        if turn.end_label is not None and turn.is_trained and turn is dialogue.turns[place]:
            labels[-1] = turn.end_label
    trailer = _listed(dialogue.trailer[:budget])
    labels += (ending if kept[-1].is_trained else [IGNORED] * len(ending)) + [IGNORED] * len(trailer)
    return Labelled([*input_ids, *ending, *trailer], labels, dialogue.length)


def label_pair(chosen: Dialogue, rejected: Dialogue, cutoff_len: int) -> Labelled:
    """The prompt is their common start. It is cut once, to fit beside the longer of the rests."""
    sides = [_Side.of(chosen), _Side.of(rejected)]
    most = min(side.first_target for side in sides)
    shared = int(np.argmax(np.append(sides[0].ids[:most] != sides[1].ids[:most], True)))
    for side in sides:
        # A model's own template may open the two answers differently, as when only one has a thought.
        if side.header_start <= shared:
            side.labels[shared : side.first_target] = side.ids[shared : side.first_target]
    prompt: Ids = sides[0].ids[:shared]
    room = longer = max(len(side.ids) for side in sides) - shared
    if shared + longer > cutoff_len:
        prompt, room = _cut(prompt, max(shared - sides[0].header_start, 0), longer, cutoff_len)
    rests = [(side.ids[shared:][:room].tolist(), side.labels[shared:][:room].tolist()) for side in sides]
    if not len(prompt) or any(set(labels) <= {IGNORED} for _, labels in rests):
        raise UnusableRow("the prompt or one of the answers has no tokens")
    input_ids = [token for ids, _ in rests for token in _listed(prompt) + ids]
    labels = [label for _, of_rest in rests for label in [IGNORED] * len(prompt) + of_rest]
    return Labelled(input_ids, labels, shared + longer, rejected_from=len(prompt) + len(rests[0][0]))


class _Side(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    header_start: int
    first_target: int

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


def _cut(source: Ids, header: int, target: int, budget: int) -> tuple[Ids, int]:
    """What is left of the source, and the room for the target."""
    length, room = share_budget(len(source), target, budget)
    if not (header := min(header, len(source), budget - 1)):
        return source[:length], room
    length = max(length, header)
    return joined([source[: length - header], source[-header:]]), min(room, budget - length)


def _listed(ids: Ids) -> list[int]:
    return ids if isinstance(ids, list) else ids.tolist()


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
