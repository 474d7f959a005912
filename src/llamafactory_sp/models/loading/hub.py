"""What the loaders of a config, a tokenizer and weights have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safetensors import SafetensorError

from llamafactory_sp.config.options import ModelOptions
from llamafactory_sp.errors import UserError, first_line


def hub_settings(options: ModelOptions) -> dict[str, Any]:
    """Return the arguments that every `from_pretrained` call for this model takes."""
    return {
        "revision": options.model_revision,
        "cache_dir": options.cache_dir,
        "trust_remote_code": options.trust_remote_code,
    }


@contextmanager
def explaining_failure(part: str, options: ModelOptions) -> Iterator[None]:
    """Turn a failure to load this part of the model into an error that says what to check."""
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(
            f"The {part} of {options.model_name_or_path} could not be loaded: {first_line(error)}\n"
            "Check model_name_or_path, model_revision and trust_remote_code, and your access to the model."
        ) from None
