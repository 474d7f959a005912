"""Keeping stock transformers on plain torch where its result must be exact."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers.integrations import hub_kernels

from llamafactory_sp.models.internals import patched


@contextmanager
def stock_without_libraries() -> Iterator[None]:
    """Make stock recurrent layers ignore flash-linear-attention and mamba-ssm, which multiply float32 in TF32.

    transformers uses them for all CUDA tensors once they are installed. It has no switch but its check for an export.
    """
    with patched(hub_kernels, "is_torchdynamo_exporting", lambda: True):
        yield
