"""A traced H100: a double for the card that we lack, on which whole runs take the CUDA branches.

Its tensors have shapes but no values. It counts every operation, byte and wait, and computes nothing:

    from tests.support.traced import save_model, text_rows, trace

    folder = save_model(tmp_path, "qwen3")  # two layers at real widths, without weights
    options = {"model_name_or_path": folder, "finetuning_type": "lora", "sequence_parallel_size": 2}
    run = trace(options, text_rows([32768, 32768]), ranks=2)  # one row a step
    print(run.steps[-1].report())

`on_the_card` runs any other function there. It sees one rank. It does not see values, the experts' routing, races
between streams, the libraries' workspaces or fragmentation.
"""

from tests.support.traced.ledger import Step
from tests.support.traced.runs import Run, trace
from tests.support.traced.server import on_the_card
from tests.support.traced.shapes import image_rows, save_model, text_rows

__all__ = ["Run", "Step", "image_rows", "on_the_card", "save_model", "text_rows", "trace"]
