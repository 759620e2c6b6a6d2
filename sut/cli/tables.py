"""Results as tables for people."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from sut.inference.comparison import RESAMPLES
from sut.inference.sweep import Sweep
from sut.system.printable import printable, si_count

# Each score's heading and format.
_COLUMNS = {
    "examples": ("examples", "{}"),
    "accuracy": ("accuracy", "{:.1%}"),
    "macro_f1": ("macro-F1", "{:.1%}"),
    "bits_per_byte": ("bits/byte", "{:.3f}"),
    "bits_per_character": ("bits/char", "{:.3f}"),
    "longest_prefix": ("n*", "{}"),
    "perplexity": ("perplexity", "{:.2f}"),
    "bleu": ("sacreBLEU", "{:.2f}"),
    "chrf": ("chrF", "{:.2f}"),
    "tokenised_compound_split_bleu": ("paper BLEU*", "{:.2f}"),
    "truncated": ("truncated", "{}"),
    "mean_depth": ("depth", "{:.2f}"),
    "macs_each": ("MACs each", "{}"),
    "saved": ("saved", "{:.0%}"),
    "beam_macs_each": ("with beam", "{}"),
    "seconds": ("seconds", "{:.2f}"),
    "seen_in_training": ("seen in training", "{}"),
}
_SAVINGS = {
    "steps_skipped": "steps\nskipped",
    "macs_saved": "MACs\nsaved",
    "macs_with_beam_saved": "saved\nwith beam",
    "time_saved": "time\nsaved",
    "saved_by_sparsity": "by\nsparsity*",
    "saved_by_halting": "by\nhalting*",
}
_PLANNED_BYTES = {
    "memory": "memory_bytes",
    "sent in an update": "sent_bytes",
    "moved in an update": "moved_bytes",
}
_PLANNED_COUNTS = ("kernel_launches", "host_decisions")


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
    columns = _columns(key for row in rows.values() for key, x in row.items() if _is_number(x))
    shown = [key for key in columns if any(_shows(row, key) for row in rows.values())]
    if not any(row.get("truncated") for row in rows.values()):
        shown = [key for key in shown if key != "truncated"]

    def cells(row: Mapping[str, Any]) -> list[str]:
        return ["-" if row.get(k) is None else columns[k][1].format(row[k]) for k in shown]

    print_table(
        ["split", "", *(columns[key][0] for key in shown)],
        ([name, notes.get(name, ""), *cells(row)] for name, row in rows.items()),
        labels=2,
    )
    for signature in {row["signature"] for row in rows.values() if "signature" in row}:
        print(f"sacreBLEU signature: {signature}")
    if "tokenised_compound_split_bleu" in shown:
        print("* Tokenised with compounds split, as in the paper. Never compare it with sacreBLEU.")


def _shows(scores: Mapping[str, Any], key: str) -> bool:
    """That it is not known whether training had the inputs is worth a dash."""
    return scores.get(key) is not None or (key == "seen_in_training" and key in scores)


def _columns(scores: Iterable[str]) -> dict[str, tuple[str, str]]:
    """A task's own scores come after the count of examples, under their own names."""
    own = [key for key in scores if key not in _COLUMNS and not key.startswith("macs")]
    return (
        {"examples": _COLUMNS["examples"]} | {x: (printable(x), "{:.4g}") for x in own} | _COLUMNS
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _with_savings(scores: Mapping[str, Any]) -> Mapping[str, Any]:
    if not scores.get("macs"):
        return scores
    saved = 1 - scores["macs"] / scores["macs_without_halting"]
    row = {**scores, "macs_each": si_count(scores["macs"] / scores["examples"]), "saved": saved}
    if _had_beam(scores):
        row["beam_macs_each"] = si_count(scores["macs_with_beam"] / scores["examples"])
    return row


def _had_beam(scores: Mapping[str, Any]) -> bool:
    return scores.get("macs_with_beam", 0) > scores["macs"]


def print_sweep(sweep: Sweep) -> None:
    columns = _columns([sweep.metric])
    scores = {key: columns[key] for key in (sweep.metric, "mean_depth", "seconds")}
    for name, points in sweep.splits.items():
        examples, size = points[0]["examples"], sweep.sizes[name]
        seen = points[0].get("seen_in_training")
        print(f"{name}, {examples:,}{f' of {size:,}' * (examples < size)} examples", end=", ")
        print(f"{'an unknown number' if seen is None else f'{seen:,}'} seen in training")
        savings = dict(_SAVINGS)
        if not any(map(_had_beam, points)):
            del savings["macs_with_beam_saved"]
        rows = (
            [
                f"{point['threshold']:g}{' <' * (point['threshold'] == sweep.chosen)}",
                *(form.format(point[key]) for key, (_, form) in scores.items()),
                *(f"{point[key]:z.0%}" for key in savings),
            ]
            for point in points
        )
        print_table(["threshold", *(h for h, _ in scores.values()), *savings.values()], rows)
        print()
    print("Steps, MACs and time are saved against threshold 1.")
    print("* MACs saved, as shares of running every expert at every step on those answers.")
    if any(point["macs_saved"] < 0 for points in sweep.splits.values() for point in points):
        print("A saving is negative where halting sooner made the answers longer.")
    if sweep.chosen is not None:
        print(f"Chosen on valid: model.threshold={sweep.chosen:g}")


def print_comparison(found: Mapping[str, Any]) -> None:
    """One column for each run."""
    runs, metric = found["runs"], found["metric"]
    rows = [["parameters", *(f"{run['parameters']:,}" for run in runs)]]
    for split in runs[0]["splits"]:
        scores = [_with_savings(run["splits"][split]) for run in runs]
        own = [key for key, x in scores[0].items() if _is_number(x)]
        unit = "parts" if "parts" in own else "examples"
        rows.append([f"{split}, {scores[0][unit]:,} {unit}"])
        for key, (heading, form) in _columns(own).items():
            is_shown = any(x.get(key) if key == "truncated" else key in x for x in scores)
            if is_shown and key not in ("examples", "parts"):
                cells = ("-" if x.get(key) is None else form.format(x[key]) for x in scores)
                rows.append([f"  {heading}", *cells])
            if key == metric:
                rows += _against_the_first(scores[1:], form.replace(":", ":+z"))
    if found["settings"]:
        rows.append(["settings that differ"])
    for key, values in found["settings"].items():
        rows.append([f"  {key}", *(_setting(value) for value in values)])
    print_table(["", *(printable(str(run["run"])) for run in runs)], rows)
    print(f"* Against the first run, by a paired bootstrap of {RESAMPLES:,} resamples.")
    print("  It allows for the choice of examples, but not for that of training's seed.")


def _against_the_first(scores: Sequence[Mapping[str, Any]], form: str) -> list[list[str]]:
    return [
        ["    difference*", "", *(form.format(x["difference"]) for x in scores)],
        ["    95% interval", "", *(" to ".join(map(form.format, x["interval"])) for x in scores)],
        ["    p", "", *(f"{x['p_value']:.3f}" for x in scores)],
    ]


def _setting(value: Any) -> str:
    text = printable(value if isinstance(value, str) else json.dumps(value, default=str))
    return text if len(text) <= 30 else f"…{text[-29:]}"


def print_footprint(footprint: Mapping[str, Any]) -> None:
    lengths = " and ".join(f"{n} {name}" for name, n in footprint["lengths"].items())
    memory = dict(footprint["memory_bytes"])
    print_table(
        ["quantity", "size"],
        [
            ("parameters", f"{footprint['parameters']:,}"),
            *((f"  {part}", f"{n:,}") for part, n in footprint["parameters_by_part"].items()),
            (f"MACs for {lengths} tokens", f"{footprint['macs']:,}"),
            ("training memory (estimate)", _size(memory.pop("total"))),
            *((f"  {part}", _size(n)) for part, n in memory.items()),
        ],
    )


def print_plan(plan: Mapping[str, Any]) -> None:
    """What `sut info` compiled."""
    rows, source_length, target_length = plan["batch"]
    print(f"\nOne update, compiled for {plan['hardware']}:")
    print(f"{rows:,} rows of {source_length} and {target_length} tokens", end=", ")
    print(f"in {plan['microbatches']} microbatch{'es' * (plan['microbatches'] > 1)}")
    sizes = []
    for name, key in _PLANNED_BYTES.items():
        if key not in plan:
            continue
        parts = {part.replace("_", " "): _size(n) for part, n in plan[key].items()}
        sizes += [(name, parts.pop("total")), *((f"  {part}", n) for part, n in parts.items())]
    if "kernel_launches" in plan:
        sizes += [(key.replace("_", " "), f"{plan[key]:,}") for key in _PLANNED_COUNTS]
        sizes.append(("time (an estimate)", f"{1e3 * plan['estimated_seconds']:,.1f} ms"))
    print_table(["for each device", "size"], sizes)
    print(plan["verdict"])


def print_diagnosis(found: Mapping[str, Any]) -> None:
    """What `sut doctor` found."""
    print(", ".join(f"{package} {number}" for package, number in found["versions"].items()))
    devices = ", ".join(f"{n} × {kind}" for kind, n in Counter(found["devices"]).items())
    print(f"{found['kernels']} kernels in {found['dtype']} on {devices}\n")

    def cells(check: Mapping[str, Any]) -> list[str]:
        errors = (check[key] for key in ("output_error", "gradient_error"))
        verdict = printable(check["problem"] or "agrees")
        return [check["check"], verdict, *("-" if x is None else f"{x:.1e}" for x in errors)]

    headings = ["check", "against the reference", "output error", "gradient error"]
    print_table(headings, map(cells, found["checks"]), labels=2)


def _size(size: float) -> str:
    return f"{size / 1e3:.3g} kB" if 0 < size < 1e5 else f"{size / 1e6:,.1f} MB"
