"""The base model's small files that transformers does not save again, such as its licence and tokenizer.model."""

from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME, cached_file

from llamafactory_sp.config.options import ModelOptions
from llamafactory_sp.models.loading.tokenizer import published_tokenizer

VOCABULARY_FILES = ("*.model", "*.model.v*", "*.tiktoken", "vocab.json", "vocab.txt", "merges.txt", "tekken.json")
"""These are other forms of the tokenizer. None of them can hold added tokens."""
_TEMPLATE_FILES = ("tekken.json", "chat_template.json")
"""Whoever reads one of these prompts the model as the base was prompted."""
_LEGAL_FILES = ("*LICEN[CS]E*", "*[Ll]icen[cs]e*", "NOTICE*", "Notice*", "COPYING*", "*POLICY*")
_SETTINGS_FILES = ("*processor_config.json", "audio_tokenizer_config.json", "configuration.json")
_WANTED = (*_LEGAL_FILES, *VOCABULARY_FILES, *_TEMPLATE_FILES, *_SETTINGS_FILES, "*.py")
"""Nothing else is copied. A local folder may also hold data, keys or an earlier run's results, and ours is shared."""
_UNWANTED = ("zero_to_fp32.py", ".*", "*/*")
_MAX_BYTES = 64 * 2**20
"""This is twice the size of the largest tokenizers. A larger file is someone's data."""


def read_companions(options: ModelOptions, tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    """Return the content of the files that are still true of a model that is saved with this tokenizer."""
    paths = [
        path
        for path in _folder_of(options).iterdir()
        if _matches(path, _WANTED) and not _matches(path, _UNWANTED) and path.is_file()
    ]
    stale: list[str] = []
    if any(_matches(path, VOCABULARY_FILES + _TEMPLATE_FILES) for path in paths):
        published = published_tokenizer(options)
        if len(tokenizer) != len(published):
            stale += VOCABULARY_FILES
        if tokenizer.chat_template != published.chat_template:
            stale += _TEMPLATE_FILES
    current = [path for path in paths if not _matches(path, tuple(stale))]
    return {path.name: path.read_bytes() for path in current if path.stat().st_size <= _MAX_BYTES}


def _folder_of(options: ModelOptions) -> Path:
    """Return the model's folder. For a model on the Hub, first download the wanted files into the cache."""
    name = options.model_name_or_path
    if Path(name).is_dir():
        return Path(name)
    config = cached_file(
        name, CONFIG_NAME, revision=options.model_revision, cache_dir=options.cache_dir, local_files_only=True
    )
    snapshot = Path(str(config)).parent
    with suppress(OSError):  # offline, the cache's files are all there is
        snapshot_download(
            name,
            revision=snapshot.name,
            cache_dir=options.cache_dir,
            allow_patterns=list(_WANTED),
            ignore_patterns=list(_UNWANTED),
        )
    return snapshot


def _matches(path: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(path.name, pattern) for pattern in patterns)
