"""Results as tables for people."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> None:
    """The first `labels` columns are words, and the others numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for place, heading in enumerate(headings):
        table.add_column(heading, justify="left" if place < labels else "right")
    for row in rows:
        table.add_row(*row)
    # A narrow terminal may wrap a row, but must not cut a number short.
    Console(markup=False, highlight=False, emoji=False, width=200).print(table)


def print_scores(
    splits: Mapping[str, Mapping[str, Any]], metric: str, notes: Mapping[str, str]
) -> None:
    def cells(scores: Mapping[str, Any]) -> list[str]:
        if not scores["examples"]:
            return ["0", *"-" * 5]
        return [
            str(scores["examples"]),
            f"{scores[metric]:.1%}",
            f"{scores['mean_depth']:.2f}",
            f"{scores['macs'] / scores['examples'] / 1e6:.1f}M",
            f"{1 - scores['macs'] / scores['macs_without_halting']:.0%}",
            f"{scores['seconds']:.2f}",
        ]

    print_table(
        ["split", "", "examples", metric, "depth", "MACs each", "saved", "seconds"],
        ([name, notes.get(name, ""), *cells(scores)] for name, scores in splits.items()),
        labels=2,
    )


def print_footprint(footprint: Mapping[str, Any]) -> None:
    lengths = " and ".join(f"{n} {name}" for name, n in footprint["lengths"].items())
    memory = dict(footprint["memory_bytes"])
    print_table(
        ["quantity", "size"],
        [
            ("parameters", f"{footprint['parameters']:,}"),
            *((f"  {part}", f"{n:,}") for part, n in footprint["parameters_by_part"].items()),
            (f"MACs for {lengths} tokens", f"{footprint['macs']:,}"),
            ("training memory (estimate)", f"{memory.pop('total') / 1e6:,.1f} MB"),
            *((f"  {part}", f"{n / 1e6:,.1f} MB") for part, n in memory.items()),
        ],
    )
