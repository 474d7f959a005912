"""Supervised fine-tuning on conversations."""

from llamafactory_sp.data.reading.layouts import Cells
from llamafactory_sp.data.reading.stage import Content
from llamafactory_sp.training.stages.distillation import DistillableStage


class Sft(DistillableStage):
    name = "sft"

    def read(self, cells: Cells) -> Content:
        return cells.tokens() or cells.without_pair().conversation()
