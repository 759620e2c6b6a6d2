"""The harness's results as a table for people."""

from numbers import Real
from typing import Any

from sut.cli.tables import print_table
from sut.system.printable import printable


def print_benchmarks(found: dict[str, Any]) -> None:
    """A score's key is `METRIC,FILTER`, and that of its standard error `METRIC_stderr,FILTER`."""
    rows = [
        (
            printable(task),
            printable(key.removesuffix(",none")),
            _number(value),
            _number(scores.get(key.replace(",", "_stderr,", 1))),
        )
        for task, scores in found["results"].items()
        for key, value in scores.items()
        if "," in key and "_stderr," not in key
    ]
    print_table(("task", "metric", "value", "standard error"), rows, labels=2)
    if found["mean_depth"] is not None:
        print(f"mean depth: {found['mean_depth']:.2f}")


def _number(value: object) -> str:
    return f"{value:.4f}" if isinstance(value, Real) else ""
