"""What a GPU user needs of a run, as assertions on its trace."""

import json
from collections import Counter

import pytest

from llamafactory_sp.devices.hardware import CARDS, Cluster
from llamafactory_sp.tools.plan import job_of
from llamafactory_sp.training.estimate.memory import Memory
from llamafactory_sp.training.estimate.savers import as_run
from llamafactory_sp.training.options import parse_options
from tests.support.traced.runs import DEFAULTS, trace

PEAK_TOLERANCE = 0.05
# The head's chunks and these tiles are meant to grow in number. test_indexed_attention.py bounds its own.
_TILES_AND_CHUNKS = ("head/", "kernels/tiled.py", "indexed/", "zero/linear.py")  # ZeRO-3 multiplies for the head
# The first step also makes the optimizer's state, and shows ZeRO-3 what to prefetch from then on.
_AFTER_THE_FIRST_STEP = ("optim/", "utils/nvtx.py")


def trace_two_steps(folder, options, rows, ranks, *, self_checks=True):
    """Returns the options and their run. The second half of the rows should be about twice as large as the first."""
    dataset = folder / "rows.jsonl"
    dataset.write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = DEFAULTS | {"dataset": str(dataset), "cutoff_len": 2**17, "sequence_parallel_size": ranks} | options
    run = trace(options, ranks=ranks, self_checks=self_checks)
    assert len(run.steps) == 2
    return options, run


def assert_fit_for_a_gpu(run, *, may_wait=(), has_tiles=False):
    """`may_wait` names the files of a library that waits for the device by design."""
    assert "goes on without" not in run.log
    shorter, longer = run.steps
    in_float32 = [kernel for kernel in longer.kernels if kernel.is_float32]
    assert {kernel.kind for kernel in in_float32} <= {"product"}
    assert sum(kernel.compute_seconds for kernel in in_float32) < 0.01 * longer.roofline_seconds, in_float32[:9]
    waits = [wait for step in run.steps for wait in step.waits if wait.is_in_layer]
    assert [wait for wait in waits if not wait.place.startswith(may_wait)] == []
    if not has_tiles:
        before, after = _launches(shorter), _launches(longer)
        assert after.total() <= 1.05 * before.total(), (after - before).most_common(5)


def assert_peak_is_planned(options, run, ranks):
    """Compares the steps. The traced card does not see the libraries' workspaces, so the estimate leaves those out.

    Its experts are loaded evenly.
    """
    job = as_run(job_of(parse_options(options), Cluster(card=CARDS["h100"], ranks=ranks)))
    in_steps = [usage for name, usage in Memory(job.with_even_experts()).points if name != "the start"]
    planned = max(usage.total - usage.workspace for usage in in_steps)
    fullest = max(run.steps, key=lambda step: step.peak_bytes)
    assert planned == pytest.approx(fullest.peak_bytes, rel=PEAK_TOLERANCE), fullest.report()


def _launches(step):
    places = (kernel.place for kernel in step.kernels)
    left_out = _TILES_AND_CHUNKS + _AFTER_THE_FIRST_STEP
    return Counter(place for place in places if not place.startswith(left_out))
