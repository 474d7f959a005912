"""How a step with indexed attention grows with the length, for one layer of DeepSeek-V3.2 on the traced card."""

from importlib.util import find_spec

import pytest

from tests.support.traced import save_model, text_rows, trace

pytestmark = [pytest.mark.sweep, pytest.mark.skipif(not find_spec("triton"), reason="this torch has no Triton")]

RANKS = 8
LENGTHS = [2**16, 2**18]
PICKS = 2048


def test_only_the_indexers_scores_are_quadratic_and_nothing_that_is_held(tmp_path):
    model = save_model(tmp_path, "deepseek_v32", num_hidden_layers=1)
    options = {"model_name_or_path": model, "finetuning_type": "lora", "sequence_parallel_size": RANKS}
    steps = trace(options | {"tiled_mlp": False}, text_rows(LENGTHS), ranks=RANKS, self_checks=False).steps
    for length, step in zip(LENGTHS, steps, strict=True):
        # 128 heads meet each pick's 576 values as a key and its 512 as a value. The forward pass is recomputed.
        one_column = 2 * (length // RANKS) * PICKS * 128
        assert step.flops("sparse forward") == 2 * one_column * (576 + 512)
        assert step.flops("sparse backward") == one_column * (4 * 576 + 3 * 512)
        assert step.flops("cudnn", "flash", "efficient") == 0
        # The indexer's 64 heads of 128 score each earlier token, and are not recomputed.
        assert step.flops("index scores") == pytest.approx(2 * length**2 / 2 / RANKS * 64 * 128, rel=0.02)

    shorter, longer = steps
    growth = LENGTHS[1] / LENGTHS[0]
    assert longer.flops("product") <= 1.001 * growth * shorter.flops("product")
    assert traffic_outside_picking(longer) <= 1.001 * growth * traffic_outside_picking(shorter)
    # One byte for each of this rank's queries and each key would be 8 GiB, and add half to the longer step.
    assert bytes_beyond_weights(longer) <= growth * bytes_beyond_weights(shorter), longer.report()

    for step in steps:  # the tiles are so large that the host keeps ahead of the card
        ours = [kernel for kernel in step.kernels if kernel.place.startswith("indexed/")]
        assert sum(kernel.seconds for kernel in ours) / len(ours) > 200e-6


def traffic_outside_picking(step):
    others = [kernel for kernel in step.kernels if kernel.kind != "index scores"]
    return sum(kernel.bytes for kernel in others if not kernel.place.startswith("indexed/picking"))


def bytes_beyond_weights(step):
    return sum(held for place, held in step.held_at_peak.items() if not place.startswith(("engines/", "optim/")))
