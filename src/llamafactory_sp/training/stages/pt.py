"""Pre-training on plain text."""

from llamafactory_sp.data.reading.layouts import Cells
from llamafactory_sp.data.reading.stage import Content
from llamafactory_sp.training.stages.distillation import DistillableStage


class Pretraining(DistillableStage):
    name = "pt"
    takes_chats = False
    refused_options = (
        "train_on_prompt",
        "mask_history",
        "split_turns",
        "group_by_prefix",
        "default_system",
        "tool_format",
        "preserve_thinking",
    )

    def read(self, cells: Cells) -> Content:
        return cells.tokens() or cells.without_pair().text()
