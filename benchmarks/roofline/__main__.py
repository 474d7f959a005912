"""Traces our step and TRL's on the traced H100, prints their tables, and fails if we miss a target."""

import argparse
import hashlib
import pickle
import re
import sys
import tempfile
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.roofline.cases import CASES
from benchmarks.roofline.comparison import FLOOR, OURS, PEERS, Comparison
from benchmarks.roofline.floor import floor_step
from benchmarks.roofline.samples import make_samples
from benchmarks.roofline.trainers import OUR_STEPS, trace_ours, trace_trl

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"


def main(arguments=None):
    """Return the exit status."""
    flags = _parse(arguments)
    warnings.filterwarnings("ignore", "Triton is not supported")  # outside the card, where no kernel runs
    failures = []
    for name in flags.cases:
        case = CASES[name]
        if flags.layers:
            case = replace(case, model=case.model.cut_to(flags.layers))
        comparison = compare(case, flags.cache)
        print(comparison.markdown(), end="\n\n", flush=True)
        if flags.profile:
            for heading, step in comparison.steps.items():
                if heading != FLOOR:
                    print(f"{heading}: {step.report(flags.profile)}", end="\n\n", flush=True)
        if flags.write:
            write_row(PAGE, comparison)
        failures += comparison.flaws()
        if not flags.layers:
            failures += comparison.misses()
    if flags.layers:
        print("The targets are for the real depth, and were not checked.")
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


def compare(case, cache_folder=None):
    with tempfile.TemporaryDirectory() as scratch:
        folder = case.model.save(scratch)
        samples = make_samples(case, folder, OUR_STEPS)
        steps = {OURS: trace_ours(case, folder, samples.rows)}
        for heading, settings in PEERS.items():
            trace = partial(trace_trl, case, folder, samples.rows, **settings)
            key = (replace(case, target=0, note=""), settings)
            steps[heading] = _cached(trace, key, cache_folder) if cache_folder else trace()
        steps[FLOOR] = floor_step(case, folder, samples.labelled_tokens)
    return Comparison(case, steps)


def write_row(page, comparison):
    """Replace the row of the page's table that starts with the case's title."""
    start = f"| {comparison.case.title} |"
    pattern = re.compile(f"^{re.escape(start)}.*$", re.MULTILINE)
    text, count = pattern.subn(lambda _: comparison.summary_row(), page.read_text())
    if not count:
        sys.exit(f"{page} has no place for this case. Add a row that starts with: {start}")
    page.write_text(text)


def _cached(trace, key, folder):
    path = folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.pickle"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(trace()))
    return pickle.loads(path.read_bytes())


def _parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.roofline", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of {', '.join(CASES)}")
    parser.add_argument("--layers", type=int, help="cut the models to this depth, and check no target")
    parser.add_argument("--profile", type=int, metavar="LINES", help="also list where each step's time and memory go")
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="keep TRL's traces here, and use those it holds")
    parser.add_argument("--write", action="store_true", help="update the table in docs/performance.md")
    flags = parser.parse_args(arguments)
    unknown = [name for name in flags.cases if name not in CASES]
    if unknown:
        parser.error(f"There is no case {unknown[0]}. Choose among {', '.join(CASES)}.")
    if flags.layers is not None and flags.layers < 2:
        parser.error(f"--layers {flags.layers} leaves out a kind of layer. Use 2 or more.")
    if flags.write and flags.layers:
        parser.error("The page gives models at their real depth. Drop --layers or --write.")
    flags.cases = flags.cases or list(CASES)
    return flags


if __name__ == "__main__":
    sys.exit(main())
