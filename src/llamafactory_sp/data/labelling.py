"""From the turns of a dialogue to one sample: cut to the budget, and labelled."""

from itertools import takewhile

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.conversation import UnusableRow
from llamafactory_sp.data.samples import IGNORED, Labelled
from llamafactory_sp.data.templates.interface import Dialogue


def label_dialogue(dialogue: Dialogue, options: DataOptions) -> Labelled:
    """Turns are taken in order until the budget is spent; under `mask_history` the last comes first."""
    direction = -1 if options.mask_history else 1
    budget, kept = options.cutoff_len, []
    for place, (source, target) in enumerate(dialogue.turns[::direction]):
        if len(source) + len(target) > budget:
            source_length, target_length = share_budget(len(source), len(target), budget)
            source, target = source[:source_length], target[:target_length]
        budget -= len(source) + len(target)
        kept.append((source, target, place == 0 or not options.mask_history))
        if budget == 0:
            break

    input_ids: list[int] = []
    labels: list[int] = []
    for source, target, is_trained in kept[::direction]:
        input_ids += source + target
        labels += source if options.train_on_prompt else [IGNORED] * len(source)
        labels += target if is_trained else [IGNORED] * len(target)
    trailer = dialogue.trailer[:budget]
    uncut_length = sum(len(source) + len(target) for source, target in dialogue.turns) + len(trailer)
    return Labelled([*input_ids, *trailer], labels + [IGNORED] * len(trailer), uncut_length)


def label_pair(chosen: Dialogue, rejected: Dialogue, cutoff_len: int) -> Labelled:
    """The prompt is cut once, to fit beside the longer answer."""
    wholes = [[token for turn in side.turns for token in (*turn.source, *turn.target)] for side in (chosen, rejected)]
    # A model's own template may open the two answers differently, as when only one has a thought.
    prompts = (
        whole[: len(whole) - len(side.turns[-1].target)] for whole, side in zip(wholes, (chosen, rejected), strict=True)
    )
    prompt = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*prompts, strict=False))]
    answers = [whole[len(prompt) :] for whole in wholes]
    longer = max(map(len, answers))
    kept, room = len(prompt), longer
    if len(prompt) + longer > cutoff_len:
        kept, room = share_budget(len(prompt), longer, cutoff_len)
    input_ids = [token for answer in answers for token in prompt[:kept] + answer[:room]]
    labels = [label for answer in answers for label in [IGNORED] * kept + answer[:room]]
    if not (kept and room and all(answers)):
        raise UnusableRow("the prompt or one of the answers has no tokens")
    return Labelled(input_ids, labels, len(prompt) + longer, rejected_from=kept + len(answers[0][:room]))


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
