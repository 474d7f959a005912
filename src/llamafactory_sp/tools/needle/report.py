"""Report what `needle` found as a table, a JSON file and a heat map."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llamafactory_sp.errors import UserError, counted
from llamafactory_sp.tools.needle.haystacks import Grid


class Trial(NamedTuple):
    answer: str
    tokens: int
    correct_tokens: int
    probability: float
    """The probability that the model gives the whole answer."""


def check_writable(path: Path) -> None:
    """Refuse a path where the results cannot be written, so that this shows before the weights load."""
    if path.suffix.lower() == ".png":
        raise UserError(f"--json {path} is where the heat map would go. Give a name that ends in .json.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not path.exists()
        path.open("a").close()
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Name another file with --json.") from None
    if is_new:
        path.unlink()


@dataclass(frozen=True)
class Results:
    model: str
    adapters: Sequence[str]
    grid: Grid
    trials: Sequence[Trial]
    """The trials of each cell in turn."""

    @property
    def passes(self) -> np.ndarray:
        """The number of trials passed in each cell, as [lengths, depths]."""
        return self._by_cell([trial.correct_tokens == trial.tokens for trial in self.trials]).sum(-1)

    def lines(self) -> Iterator[str]:
        grid = self.grid
        passes = self.passes
        yield f"Trials passed, of {grid.trials} in each cell:"
        yield f"{'depth':>6}" + "".join(f"{length:>11,}" for length in grid.lengths) + " tokens"
        for depth, row in zip(grid.depths, passes.T, strict=True):
            yield f"{depth:>5g}%" + "".join(f"{count:>11}" for count in row)
        yield f"{self._name()} passes {np.sum(passes == grid.trials)} of {counted(passes.size, 'cell')}."

    def write(self, path: Path) -> tuple[Path, Path]:
        """Write the JSON file at `path` and the heat map beside it, and return both paths."""
        per_cell = self.grid.trials
        passes = self.passes.ravel().tolist()
        cells = []
        for index, cell in enumerate(self.grid.cells):
            trials = self.trials[index * per_cell : (index + 1) * per_cell]
            cells.append(
                {
                    "length": cell.length,
                    "depth": cell.depth,
                    "passed": passes[index] == per_cell,
                    "score": passes[index] / per_cell,
                    "trials": [trial._asdict() for trial in trials],
                }
            )
        report = {
            "model": self.model,
            "adapters": list(self.adapters),
            "score": self.passes.mean() / per_cell,
            "lengths": list(self.grid.lengths),
            "depths": list(self.grid.depths),
            "cells": cells,
        }
        path.write_text(json.dumps(report, indent=2) + "\n")
        picture = path.with_suffix(".png")
        self._draw(picture)
        return path, picture

    def _draw(self, path: Path) -> None:
        from matplotlib.figure import Figure

        grid = self.grid
        shares = self.passes / grid.trials
        probabilities = self._by_cell([trial.probability for trial in self.trials]).mean(-1)
        figure = Figure((3 + 0.8 * len(grid.lengths), 1.8 + 0.45 * len(grid.depths)), layout="constrained")
        axes = figure.subplots()
        picture = axes.imshow(shares.T, cmap="RdYlBu", vmin=0, vmax=1, aspect="auto")
        for (column, row), probability in np.ndenumerate(probabilities):
            colour = "black" if 0.2 < shares[column, row] < 0.8 else "white"
            axes.text(column, row, f"{probability:.2f}", ha="center", va="center", color=colour)
        axes.set_xticks(range(len(grid.lengths)), [f"{length:,}" for length in grid.lengths])
        axes.set_yticks(range(len(grid.depths)), [f"{depth:g}%" for depth in grid.depths])
        axes.set(xlabel="tokens", ylabel="depth of the needle")
        axes.set_title(f"{self._name()}\nThe numbers are the answer's probability.", fontsize="medium", wrap=True)
        figure.colorbar(picture, label="share of trials passed")
        figure.savefig(path, dpi=100)

    def _by_cell(self, values: Sequence[float]) -> np.ndarray:
        return np.reshape(values, (len(self.grid.lengths), len(self.grid.depths), self.grid.trials))

    def _name(self) -> str:
        return " + ".join((self.model, *self.adapters))
