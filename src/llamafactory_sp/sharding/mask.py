"""An attention mask as a rule on positions. The mask itself, which would be length x length, is never built."""

from typing import NamedTuple


class Mask(NamedTuple):
    """Says which tokens of its path a token attends to. By default, those are itself and all before it."""

    window: int | None = None
    """Under a sliding window, a token sees only itself and the `window` - 1 tokens before it."""
    period: int | None = None
    """Under chunked attention, a token sees back to the last multiple of this. It never comes with a window."""
    sees_whole_images: bool = False
    """Whether an image's tokens also see the later tokens of that image."""
    window_spares_images: bool = False
    """Whether, with `sees_whole_images`, they also see the image's earlier tokens that lie beyond the window."""

    @property
    def reach(self) -> int | None:
        """The most tokens that a token sees looking back, itself included, or None if there is no limit."""
        return self.window or self.period


CAUSAL = Mask()
