"""What `needle` found: a table, JSON and a heat map."""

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
    """Of the whole answer."""


def check_writable(path: Path) -> None:
    """Before the weights load."""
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
    """Each cell's, one after the other."""

    @property
    def passes(self) -> np.ndarray:
        """[lengths, depths]"""
        return self._by_cell([one.correct_tokens == one.tokens for one in self.trials]).sum(-1)

    def lines(self) -> Iterator[str]:
        grid, passes = self.grid, self.passes
        yield f"Trials passed, of {grid.trials} in each cell:"
        yield f"{'depth':>6}" + "".join(f"{length:>11,}" for length in grid.lengths) + " tokens"
        for depth, row in zip(grid.depths, passes.T, strict=True):
            yield f"{depth:>5g}%" + "".join(f"{count:>11}" for count in row)
        yield f"{self._name()} passes {np.sum(passes == grid.trials)} of {counted(passes.size, 'cell')}."

    def write(self, path: Path) -> tuple[Path, Path]:
        """Gives both files."""
        count, cells = self.grid.trials, []
        for number, (cell, passes) in enumerate(zip(self.grid.cells, self.passes.ravel().tolist(), strict=True)):
            trials = [one._asdict() for one in self.trials[number * count : (number + 1) * count]]
            cells.append(cell._asdict() | {"passed": passes == count, "score": passes / count, "trials": trials})
        summary = {"model": self.model, "adapters": list(self.adapters), "score": self.passes.mean() / count}
        axes = {"lengths": list(self.grid.lengths), "depths": list(self.grid.depths)}
        path.write_text(json.dumps(summary | axes | {"cells": cells}, indent=2) + "\n")
        self._draw(picture := path.with_suffix(".png"))
        return path, picture

    def _draw(self, path: Path) -> None:
        from matplotlib.figure import Figure

        grid, shares = self.grid, self.passes / self.grid.trials
        figure = Figure((3 + 0.8 * len(grid.lengths), 1.8 + 0.45 * len(grid.depths)), layout="constrained")
        axes = figure.subplots()
        picture = axes.imshow(shares.T, cmap="RdYlBu", vmin=0, vmax=1, aspect="auto")
        for place, chance in np.ndenumerate(self._by_cell([one.probability for one in self.trials]).mean(-1)):
            colour = "black" if 0.2 < shares[place] < 0.8 else "white"
            axes.text(place[0], place[1], f"{chance:.2f}", ha="center", va="center", color=colour)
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
