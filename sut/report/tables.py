"""The page's tables, as text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sut.inference.sweep import Point
from sut.report.about import is_share, score_title
from sut.report.summary import Run, first_split, percent, score_text, split_title, task_scores
from sut.system.printable import si_count


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]  # The first cell names its row.


def scores(run: Run) -> Table:
    splits = run["splits"]
    own = (task_scores(split).items() for split in splits.values())
    keys = list({key: None for items in own for key, x in items if isinstance(x, int | float)})
    models = list({x: None for s in splits.values() if s["paper"] for x in s["paper"]["scores"]})

    def row(name: str, split: dict[str, Any]) -> list[str]:
        count, paper = split["examples"], split["paper"] or {"metric": "", "scores": {}}
        return [
            split_title(run, name),
            f"{count:,}" + f" of {split['size']:,}" * (count < split["size"]),
            seen_in_training(split),
            *(score_text(run, key, split.get(key)) for key in keys),
            f"{split['mean_depth']:.2f}",
            si_count(split["macs"] / count),
            *(_as_published(run, paper["metric"], paper["scores"].get(x)) for x in models),
        ]

    titles = [score_title(run, key) for key in keys]
    headings = ["split", "examples", "seen in training", *titles, "depth", "MACs each"]
    headings += [f"published {model}" for model in models]
    return Table(headings, [row(*item) for item in splits.items()])


def sweep(run: Run, points: Sequence[Point]) -> Table:
    metric, savings = run["metric"], ("steps_skipped", "macs_saved")
    rows = [
        [
            f"threshold {point['threshold']:g}",
            score_text(run, metric, point[metric]),
            f"{point['mean_depth']:.2f}",
            *(percent(point[key]) for key in savings),
            _time_saved(point),
            f"{point['seconds']:.2f}",
        ]
        for point in points
    ]
    headings = ["depth", "steps skipped", "MACs saved", "time saved", "seconds"]
    return Table(["", score_title(run, metric), *headings], rows)


def cost(runs: Sequence[Run]) -> Table:
    splits = list(map(first_split, runs))
    parts = {part: None for s in splits for part, macs in s["macs_by_component"].items() if macs}
    rows = [
        [part.replace("_", " ")]
        + [si_count(s["macs_by_component"].get(part, 0) / s["examples"]) for s in splits]
        for part in parts
    ]
    total = ["all", *(si_count(s["macs"] / s["examples"]) for s in splits)]
    return Table(["MACs", *(run["name"] for run in runs)], [*rows, total])


def settings(runs: Sequence[Run], only_differing: bool) -> Table:
    """A part's own settings belong only to the runs that use it."""

    def text(run: Run, key: str) -> str:
        value = run["config"].get(key, "")
        return value if isinstance(value, str) else json.dumps(value)

    keys = {key: None for run in runs for key in run["config"]}
    rows = [[key, *(text(run, key) for run in runs)] for key in keys]
    kept = [row for row in rows if len(set(row[1:])) > 1 or not only_differing]
    return Table(["key", *(run["name"] for run in runs)], kept)


def seen_in_training(scores: Mapping[str, Any]) -> str:
    count = scores.get("seen_in_training")
    return "unknown" if count is None else f"{count:,}"


def _time_saved(point: Point) -> str:
    middle, extremes = percent(point["time_saved"]), point["time_saved_range"]
    if point["threshold"] == 1:  # The others are measured against it.
        return middle
    return f"{middle} ({' to '.join(map(percent, extremes)) if extremes else 'timed once'})"


def _as_published(run: Run, metric: str, score: float | None) -> str:
    """With no more digits than its source gives."""
    if score is None:
        return ""
    return f"{100 * score:g}%" if is_share(run, metric) else f"{score:g}"
