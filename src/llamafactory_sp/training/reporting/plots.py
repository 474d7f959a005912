"""Loss curves, as pictures and as one line of text."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

_BARS = "▁▂▃▄▅▆▇█"


def series(history: Sequence[dict[str, float]], name: str) -> dict[int, float]:
    return {int(entry["step"]): entry[name] for entry in history if name in entry}


def save_plots(history: Sequence[dict[str, float]], charted: Iterable[str], folder: Path) -> list[Path]:
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen
    from matplotlib.ticker import MaxNLocator

    paths = []
    for name in ("loss", "eval_loss", *charted):
        if not (values := series(history, name)):
            continue
        figure = Figure(layout="constrained")
        axes = figure.subplots()
        if name != "eval_loss":
            axes.plot(list(values), list(values.values()), color="C0", alpha=0.35, label="raw")
            smoothed = pd.Series(values).ewm(alpha=len(values) ** -0.5).mean()
            axes.plot(list(values), smoothed, color="C0", label="smoothed")
            axes.legend()
        else:
            axes.plot(list(values), list(values.values()), marker="o")
        axes.set(xlabel="step", ylabel=name.replace("_", " "))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        paths.append(folder / f"training_{name.replace('/', '_')}.png")
        figure.savefig(paths[-1], dpi=100)
    return paths


def sparkline(values: Sequence[float], width: int = 60) -> str:
    means = np.array([part.mean() for part in np.array_split(np.nan_to_num(values), min(len(values), width))])
    heights = (means - means.min()) / (np.ptp(means) or 1) * (len(_BARS) - 1)
    return "".join(_BARS[round(height)] for height in heights)
