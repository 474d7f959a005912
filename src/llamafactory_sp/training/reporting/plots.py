"""Loss curves, as pictures and as one line of text."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from transformers import TrainerState

from llamafactory_sp.config.validation import DISTILLATION_FIGURES
from llamafactory_sp.training.reporting.positions import Bucket, by_step

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BARS = "▁▂▃▄▅▆▇█"
_FEWEST_POINTS_TO_SMOOTH = 40


def series(history: Sequence[dict[str, float]], name: str) -> dict[int, float]:
    """Return a logged figure by step."""
    return {int(entry["step"]): entry[name] for entry in history if name in entry}


def save_plots(state: TrainerState, step: int, charted: Iterable[str], folder: Path) -> list[Path]:
    """Draw the losses, the accuracies and the `charted` figures. `step` is that of the saved weights."""
    paths = []
    for name in ("loss", *_evaluated_names(state), *charted):
        values = series(state.log_history, name)
        if values:
            figure = _new_figure()
            _draw_by_step(name, values, figure.subplots())
            paths.append(_save(figure, name, folder))

    positions = by_step(state)
    if positions:
        first_step = next(iter(positions))
        shown = {key: positions[key] for key in (first_step, str(step)) if key in positions}
        figure = _new_figure()
        _draw_by_position(shown, figure.subplots())
        paths.append(_save(figure, "eval_loss_by_position", folder))
    return paths


def _evaluated_names(state: TrainerState) -> list[str]:
    names = []
    for entry in state.log_history:
        for name in entry:
            if (
                name.startswith("eval_")
                and name.endswith(("_loss", "_accuracy", *DISTILLATION_FIGURES))
                and name not in names
            ):
                names.append(name)
    return names


def _new_figure() -> "Figure":
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    return Figure(figsize=(8, 4.5), layout="constrained")


def _save(figure: "Figure", name: str, folder: Path) -> Path:
    path = folder / f"training_{name.replace('/', '_')}.png"
    figure.savefig(path, dpi=100)
    return path


def _draw_by_step(name: str, values: dict[int, float], axes: "Axes") -> None:
    steps = list(values)
    is_evaluation = name.startswith("eval_")
    if is_evaluation or len(values) < _FEWEST_POINTS_TO_SMOOTH:
        axes.plot(steps, list(values.values()), marker="o", markersize=4)
    else:
        axes.plot(steps, list(values.values()), linewidth=1, label="as logged")
        axes.plot(steps, moving_mean(list(values.values())), linewidth=1.5, label="moving mean")
        axes.legend()

    if name == "rewards/accuracies":
        subject = "share of pairs ranked correctly"
    else:
        subject = name.removeprefix("eval_").replace("_", " ")
    title = f"Evaluation: {subject}" if is_evaluation else f"Training: {subject}"
    axes.set_title(title, parse_math=False)  # a dataset's name may hold dollar signs
    axes.set_xlabel("optimizer step")
    axes.set_ylabel(subject, parse_math=False)
    axes.locator_params("x", integer=True)
    axes.grid(alpha=0.3)


def moving_mean(values: Sequence[float]) -> list[float]:
    """Return the mean around each value, over about a twentieth of the curve.

    The window is centred and shrinks towards the start, so the mean does not lag behind a steep start.
    """
    widest_reach = max(len(values) // 40, 1)
    points = np.asarray(values)
    means = []
    for index in range(len(points)):
        reach = min(widest_reach, index)
        means.append(float(points[index - reach : index + reach + 1].mean()))
    return means


def _draw_by_position(evaluations: dict[str, list[Bucket]], axes: "Axes") -> None:
    all_stops: set[int] = set()
    for step, buckets in evaluations.items():
        stops = [bucket["stop"] for bucket in buckets]
        losses = [bucket["loss"] for bucket in buckets]
        axes.plot(stops, losses, marker="o", label=f"step {step}")
        all_stops.update(stops)
    ticks = sorted(all_stops)
    axes.set_title("Evaluation: loss by position")
    axes.set(xscale="log", xlabel="position of the token in its sample, up to", ylabel="loss")
    axes.set_xticks(ticks, [f"{tick // 1024}k" if tick >= 1024 else str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()


def sparkline(values: Sequence[float], width: int = 60) -> str:
    """Return the curve as at most `width` bars, each for the mean of a stretch of it."""
    stretches = np.array_split(np.nan_to_num(values), min(len(values), width))
    means = np.array([stretch.mean() for stretch in stretches])
    heights = (means - means.min()) / (np.ptp(means) or 1)  # from 0 to 1
    return "".join(_BARS[round(height * (len(_BARS) - 1))] for height in heights)
