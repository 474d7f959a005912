"""The benchmark that sets our traced step beside TRL's."""

from dataclasses import replace
from importlib.util import find_spec

import pytest

from benchmarks.roofline.__main__ import PAGE, compare, write_row
from benchmarks.roofline.cases import CASES
from benchmarks.roofline.comparison import FLOOR, OURS, PEERS, PLAIN_TRL, Comparison
from benchmarks.roofline.samples import make_samples
from benchmarks.roofline.trainers import trace_trl
from tests.support.traced.ledger import Kernel, Step
from tests.support.traced.server import TraceFailed

needs_liger = pytest.mark.skipif(not find_spec("liger_kernel"), reason="Liger is for Linux")


def on_two_layers(name, **changes):
    case = CASES[name]
    return replace(case, model=case.model.cut_to(2), **changes)


def step_taking(seconds, *, products=7e14, optimizer_bytes=2.8e9, peak_gib=70):
    kernels = [Kernel("mm", "", "product", 0, products), Kernel("_fused_adamw_", "", "memory", optimizer_bytes)]
    rest = seconds - sum(kernel.seconds for kernel in kernels)
    return Step([*kernels, Kernel("add", "", "memory", rest * 2.8e12)], peak_bytes=peak_gib * 2**30)


def comparison_with(steps):
    """Unless `steps` say otherwise, ours takes 2 s, each peer 4 s and the floor 1 s, and the target is 1.7x."""
    floor = Step([Kernel("floor", "", "product", 0, 7e14)])
    usual = {OURS: step_taking(2)} | dict.fromkeys(PEERS, step_taking(4)) | {FLOOR: floor}
    return Comparison(CASES["qwen3-lora"], usual | steps)


@pytest.mark.parametrize(
    ("steps", "complaint"),
    [
        ({PLAIN_TRL: step_taking(3.38)}, "1.690x the speed of TRL, and need 1.7x"),
        ({"TRL + Liger": step_taking(1.9)}, "0.950x the speed of TRL + Liger, and need 1.0x"),
        ({OURS: step_taking(2, peak_gib=78)}, "does not fit"),
        ({PLAIN_TRL: step_taking(4, products=6e14)}, "TRL is under the floor in its products"),
        ({PLAIN_TRL: step_taking(4, optimizer_bytes=3e9)}, "TRL does not train the same weights"),
    ],
)
def test_a_missed_target_or_unequal_work_is_reported(steps, complaint):
    comparison = comparison_with(steps)
    (found,) = comparison.misses() + comparison.flaws()
    assert complaint in found


def test_the_table_gives_the_ratios_and_marks_a_peak_that_does_not_fit():
    plain = replace(step_taking(4, peak_gib=90), exposed_seconds=1)
    lines = comparison_with({PLAIN_TRL: plain}).markdown().splitlines()
    assert "| Against TRL | **2.000x** | 1.000x | 1.000x | 1.000x | 4.000x |" in lines
    assert "| With the transfers not hidden | 2.500x | 1.000x | 1.250x | 1.250x | 5.000x |" in lines
    assert "| Peak, GiB | 70.0 | 90.0 (does not fit) | 70.0 | 70.0 |  |" in lines


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_each_case_rewrites_its_own_row_on_the_page(case, tmp_path):
    page = tmp_path / "performance.md"
    page.write_text(PAGE.read_text())
    comparison = comparison_with({"TRL + Liger": step_taking(3), PLAIN_TRL: step_taking(4, peak_gib=30)})
    write_row(page, comparison._replace(case=case))
    pairs = zip(PAGE.read_text().splitlines(), page.read_text().splitlines(), strict=True)
    changed = [after for before, after in pairs if before != after]
    assert changed == [f"| {case.title} | 2.00 | 1.00 | 2.00x | 1.50x | 70.0 | 30.0 |"]


@pytest.mark.sweep
@needs_liger
def test_the_floor_and_trls_work_are_those_worked_out_by_hand():
    comparison = compare(on_two_layers("qwen3-full"))
    tokens = 131072
    layer_weights = 2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 12288
    products = 6 * tokens * (2 * layer_weights + 151936 * 4096) / 8
    one_attention_product = 2 * (tokens**2 / 2) * 4096 / 8
    assert comparison.steps[FLOOR].flops("product") == pytest.approx(products, rel=1e-4)
    assert comparison.steps[FLOOR].flops("cudnn") == pytest.approx(2 * 7 * one_attention_product)
    # Plain checkpointing runs attention's two forward products again.
    assert comparison.steps[PLAIN_TRL].flops("cudnn") == pytest.approx(2 * 9 * one_attention_product)
    assert comparison.flaws() == []


@pytest.mark.sweep
@needs_liger
@pytest.mark.parametrize("name", ["gemma4-lora", "qwen2.5-vl-lora", "qwen3.5-full", "qwen3-moe-lora"])
def test_every_model_runs_on_two_layers_and_we_are_ahead(name):
    comparison = compare(on_two_layers(name, tokens=8192, images=min(CASES[name].images, 1)))
    assert comparison.flaws() + comparison.misses() == []
    assert comparison.speed(OURS, against=FLOOR) < 1
    assert comparison.speed("TRL + Liger") > 1


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("gemma4-full", "does not support context parallelism"),
        ("qwen3.5-full", "does not support context parallelism"),
        ("qwen2.5-vl-full", "Load balancing requires"),
    ],
)
def test_trls_context_parallelism_cannot_run_the_cases_that_go_without_it(name, error, tmp_path):
    case = on_two_layers(name, ranks=8, sequence_parallel_size=8, images=min(CASES[name].images, 2), tokens=4096)
    folder = case.model.save(tmp_path)
    with pytest.raises(TraceFailed, match=error):
        trace_trl(case, folder, make_samples(case, folder, steps=2).rows)
