"""DDP, or one process on its own."""

from llamafactory_sp.training.engines.engine import Engine


class Ddp(Engine):
    name = "DDP"
