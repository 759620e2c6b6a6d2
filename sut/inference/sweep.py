"""Quality, MACs and time across halting thresholds, and choosing one of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from sut.defaults import THRESHOLDS
from sut.errors import UserError
from sut.inference.answers import Answers
from sut.inference.splits import Split
from sut.inference.trained import TrainedModel, check_threshold
from sut.inference.truncation import warn_of_split
from sut.tasks import Task

# A pass shorter than this is repeated until the slowest threshold has run for as long.
MIN_SECONDS = 2
MAX_PASSES = 7
_SECONDS_BETWEEN_NOTES = 20
_ROUNDING = 1e-9

# The scores of `sut eval` at one threshold, and what that threshold saves.
Point = dict[str, Any]
Progress = Callable[[str], None]


class Sweep(NamedTuple):
    metric: str
    splits: dict[str, list[Point]]  # By rising threshold, ending with 1.
    sizes: dict[str, int]  # Of the whole splits.
    chosen: float | None  # None without a goal, or if no threshold is within the budget.


def sweep(
    model: TrainedModel,
    thresholds: Sequence[float] = THRESHOLDS,
    splits: Sequence[str] = (),
    limit: int | None = None,
    *,
    max_loss: float | None = None,
    budget: float | None = None,
    progress: Progress = lambda message: None,
) -> Sweep:
    """Try each threshold on `splits`, or on `valid`.

    Given `max_loss` or `budget`, choose a threshold on `valid` alone, and run `splits` only at it.
    """
    thresholds = sorted({*map(check_threshold, thresholds), 1.0})
    if not model.config.model.halting:
        raise UserError(
            "this model has model.halting=false, so no threshold. Use `sut eval`, or "
            "set model.halting_rule=convergence."
        )
    _check_goal(max_loss, budget)
    choosing = max_loss is not None or budget is not None
    held = model.read_splits(["valid", *splits] if choosing or not splits else splits, limit)
    for split in held.values():
        if not any(split.ids):
            raise UserError(f"the {split.name} split has no examples. Choose another --split.")

    found, chosen = {}, None
    for name, split in held.items():
        progress(f"sweeping {len(thresholds)} thresholds on {name}")
        found[name] = sweep_split(model, split, thresholds, progress)
        if choosing and name == "valid":
            chosen = choose_threshold(found[name], model.task, max_loss, budget)
            if chosen is None:
                break
            thresholds = sorted({chosen, 1.0})
    return Sweep(model.task.metric, found, {name: held[name].size for name in found}, chosen)


def sweep_split(
    model: TrainedModel,
    split: Split,
    thresholds: Sequence[float],
    progress: Progress,
    min_seconds: float = MIN_SECONDS,
    min_passes: int = 1,
) -> list[Point]:
    """The last threshold must be 1, against which the others are measured."""
    timed, ranges = _timed_answers(model, split, thresholds, progress, min_seconds, min_passes)
    scored = [model.score_answers(split, answers).scores for answers in timed]
    threshold, most_cut = max(zip(thresholds, scored, strict=True), key=lambda p: p[1]["truncated"])
    warn_of_split(model.config, f"{split.name} at threshold {threshold:g}", most_cut)
    return [
        {
            "threshold": threshold,
            **scores,
            "steps_skipped": 1 - scores["mean_depth"] / scored[-1]["mean_depth"],
            "macs_saved": 1 - scores["macs"] / scored[-1]["macs"],
            "macs_with_beam_saved": 1 - scores["macs_with_beam"] / scored[-1]["macs_with_beam"],
            "time_saved": 1 - scores["seconds"] / scored[-1]["seconds"],
            "time_saved_range": extremes,
            **savings(scores),
        }
        for threshold, scores, extremes in zip(thresholds, scored, ranges, strict=True)
    ]


def savings(scores: Mapping[str, Any]) -> dict[str, float]:
    """Shares of what every expert at every step would cost. The rest is what was computed."""
    dense, sparse = scores["macs_without_sparsity"], scores["macs_without_halting"]
    return {
        "saved_by_sparsity": (dense - sparse) / dense,
        "saved_by_halting": (sparse - scores["macs"]) / dense,
    }


def choose_threshold(
    points: Sequence[Point], task: Task, max_loss: float | None, budget: float | None
) -> float | None:
    """The cheapest within `max_loss` points of threshold 1, or the best within `budget`."""
    full = points[-1]

    def quality(point: Point) -> float:
        return point[task.metric] * task.points_per_unit

    if max_loss is not None:
        good = [point for point in points if quality(point) >= quality(full) - max_loss - _ROUNDING]
        return min(good, key=lambda point: (point["macs"], -quality(point)))["threshold"]
    cheap = [point for point in points if point["macs"] / full["macs"] <= budget]
    if not cheap:
        return None
    return max(cheap, key=lambda point: (quality(point), -point["macs"]))["threshold"]


def _check_goal(max_loss: float | None, budget: float | None) -> None:
    if max_loss is not None and budget is not None:
        raise UserError("a tolerated loss and a budget would each choose. Give only one.")
    if max_loss is not None and not max_loss >= 0:
        raise UserError(f"a loss of {max_loss} cannot be met. Give 0 or more points, such as 0.5.")
    if budget is not None and not 0 < budget <= 1:
        raise UserError(
            f"a budget of {budget} is no share of the MACs. Give one up to 1, such as 0.6."
        )


def _timed_answers(
    model: TrainedModel,
    split: Split,
    thresholds: Sequence[float],
    progress: Progress,
    min_seconds: float,
    min_passes: int,
) -> tuple[list[list[Answers]], list[list[float] | None]]:
    """By threshold: each batch with its median time, and the range of the time saved, if known."""

    def one_pass() -> list[tuple[Answers, ...]]:
        batches, done, noted = [], 0, monotonic()
        # A batch takes every threshold in turn, so a change in the machine's speed hits all alike.
        for batch in zip(*(model.answer_split(split, t) for t in thresholds), strict=True):
            batches.append(tuple(answers._replace(recording=None) for answers in batch))
            done += len(batch[0].members)
            if monotonic() - noted > _SECONDS_BETWEEN_NOTES:
                progress(f"{done:,} of {len(split.ids):,} done")
                noted = monotonic()
        return batches

    def times(batches: list[tuple[Answers, ...]]) -> list[list[float]]:
        return [[answers.seconds for answers in batch] for batch in batches]

    first = one_pass()
    passes = math.ceil(min_seconds / np.sum(times(first), axis=0).max())
    # An odd number, whose median ignores one slow pass.
    passes = min(max(passes, min_passes) | 1, MAX_PASSES)
    seconds = [times(first), *(times(one_pass()) for _ in range(passes - 1))]
    medians = np.median(seconds, axis=0).tolist()
    totals = np.sum([*seconds, medians], axis=1)
    saved = (1 - totals / totals[:, -1:]).T.tolist()
    return [
        [batch[n]._replace(seconds=median[n]) for batch, median in zip(first, medians, strict=True)]
        for n in range(len(thresholds))
    ], [[min(x), max(x)] if passes > 1 else None for x in saved]
