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
    """If not, it takes plain text, which has no template and is packed by default."""
    takes_pairs = False
    """Preference pairs, of which only the last answers are trained."""

    @abstractmethod
    def read(self, cells: Cells) -> Content: ...

    def packs(self, options: DataOptions) -> bool:
        is_implied = options.neat_packing or options.group_by_prefix
        return is_implied or (not self.takes_chats if options.packing is None else options.packing)

    def joins_texts(self, options: DataOptions) -> bool:
        """The texts then stay whole until they are mixed, and are cut into blocks afterwards."""
        return not self.takes_chats and self.packs(options)
