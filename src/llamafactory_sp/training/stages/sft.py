"""Supervised fine-tuning on conversations."""

from llamafactory_sp.data.reading.layouts import Cells
from llamafactory_sp.data.reading.stage import Content
from llamafactory_sp.training.stages.stage import Stage


class Sft(Stage):
    name = "sft"

    def read(self, cells: Cells) -> Content:
        return cells.tokens() or cells.without_pair().conversation()
