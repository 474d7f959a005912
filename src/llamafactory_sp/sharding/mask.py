"""Which tokens of its path a token sees."""

from typing import NamedTuple


class Mask(NamedTuple):
    """By default, itself and all before it."""

    window: int | None = None
    """Only itself and the `window` - 1 before it."""
    period: int | None = None
    """Chunked attention: only those since the last position that is a multiple of this. Never with a window."""
    sees_whole_images: bool = False
    """An image's tokens also see its later ones."""
    window_spares_images: bool = False
    """With that: they see its earlier ones even beyond the window."""

    @property
    def reach(self) -> int | None:
        """How far back it may see, itself included."""
        return self.window or self.period


CAUSAL = Mask()
