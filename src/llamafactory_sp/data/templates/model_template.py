"""Encoding conversations with the model's own chat template."""

from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

from transformers import PreTrainedTokenizerFast

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.conversations.conversation import Conversation, Exchange, UnusableRow
from llamafactory_sp.data.templates.framing import find_framing
from llamafactory_sp.data.templates.interface import Dialogue, Turn
from llamafactory_sp.data.templates.model_rendering import ModelRenderer
from llamafactory_sp.data.templates.text_encoder import Ids, Stretch, TextEncoder, joined
from llamafactory_sp.data.templates.vendor import ANSWER, USER, VendorTemplate


class _Pending(NamedTuple):
    """A rendered conversation that waits for the tokenizer."""

    stretches: list[Stretch]
    exchanges: list[Exchange]
    notes: set[str]


class ModelFormat:
    """A chat format that runs the model's own template, and tokenises its text as the model would get it."""

    def __init__(
        self, template: VendorTemplate, options: DataOptions, tokenizer: PreTrainedTokenizerFast, encoder: TextEncoder
    ) -> None:
        framing = find_framing(template, encoder.added)
        self._template = template
        self._encoder = encoder
        self._ends = framing.ends
        self._renderer = ModelRenderer(template, framing, options)
        self.syntax = template.syntax()
        encoder.guard(framing.ends)  # answers are found by these, whatever they look like
        starts_with_bos = tokenizer.bos_token and template.probe(USER, ANSWER).startswith(tokenizer.bos_token)
        self._prefix_length = 1 if starts_with_bos else 0
        self.stop_tokens = framing.stops
        self.forgets_thoughts_at = () if options.preserve_thinking else template.forgets_thoughts_at()
        # An end token that cannot stop generation is labelled as the one that does.
        ids = encoder.encode(framing.ends)
        self._end_labels = {ids[end][-1]: ids[framing.end][-1] for end in framing.ends if end not in framing.stops}

    def prints_date(self, conversation: Conversation) -> bool:
        return "strftime_now" in self._template.source

    def encode(self, conversations: Sequence[Conversation], day: date) -> list[Dialogue | UnusableRow]:
        self._template.day = day
        unique: dict[Stretch, Stretch] = {}  # conversations with one history hold, and tokenise, one copy of it
        outcomes: list[_Pending | UnusableRow] = []
        for conversation in conversations:
            try:
                sides, exchanges, notes = self._renderer.render(conversation)
            except UnusableRow as problem:
                outcomes.append(problem)
            else:
                stretches = [unique.setdefault(stretch, stretch) for stretch in self._stretches(sides)]
                outcomes.append(_Pending(stretches, exchanges, notes))
        ids = self._encoder.encode_stretches(unique)
        turn_of = {stretch: self._turn(*sides) for stretch, sides in ids.items() if len(sides) > 1}

        def dialogue(pending: _Pending) -> Dialogue:
            *of_exchanges, of_trailer = pending.stretches
            turns = []
            for stretch, (prompts, answer) in zip(of_exchanges, pending.exchanges, strict=True):
                may_train_source = all(prompt.is_trained for prompt in prompts)
                turns.append(turn_of[stretch]._replace(is_trained=answer.is_trained, may_train_source=may_train_source))
            (trailer,) = ids[of_trailer]
            return Dialogue(turns, trailer, notes=pending.notes, prefix_length=self._prefix_length)

        return [dialogue(outcome) if isinstance(outcome, _Pending) else outcome for outcome in outcomes]

    def _stretches(self, sides: list[str]) -> list[Stretch]:
        """Return a stretch for each exchange, and one for the trailer. No token spans the end token between two."""
        stretches = []
        end_token = ""
        for start in range(0, len(sides) - 1, 3):
            prompt, header, answer = sides[start : start + 3]
            stretches.append(Stretch(end_token, (prompt, header, answer)))
            end_token = max(filter(answer.endswith, self._ends), key=len)
        return [*stretches, Stretch(end_token, (sides[-1],))]

    def _turn(self, prompt: Ids, header: Ids, target: Ids) -> Turn:
        return Turn(joined([prompt, header]), target, header=len(header), end_label=self._end_labels.get(target[-1]))
