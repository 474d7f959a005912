"""The tokenizer, rows and options with which every named template is recorded, and then tested."""

import hashlib
import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

CASES = {
    "plain": {},
    "cut": {"cutoff_len": 150},
    "train_on_prompt": {"train_on_prompt": True},
    "mask_history": {"mask_history": True},
    "mask_history_cut": {"mask_history": True, "cutoff_len": 150},
    "preserve_thinking": {"mask_history": True, "preserve_thinking": True},
    "no_thinking": {"enable_thinking": False},
    "mixed_thinking": {"enable_thinking": None},
    "tool_format": {"tool_format": "qwen", "default_system": "Be kind."},
    "dpo": {"stage": "dpo"},
    "dpo_cut": {"stage": "dpo", "cutoff_len": 60, "enable_thinking": False, "preserve_thinking": True},
}
_PORT = {"type": "string", "description": "Its name.", "enum": ["Oban", "Cádiz"]}
_DAYS = {"type": "array", "items": {"type": "integer"}}
_TIDE = {"type": "object", "properties": {"port": _PORT, "days": _DAYS}, "required": ["port"]}
_TOOLS = [
    {"name": "tide", "description": "The height of the tide.", "parameters": _TIDE},
    {"name": "now", "description": "The time.", "parameters": {"type": "object", "properties": {}}},
]
_CALLS = [{"name": "tide", "arguments": {"port": "Cádiz", "days": [1, 2]}}, {"name": "now", "arguments": {}}]


def marking_tokenizer():
    """A base model's. It marks the start of each text that it is given, so a piece cut elsewhere shows."""
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    backend.normalizer = normalizers.Prepend("^")
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def rows_for(case, markers):
    """In sharegpt's layout, with thoughts between the markers."""
    thought, bare = "Add.".join(markers), json.dumps(_TOOLS)
    wrapped = json.dumps([{"type": "function", "function": tool} for tool in _TOOLS])
    one, two = (json.dumps(calls, ensure_ascii=False) for calls in (_CALLS[0], _CALLS))
    if CASES[case].get("stage") == "dpo":
        answers = [("4", "It is 5."), (thought + "4", "Guess.".join(markers) + "4"), ("4", thought + "5")]
        return [
            _row("2+2?" * number, *[thought + "4", "Sure?"] * (number - 1), system="Be brief." * (number % 2))
            | {"chosen": {"from": "gpt", "value": chosen}, "rejected": {"from": "gpt", "value": rejected}}
            for number, (chosen, rejected) in enumerate(answers, 1)
        ]
    calling = ("human", "function_call", "observation", "gpt")
    return [
        _row("Hello.", "Hi."),
        _row(" Name a knot.\n", "\nThe bowline. ", "Ещё?", "Прямой.", system="Be brief."),
        _row("2+2?", thought + "4", "Sure?", "Yes.", "3*3?", "Times.".join(markers) + "9"),
        _row("Tide?", one, "2.0", "2 m.", roles=calling, tools=bare),
        _row("Tide?", thought + two, "2.0 at noon", thought + "2 m.", roles=calling, system="Be brief.", tools=bare),
        _row("Tide?", thought + one, '{"height": 2.0}', "2 m.", roles=calling, tools=wrapped),
    ]


def digest(samples):
    """Of pairs of token ids and labels."""
    return hashlib.sha256(json.dumps(samples).encode()).hexdigest()[:10]


def _row(*texts, roles=("human", "gpt") * 3, system="", tools=""):
    turns = [{"from": role, "value": text} for role, text in zip(roles, texts, strict=False)]
    return {"conversations": turns, "system": system, "tools": tools}
