"""Loss curves, as pictures and as one line of text."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from transformers import TrainerState

from llamafactory_sp.training.reporting.positions import Bucket, by_step

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BARS = "▁▂▃▄▅▆▇█"


def series(history: Sequence[dict[str, float]], name: str) -> dict[int, float]:
    return {int(entry["step"]): entry[name] for entry in history if name in entry}


def save_plots(state: TrainerState, step: int, charted: Iterable[str], folder: Path) -> list[Path]:
    """`step` is that of the saved weights."""
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    logged = dict.fromkeys(name for entry in state.log_history for name in entry)
    evaluated = [name for name in logged if name.startswith("eval_") and name.endswith(("_loss", "_accuracy"))]
    drawings = {
        name: partial(_draw_by_step, name, values)
        for name in ("loss", *evaluated, *charted)
        if (values := series(state.log_history, name))
    }
    if positions := by_step(state):
        shown = dict.fromkeys((next(iter(positions)), str(step)))
        drawings["eval_loss_by_position"] = partial(
            _draw_by_position, {one: positions[one] for one in shown if one in positions}
        )
    paths = []
    for name, draw in drawings.items():
        figure = Figure(layout="constrained")
        draw(figure.subplots())
        paths.append(folder / f"training_{name.replace('/', '_')}.png")
        figure.savefig(paths[-1], dpi=100)
    return paths


def _draw_by_step(name: str, values: dict[int, float], axes: "Axes") -> None:
    if name.startswith("eval_"):
        axes.plot(list(values), list(values.values()), marker="o")
    else:
        axes.plot(list(values), list(values.values()), color="C0", alpha=0.35, label="raw")
        smoothed = pd.Series(values).ewm(alpha=len(values) ** -0.5).mean()
        axes.plot(list(values), smoothed, color="C0", label="smoothed")
        axes.legend()
    axes.set(xlabel="step", ylabel=name.replace("_", " "))
    axes.locator_params("x", integer=True)


def _draw_by_position(evaluations: dict[str, list[Bucket]], axes: "Axes") -> None:
    for step, buckets in evaluations.items():
        axes.plot([one["stop"] for one in buckets], [one["loss"] for one in buckets], marker="o", label=f"step {step}")
    stops = sorted({one["stop"] for buckets in evaluations.values() for one in buckets})
    axes.set(xscale="log", xlabel="position in the sample, up to", ylabel="eval loss")
    axes.set_xticks(stops, [f"{stop // 1024}k" if stop >= 1024 else str(stop) for stop in stops])
    axes.minorticks_off()
    axes.legend()


def sparkline(values: Sequence[float], width: int = 60) -> str:
    means = np.array([part.mean() for part in np.array_split(np.nan_to_num(values), min(len(values), width))])
    heights = (means - means.min()) / (np.ptp(means) or 1) * (len(_BARS) - 1)
    return "".join(_BARS[round(height)] for height in heights)
