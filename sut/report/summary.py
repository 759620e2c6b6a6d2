"""The figures that a report quotes in several places, each worked out and written in one way."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sut.inference.sweep import Point
from sut.report.about import about, is_share, score_title

Run = Mapping[str, Any]


class Headline(NamedTuple):
    value: str
    name: str
    note: str = ""


class Stage(NamedTuple):
    """The MACs of one example, as sparsity and then halting are switched on."""

    name: str
    macs: float
    saving: str = ""  # Against the stage before.


def percent(share: float, digits: int = 0) -> str:
    return f"{100 * share:z.{digits}f}%".replace("-", "−")


def score_text(run: Run, key: str, value: float | None) -> str:
    if value is None:
        return ""
    if is_share(run, key):
        return percent(value, 1)
    return f"{value:,}" if isinstance(value, int) else f"{value:.{3 if abs(value) < 1 else 2}f}"


def split_title(run: Run, split: str) -> str:
    note = run["splits"][split]["note"]
    return f"{split} ({note})" if note else split


def first_split(run: Run) -> dict[str, Any]:
    return next(iter(run["splits"].values()))


def task_scores(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Among a split's scores, the task's own lie between these two."""
    keys = [key for key in scores if key != "seen_in_training"]
    return {key: scores[key] for key in keys[keys.index("examples") + 1 : keys.index("truncated")]}


def swept(run: Run) -> dict[str, list[Point]]:
    """By split, the first one first. A run without halting has none."""
    sweep = run["sweep"]
    return {sweep["split"]: sweep["points"], **sweep.get("others", {})} if sweep else {}


def cost_stages(run: Run) -> list[Stage]:
    """Halting is measured against threshold 1, as in the trade-off, whose answers may differ."""
    own = first_split(run)
    full = run["sweep"]["points"][-1] if run["sweep"] else own
    dense, sparse = (full[key] / own["examples"] for key in ("macs_without_sparsity", "macs"))
    stages = [Stage("every expert at every step" if dense > sparse else "every step", dense)]
    if dense > sparse:
        saving = f"{percent(1 - sparse / dense)} saved by sparsity"
        stages.append(Stage("chosen experts only", sparse, saving))
    if run["sweep"]:
        saving = f"{saved_by_halting(run)} saved by halting"
        stages.append(Stage("live tokens only", own["macs"] / own["examples"], saving))
    return stages


def saved_by_halting(run: Run) -> str:
    return percent(run["sweep"]["points"][run["thresholds"].index(run["threshold"])]["macs_saved"])


def headline(run: Run) -> list[Headline]:
    metric, first = run["metric"], next(iter(run["splits"]))
    figures = [
        Headline(
            score_text(run, metric, run["splits"][split][metric]),
            f"{score_title(run, metric)} on {split}",
            _caveats(run["splits"][split]),
        )
        for split in filter(None, [first, run["hardest"]])
    ]
    depth = f"{first_split(run)['mean_depth']:.2f}"
    figures.append(Headline(depth, f"mean depth on {first}", f"of {run['steps']} steps"))
    if run["halting"]:
        note = f"on {first}, at threshold {run['threshold']:g}"
        figures.append(Headline(saved_by_halting(run), "MACs saved by halting", note))
    return figures


def _caveats(split: Mapping[str, Any]) -> str:
    seen = split.get("seen_in_training")
    leak = seen and f"{seen:,} of {split['examples']:,} seen in training"
    return ", ".join(filter(None, [split["note"], leak]))


def effects(run: Run) -> list[str]:
    """What each threshold does to the first split."""
    metric, split = run["metric"], next(iter(run["splits"]))
    return [
        f"On {split}: {score_title(run, metric)} {score_text(run, metric, point[metric])}, "
        f"mean depth {point['mean_depth']:.2f}, "
        f"{percent(point['macs_saved'])} of MACs saved by halting"
        for point in swept(run).get(split, [])
    ]


def splits_by_difficulty(run: Run) -> dict[float, dict[str, Any]]:
    """Those that hold one level of difficulty, by that level."""
    levels, splits = about(run)["split_difficulties"], run["splits"]
    return {levels[name]: splits[name] for name in sorted(levels, key=levels.get) if name in splits}
