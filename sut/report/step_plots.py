"""The figures of `steps.py`, each drawn on a Matplotlib axis."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh

from sut.report.about import is_share
from sut.report.analysis import RunNumbers
from sut.report.plots import Runs, finish, label_metric
from sut.report.style import GREY, LITERAL, SHADES, line_style
from sut.system.printable import printable

_DARK = 0.55  # From this shade on, text is white.


def plot_grid(ax: Axes, run: RunNumbers, example: int = 0, stage: int = -1) -> QuadMesh:
    """Givens are bold. A cell that has halted is shaded by its depth, and a guess is grey.

    The result serves for a colour bar.
    """
    found = run["by_steps"]
    grid, columns = found["grids"][example], found["columns"]
    step, limit, depths = grid["steps"][stage], found["steps"][-1], np.array(grid["depths"])
    is_plain = (depths > step) | (depths == limit) | [given is not None for given in grid["givens"]]
    shown = np.ma.masked_where(is_plain, depths).reshape(-1, columns)
    deepest = depths[depths < limit].max(initial=1)
    mesh = ax.pcolormesh(shown, cmap=SHADES, vmin=0, vmax=deepest)
    for cell, (given, answer) in enumerate(
        zip(grid["givens"], grid["answers"][stage], strict=True)
    ):
        colour = "white" if depths[cell] > _DARK * deepest else "black"
        ax.text(
            cell % columns + 0.5,
            cell // columns + 0.55,
            printable(given or answer),
            color="black" if given else "#8b93a1" if is_plain[cell] else colour,
            weight="bold" if given else "normal",
            ha="center",
            va="center",
            **LITERAL,
        )
    rows = len(shown)
    for every, width, colour in ((1, 0.3, GREY), (found["box"], 1.1, "black")):
        style: dict[str, Any] = {"color": colour, "linewidth": width, "clip_on": False}
        ax.hlines(range(0, rows + 1, every), 0, columns, **style)
        ax.vlines(range(0, columns + 1, every), 0, rows, **style)
    ax.set(xlim=(0, columns), ylim=(rows, 0), aspect=1, title=f"after step {step}")
    ax.set_axis_off()
    return mesh


def plot_score_by_steps(ax: Axes, runs: Runs) -> None:
    """A lone run has a curve for each split, and each of several a curve for its first."""
    entries: dict[str, Artist] = {}
    for number, run in enumerate(runs):
        found = run["by_steps"] or {"scores": {}}
        curves = list(found["scores"].items())[: 1 if len(runs) > 1 else None]
        for colour, (split, scores) in enumerate(curves, start=number):
            label = run["name"] if len(runs) > 1 else split
            (entries[label],) = ax.plot(found["steps"], scores, **line_style(colour))
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set_xlabel("maximum steps")
    if is_share(runs[0], runs[0]["metric"]):
        ax.set_ylim(-0.03, 1.03)
    label_metric(ax, runs[0])
    finish(ax, entries)
