"""Prints the profile of a traced run's last step.

python -m tests.support.traced qwen3 --layers 36 --tokens 131072 --ranks 8 finetuning_type=full fsdp=true
"""

import argparse
import tempfile

import yaml

from tests.support.traced import image_rows, save_model, text_rows, trace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model_type")
parser.add_argument("options", nargs="*", help="name=value, as for `train`")
parser.add_argument("--layers", type=int)
parser.add_argument("--tokens", type=int, default=32768)
parser.add_argument("--ranks", type=int, default=1, help="which form one group, unless an option says otherwise")
parser.add_argument("--steps", type=int, default=2)
parser.add_argument("--images", type=int, default=0, help="of 756 x 756 pixels, before the tokens")
parser.add_argument("--top", type=int, default=12, help="lines in each list")
parser.add_argument("--log", action="store_true", help="print the run's log too")
flags = parser.parse_intermixed_args()

with tempfile.TemporaryDirectory() as folder:
    depth = {"num_hidden_layers": flags.layers} if flags.layers else {}
    options = {"model_name_or_path": save_model(folder, flags.model_type, **depth), "max_steps": flags.steps}
    options["sequence_parallel_size"] = flags.ranks
    rows = text_rows([flags.tokens] * flags.steps)
    if flags.images:
        options |= {"template": None, "cutoff_len": 2**20}
        rows = image_rows(folder, [(756, flags.images, flags.tokens)] * flags.steps)
    options |= {name: yaml.safe_load(value) for name, value in (one.split("=", 1) for one in flags.options)}
    run = trace(options, rows, ranks=flags.ranks, timeout=1800)
print(run.log if flags.log else "", run.steps[-1].report(flags.top), sep="")
