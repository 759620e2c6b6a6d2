"""Results as tables for people."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from sut.inference.sweep import Sweep

# Each score's heading and format.
_COLUMNS = {
    "examples": ("examples", "{}"),
    "accuracy": ("accuracy", "{:.1%}"),
    "longest_prefix": ("n*", "{}"),
    "perplexity": ("perplexity", "{:.2f}"),
    "bleu": ("sacreBLEU", "{:.2f}"),
    "chrf": ("chrF", "{:.2f}"),
    "tokenised_compound_split_bleu": ("paper BLEU*", "{:.2f}"),
    "mean_depth": ("depth", "{:.2f}"),
    "macs_each": ("MACs each", "{:.1f}M"),
    "saved": ("saved", "{:.0%}"),
    "seconds": ("seconds", "{:.2f}"),
}
_SAVINGS = {
    "steps_skipped": "steps\nskipped",
    "macs_saved": "MACs\nsaved",
    "time_saved": "time\nsaved",
    "saved_by_sparsity": "by\nsparsity*",
    "saved_by_halting": "by\nhalting*",
}


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> None:
    """The first `labels` columns are words, and the others numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for place, heading in enumerate(headings):
        table.add_column(heading, justify="left" if place < labels else "right")
    for row in rows:
        table.add_row(*row)
    # A narrow terminal may wrap a row, but must not cut a number short.
    Console(markup=False, highlight=False, emoji=False, width=200).print(table)


def print_scores(splits: Mapping[str, Mapping[str, Any]], notes: Mapping[str, str]) -> None:
    """A column for each score that the splits have."""
    rows = {name: _with_savings(scores) for name, scores in splits.items()}
    shown = [key for key in _COLUMNS if any(row.get(key) is not None for row in rows.values())]

    def cells(row: Mapping[str, Any]) -> list[str]:
        return ["-" if row.get(k) is None else _COLUMNS[k][1].format(row[k]) for k in shown]

    print_table(
        ["split", "", *(_COLUMNS[key][0] for key in shown)],
        ([name, notes.get(name, ""), *cells(row)] for name, row in rows.items()),
        labels=2,
    )
    for signature in {row["signature"] for row in rows.values() if "signature" in row}:
        print(f"sacreBLEU signature: {signature}")
        print("* Tokenised with compounds split, as in the paper. Never compare it with sacreBLEU.")


def _with_savings(scores: Mapping[str, Any]) -> Mapping[str, Any]:
    if not scores.get("macs"):
        return scores
    saved = 1 - scores["macs"] / scores["macs_without_halting"]
    return {**scores, "macs_each": scores["macs"] / scores["examples"] / 1e6, "saved": saved}


def print_sweep(sweep: Sweep) -> None:
    scores = {key: _COLUMNS[key] for key in (sweep.metric, "mean_depth", "seconds")}
    for name, points in sweep.splits.items():
        examples, size = points[0]["examples"], sweep.sizes[name]
        print(f"{name}, {examples:,}{f' of {size:,}' * (examples < size)} examples")
        rows = (
            [
                f"{point['threshold']:g}{' <' * (point['threshold'] == sweep.chosen)}",
                *(form.format(point[key]) for key, (_, form) in scores.items()),
                *(f"{point[key]:z.0%}" for key in _SAVINGS),
            ]
            for point in points
        )
        print_table(["threshold", *(h for h, _ in scores.values()), *_SAVINGS.values()], rows)
        print()
    print("Steps, MACs and time are saved against threshold 1.")
    print("* MACs saved, as shares of running every expert at every step.")
    if sweep.chosen is not None:
        print(f"Chosen on valid: model.threshold={sweep.chosen:g}")


def describe_data(report: Mapping[str, Any]) -> str:
    if "dropped" not in report:
        return f"{report['pairs']:,} training pairs"
    reasons = ", ".join(f"{n:,} {why.replace('_', ' ')}" for why, n in report["dropped"].items())
    return (
        f"{report['kept']:,} of {report['pairs']:,} training pairs kept (dropped: {reasons}), "
        f"in {report['vocabulary']:,} pieces, at {report['folder']}"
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


def print_plan(plan: Mapping[str, Any]) -> None:
    """What `sut info` compiled."""
    rows, source_length, target_length = plan["batch"]
    print(f"\nOne update, compiled for {plan['hardware']}:")
    print(f"{rows:,} rows of {source_length} and {target_length} tokens", end=", ")
    print(f"in {plan['microbatches']} microbatch{'es' * (plan['microbatches'] > 1)}")
    sizes = []
    for name, key in (("memory", "memory_bytes"), ("sent in an update", "sent_bytes")):
        parts = {part.replace("_", " "): f"{n / 1e6:,.1f} MB" for part, n in plan[key].items()}
        sizes += [(name, parts.pop("total")), *((f"  {part}", n) for part, n in parts.items())]
    print_table(["for each device", "size"], sizes)
    print(plan["verdict"])
