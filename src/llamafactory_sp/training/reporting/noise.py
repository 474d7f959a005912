"""Keeping out of a run's output what libraries say to their own callers, and what the user cannot act on."""

import logging
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from transformers.utils.logging import set_tqdm_hook

_LOGGED = {
    "transformers.training_args": "prefer `fsdp_config",  # our checkpointing keeps the attention results
    "transformers.trainer_utils": "The tokenizer has new PAD/BOS/EOS tokens",  # the template's, as asked for
    "transformers.modeling_utils": "will be initialized from a multivariate normal",  # new tokens' embeddings
    "accelerate.accelerator": "Gradient accumulation steps mismatch",  # the loop tells accelerate 1 on purpose
    # A list that the user never wrote, and what DeepSpeed says when accelerate imports it in any run on the CPU.
    "DeepSpeed": "keep_in_fp32_modules|Setting accelerator to CPU",
}
_WARNED = (
    r"`torch\.distributed\.\w+` is deprecated",  # at each of DeepSpeed's collectives
    r"barrier\(\): using the device under current context",  # which is the rank's own
    "Triton is not supported on current platform",  # flash-linear-attention, when a run on the CPU imports it
)


@contextmanager
def quiet_libraries(*, shows_bars: bool) -> Iterator[None]:
    def transient_bar(make: Callable[..., object], args: tuple[object, ...], settings: dict[str, object]) -> object:
        """Make one of transformers' bars, such that it shows on a terminal alone and leaves no line behind."""
        is_hidden = settings.get("disable") or not shows_bars
        return make(*args, **settings | {"leave": False, "disable": True if is_hidden else None})

    with warnings.catch_warnings(), ExitStack() as stack:
        previous_hook = set_tqdm_hook(transient_bar)
        stack.callback(set_tqdm_hook, previous_hook)
        for pattern in _WARNED:
            warnings.filterwarnings("ignore", pattern)
        for logger in map(logging.getLogger, _LOGGED):
            logger.addFilter(_is_wanted)
            stack.callback(logger.removeFilter, _is_wanted)
        yield


def _is_wanted(record: logging.LogRecord) -> bool:
    return not re.search(_LOGGED[record.name], record.getMessage())
