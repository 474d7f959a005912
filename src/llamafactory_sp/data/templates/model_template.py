"""Encoding conversations with the model's own chat template."""

from collections.abc import Sequence
from datetime import date

from transformers import PreTrainedTokenizerFast

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.conversations.conversation import Conversation, UnusableRow
from llamafactory_sp.data.templates.interface import Dialogue, Turn
from llamafactory_sp.data.templates.model_rendering import ModelRenderer
from llamafactory_sp.data.templates.text_encoder import Ids, Stretch, TextEncoder, joined
from llamafactory_sp.data.templates.vendor import ANSWER, USER, Framing, VendorTemplate


class ModelFormat:
    def __init__(
        self, template: VendorTemplate, options: DataOptions, tokenizer: PreTrainedTokenizerFast, encoder: TextEncoder
    ) -> None:
        framing = Framing(template, encoder.added)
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
        ids = encoder.encode(framing.ends)
        self._end_labels = {ids[end][-1]: ids[framing.end][-1] for end in framing.ends if end not in framing.stops}

    def prints_date(self, conversation: Conversation) -> bool:
        return "strftime_now" in self._template.source

    def encode(self, conversations: Sequence[Conversation], day: date) -> list[Dialogue | UnusableRow]:
        self._template.day = day
        unique: dict[Stretch, Stretch] = {}  # conversations with one history hold, and tokenise, one copy of it
        rendered: list[tuple[list[Stretch], list[tuple[bool, bool]], set[str]] | UnusableRow] = []
        for conversation in conversations:
            try:
                sides, exchanges, notes = self._renderer.render(conversation)
            except UnusableRow as problem:
                rendered.append(problem)
                continue
            flags = [(answer.is_trained, all(one.is_trained for one in prompts)) for prompts, answer in exchanges]
            rendered.append(([unique.setdefault(one, one) for one in self._stretches(sides)], flags, notes))
        ids = self._encoder.encode_stretches(unique)
        turns = {stretch: self._turn(*parts) for stretch, parts in ids.items() if len(parts) > 1}

        def dialogue(stretches: list[Stretch], flags: list[tuple[bool, bool]], notes: set[str]) -> Dialogue:
            flagged = [
                turns[stretch]._replace(is_trained=is_trained, may_train_source=may_train_source)
                for stretch, (is_trained, may_train_source) in zip(stretches, flags, strict=False)
            ]
            return Dialogue(flagged, ids[stretches[-1]][0], notes=notes, prefix_length=self._prefix_length)

        return [dialogue(*one) if isinstance(one, tuple) else one for one in rendered]

    def _stretches(self, sides: list[str]) -> list[Stretch]:
        """One for each exchange, and the trailer. No token spans the end token between two."""
        ends = ["", *(max(filter(answer.endswith, self._ends), key=len) for answer in sides[2::3])]
        return [Stretch(end, tuple(sides[3 * number : 3 * number + 3])) for number, end in enumerate(ends)]

    def _turn(self, prompt: Ids, header: Ids, target: Ids) -> Turn:
        return Turn(joined([prompt, header]), target, header=len(header), end_label=self._end_labels.get(target[-1]))
