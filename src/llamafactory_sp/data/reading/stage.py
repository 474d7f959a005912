"""The part of a stage that decides what rows must hold, and how they become samples."""

from abc import ABC, abstractmethod

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.conversations.conversation import Conversation, Pair
from llamafactory_sp.data.reading.layouts import Cells, TokenRow

Content = Conversation | Pair | TokenRow | str


class DataStage(ABC):
    name: str
    """The value of the `stage` option."""
    takes_chats = True
    """Whether rows are conversations. If not, they are plain text, which has no template."""
    takes_pairs = False
    """Whether rows are preference pairs, of which only the last answers are trained."""

    @abstractmethod
    def read(self, cells: Cells) -> Content: ...

    def packs(self, options: DataOptions) -> bool:
        """Return whether samples are packed. By default plain text is, and conversations are not."""
        if options.neat_packing or options.group_by_prefix:
            return True
        if options.packing is None:
            return not self.takes_chats
        return options.packing

    def joins_texts(self, options: DataOptions) -> bool:
        """Return whether texts stay whole until they are mixed, and are then joined and cut into blocks."""
        return not self.takes_chats and self.packs(options)
