"""A benchmark's result as tables and as a plot."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sut.cli.tables import print_table

Result = dict[str, Any]
_COLUMNS = {
    "median_ms": "median ms",
    "q1_ms": "q1",
    "q3_ms": "q3",
    "rounds": "rounds",
    "cpu_seconds": "CPU s",
    "compile_seconds": "compile s",
    "peak_memory_mb": "peak MB",
}
_COLOURS = ("#0072b2", "#d55e00", "#009e73")


def print_result(result: Result) -> None:
    times = result["times"]
    columns = [c for c in _COLUMNS if all(c in time for time in times.values())]
    rows = [(name, *(f"{round(time[c], 2):g}" for c in columns)) for name, time in times.items()]
    print_table(("case", *(_COLUMNS[c] for c in columns)), rows)
    for name, saved in result.get("saved", {}).items():
        print(
            f"{name} saves " + ", ".join(f"{share:.1%} of {what}" for what, share in saved.items())
        )
    for name, speed in result.get("speeds", {}).items():
        tokens, gflops = speed["tokens_per_second"], speed["gflops"]
        print(f"{name}: {tokens:,.0f} tokens a second, {gflops:.0f} GFLOP/s")
    for axis, models in result.get("dense_is_faster_at", {}).items():
        for model, values in models.items():
            where = ", ".join(map(str, values)) or "none of those tried"
            print(f"{model} is faster than sut at {axis}: {where}")
    for name, difference in result.get("largest_difference_from_masking", {}).items():
        print(f"{name} differs from masking by at most {difference:.1e}")
    for check, finding in result.get("doctor", {}).items():
        print(f"the doctor's check of {check}: {finding['problem'] or 'passed'}")
    print()
    print_table(("ratio", ""), [(name, f"{x:.2f}") for name, x in result["ratios"].items()])


def plot_result(result: Result, title: str, path: Path) -> None:
    """Medians, with the quartiles as bars."""
    times, curves = result["times"], result.get("curves")
    size = (4 * len(curves), 3.6) if curves else (8, 1.4 + 0.35 * len(times))
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(f"{title}: {result['kernels']} kernels on {result['hardware']['device']}")
    if curves:
        for axes, (axis, models) in zip(
            figure.subplots(1, len(curves)), curves.items(), strict=True
        ):
            _draw_curves(axes, axis, models, times)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    else:
        axes, (median, spread) = figure.subplots(), _medians(list(times.values()))
        axes.barh(list(times), median, xerr=spread, color=_COLOURS[0])
        axes.set(xlabel="milliseconds")
        axes.invert_yaxis()
    figure.savefig(path, dpi=150)


def _draw_curves(axes: Axes, axis: str, models: dict[str, dict[int, str]], times: Result) -> None:
    for (model, points), colour, marker in zip(models.items(), _COLOURS, "os^", strict=True):
        median, spread = _medians([times[name] for name in points.values()])
        axes.errorbar(list(points), median, spread, label=model, color=colour, marker=marker)
    axes.set(xlabel=axis, ylabel="milliseconds", xscale="log", yscale="log")
    axes.set_xticks(list(points), [str(x) for x in points])
    axes.set_xticks([], minor=True)


def _medians(times: list[dict[str, float]]) -> tuple[np.ndarray, np.ndarray]:
    q1, median, q3 = np.array([[t["q1_ms"], t["median_ms"], t["q3_ms"]] for t in times]).T
    return median, np.stack([median - q1, q3 - median])
