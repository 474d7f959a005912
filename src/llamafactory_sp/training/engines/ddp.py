"""DDP, or one process on its own."""

from pathlib import Path

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel

from llamafactory_sp.training.engines.engine import Engine


class Ddp(Engine):
    name = "DDP"

    def load_skipped_weights(self, model: nn.Module, checkpoint: Path) -> None:
        """transformers saves some families under their original weight names, and the Trainer skips those."""
        names = set()
        for path in checkpoint.glob("model*.safetensors"):
            with safe_open(path, "pt") as file:
                names |= set(file.keys())
        if isinstance(model, PreTrainedModel) and not names <= model.state_dict().keys():
            model.load_state_dict(type(model).from_pretrained(checkpoint, dtype=torch.float32).state_dict())
