"""Each figure of the report, drawn on a Matplotlib axis. `runs` is `Report.runs`."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.ticker import MaxNLocator

from sut.inference.tracing import Trace
from sut.printable import printable
from sut.report.statistics import PARTICULAR_TOKENS
from sut.report.study import RunNumbers
from sut.report.style import (
    COLOURS,
    GREY,
    LITERAL,
    METRICS,
    SHADES,
    add_legend,
    line_style,
    percentages,
)
from sut.tasks.logic.task import MOST_TRAINING_OPERATORS

Runs = Sequence[RunNumbers]
CURVES = {
    "loss": "training loss",
    "valid_loss": "validation loss",
    "accuracy": "training accuracy, by token",
    "valid_accuracy": "validation accuracy, whole answers",
    "mean_depth": "mean depth in training (steps)",
    "mim": "MIM loss, all routers (nats)",
}
# The least range of a trade-off's axis, so that a change in a few answers does not fill it.
_LEAST_RANGE = {"accuracy": 0.08, "bleu": 4, "perplexity": 4}
_LABELLED_GAP = 0.14  # Between thresholds that are named on a curve, as a share of the axis.
_LETTERS_ACROSS = 3  # A longer token is written upwards.


def plot_halting_map(
    ax: Axes, trace: Trace, stack: str | None = None, tokens: slice = slice(None)
) -> QuadMesh:
    """Tokens across and steps down, blank once halted. The result serves for a colour bar."""
    part = trace.stacks[stack] if stack else trace.first_stack
    names = [printable(token) for token in part.tokens[tokens]]
    steps = np.arange(1, len(part.remaining) + 1)
    mass = np.ma.masked_where(steps[:, None] > part.depths[tokens], part.remaining[:, tokens])
    edges = np.arange(len(names) + 1) - 0.5, np.arange(len(steps) + 1) + 0.5
    mesh = ax.pcolormesh(*edges, mass, cmap=SHADES, vmin=0, vmax=1, edgecolor="white", lw=0.8)
    ax.xaxis.tick_top()
    ax.set_xticks(range(len(names)), names, **LITERAL)
    long = [len(name) > _LETTERS_ACROSS for name in names]
    for label, is_long in zip(ax.get_xticklabels(), long, strict=True):
        if is_long or np.mean(long) > 0.2:
            label.set_rotation(90)
    ax.set_yticks(steps[:: -(-len(steps) // 16)])
    ax.set(ylim=(len(steps) + 0.5, 0.5), ylabel="step")
    ax.xaxis.set_label_position("top")
    ax.set_xlabel(f"{stack} tokens", loc="left", color=GREY)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return mesh


def plot_depth_by_difficulty(ax: Axes, runs: Runs) -> None:
    """The mean, in a band that holds the middle 80% of examples."""
    entries: dict[str, Artist] = {}
    for label, style, depth in _stacks(runs):
        x, mean, low, high = _columns(depth["by_difficulty"], "difficulty", "mean", "low", "high")
        ax.fill_between(x, low, high, color=style["color"], alpha=0.13, linewidth=0)
        (entries[label],) = ax.plot(x, mean, **style)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if runs[0]["task"] == "logic":
        _mark_end_of_training(ax)
    ax.set(xlabel=runs[0]["difficulty"], ylabel="mean depth (steps)", ylim=_depth_range(runs))
    _finish(ax, entries)


def plot_depth_by_token_type(ax: Axes, runs: Runs) -> None:
    """The mean, on a line that holds the middle 80% of tokens."""
    series, entries = list(_stacks(runs)), dict[str, Artist]()
    types = list(dict.fromkeys(row["type"] for *_, d in series for row in d["by_token_type"]))
    for number, (label, style, depth) in enumerate(series):
        names, mean, low, high = _columns(depth["by_token_type"], "type", "mean", "low", "high")
        y = [types.index(name) + 0.7 * ((number + 0.5) / len(series) - 0.5) for name in names]
        ax.hlines(y, low, high, color=style["color"], alpha=0.35, linewidth=2.5)
        style.update(linestyle="", markersize=5)
        (entries[label],) = ax.plot(mean, y, **style)
    ax.set_yticks(range(len(types)), types)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="depth (steps)", ylabel="token type", xlim=_depth_range(runs))
    ax.set_ylim(len(types) - 0.5, -0.5)
    _finish(ax, entries)


def plot_live_share(ax: Axes, runs: Runs) -> None:
    entries: dict[str, Artist] = {}
    for label, style, depth in _stacks(runs):
        shares = depth["live_share"]
        (entries[label],) = ax.plot(range(1, len(shares) + 1), shares, **style)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter(percentages())
    ax.set(xlabel="step", ylabel="tokens still live", ylim=(0, 1.05))
    _finish(ax, entries)


def plot_trade_off(ax: Axes, runs: Runs, saving: Literal["macs", "time"] = "macs") -> None:
    """A point for each threshold, with a ring round the run's own. Without halting, a level."""
    entries: dict[str, Artist] = {}
    metric = runs[0]["metric"]
    for number, run in enumerate(runs):
        if not run["sweep"]:
            score, colour = next(iter(run["splits"].values()))[metric], line_style(number)["color"]
            entries[run["name"]] = ax.axhline(score, color=colour, linestyle="--", linewidth=1)
            continue
        thresholds, x, y = _columns(run["sweep"]["points"], "threshold", f"{saving}_saved", metric)
        style, own = line_style(number), thresholds.index(run["threshold"])
        (entries[run["name"]],) = ax.plot(x, y, **style)
        ax.scatter(x[own], y[own], s=90, facecolor="none", edgecolor=style["color"])
        if not any(earlier["sweep"] for earlier in runs[:number]):
            _name_thresholds(ax, thresholds, x, y, style["color"] if len(runs) > 1 else GREY)
    ax.margins(0.08, 0.15)
    low, high = ax.get_ylim()
    spare = max(_LEAST_RANGE[metric] - (high - low), 0)
    ax.set_ylim(low - 0.75 * spare, high + 0.25 * spare)
    ax.xaxis.set_major_formatter(percentages())
    ax.set_xlabel(f"{'MACs' if saving == 'macs' else 'time'} saved against threshold 1")
    _label_metric(ax, metric)
    _finish(ax, entries)


def plot_savings(ax: Axes, runs: Runs) -> None:
    """What became of the MACs of a model that runs every expert at every step."""
    firsts = [next(iter(run["splits"].values())) for run in runs]
    halting, sparsity = map(np.array, _columns(firsts, "saved_by_halting", "saved_by_sparsity"))
    parts = {
        "computed": (1 - halting - sparsity, COLOURS[0], "white"),
        "saved by halting": (halting, COLOURS[4], "black"),
        "saved by sparsity": (sparsity, "#d9dde3", "black"),
    }
    entries, left = dict[str, Artist](), np.zeros(len(runs))
    for name, (shares, colour, ink) in parts.items():
        bars = ax.barh(range(len(runs)), shares, 0.6, left, color=colour)
        labels = [f"{share:.0%}" if share > 0.06 else "" for share in shares]
        ax.bar_label(bars, labels, label_type="center", color=ink)
        entries[name], left = bars[0], left + shares
    ax.set_yticks(range(len(runs)), [printable(run["name"]) for run in runs], **LITERAL)
    ax.xaxis.set_major_formatter(percentages())
    ax.set(xlabel="MACs, of every expert at every step", xlim=(0, 1), ylim=(len(runs) - 0.4, -0.6))
    tight = {"handlelength": 1, "columnspacing": 1, "handletextpad": 0.4}
    add_legend(
        ax, entries, loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, **tight
    )


def plot_scores(ax: Axes, runs: Runs) -> None:
    """Logic accuracy by operator count, with the paper's on the published pairs."""
    entries: dict[str, Artist] = {}
    paper: dict[str, dict[int, float]] = {}
    for number, run in enumerate(runs):
        splits = splits_by_operators(run)
        accuracy = [split["accuracy"] for split in splits.values()]
        (entries[run["name"]],) = ax.plot(list(splits), accuracy, **line_style(number))
        for count, split in splits.items():
            for model, score in (split["paper"] or {"scores": {}})["scores"].items():
                paper.setdefault(f"paper's {model}", {})[count] = score
    for (label, scores), dashes in zip(paper.items(), ("-", "--", ":"), strict=False):
        (entries[label],) = ax.plot(list(scores), list(scores.values()), dashes, color=GREY)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    _mark_end_of_training(ax)
    ax.set(xlabel="operator count", ylim=(0, 1.03))
    _label_metric(ax, "accuracy")
    _finish(ax, entries)


def plot_expert_load(
    ax: Axes, run: RunNumbers, router: str, by: Literal["step", "difficulty"] = "step"
) -> QuadMesh:
    """Each expert's share of the choices. The result serves for a colour bar."""
    found = run["routers"][router]
    load = np.array(found[f"load_by_{by}"])
    rows = range(1, len(load) + 1) if by == "step" else found["difficulties"]
    most = max(np.max(found["load_by_step"]), np.max(found["load_by_difficulty"]))
    edges = np.arange(found["experts"] + 1) - 0.5, np.arange(len(load) + 1) - 0.5
    shown = np.ma.masked_equal(load, 0)
    mesh = ax.pcolormesh(*edges, shown, cmap=SHADES, vmin=0, vmax=most, edgecolor="white", lw=0.5)
    ax.set_xticks(range(0, found["experts"], -(-found["experts"] // 12)))
    stride = -(-len(load) // 14)
    ax.set_yticks(range(0, len(load), stride), [f"{row:g}" for row in rows][::stride])
    ax.set(xlabel="expert", ylabel="step" if by == "step" else run["difficulty"])
    ax.set_ylim(len(load) - 0.5, -0.5)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return mesh


def plot_particular_tokens(ax: Axes, run: RunNumbers, router: str) -> None:
    """The co-occurrence table: each token, with the share of its steps that chose the expert."""
    experts = run["routers"][router]["particular_tokens"]
    for expert, tokens in enumerate(experts):
        ax.axhspan(expert - 0.5, expert + 0.5, color="white" if expert % 2 else "#f1f3f5", lw=0)
        for rank, entry in enumerate(tokens, start=1):
            ax.text(rank - 0.2, expert, printable(entry["token"]), va="center", **LITERAL)
            share = f"{entry['share']:.0%}"
            ax.text(rank - 0.24, expert, share, va="center", ha="right", color=GREY, size="x-small")
    ax.set_xticks(range(1, PARTICULAR_TOKENS + 1))
    ax.set_yticks(range(len(experts)))
    ax.set(xlim=(0.45, PARTICULAR_TOKENS + 0.5), ylim=(len(experts) - 0.5, -0.5))
    ax.set(xlabel="rank", ylabel="expert")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def plot_training(ax: Axes, runs: Runs, curve: str = "loss") -> None:
    """`curve` is one of `CURVES`."""
    entries: dict[str, Artist] = {}
    for number, run in enumerate(runs):
        if points := run["training"].get(curve):
            x, y, style = points["updates"], points["values"], line_style(number)
            (entries[run["name"]],) = ax.plot(x, y, markevery=-(-len(x) // 15), **style)
    if curve.endswith("accuracy"):
        ax.yaxis.set_major_formatter(percentages())
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    ax.set(xlabel="update", ylabel=CURVES[curve])
    _finish(ax, entries)


def splits_by_operators(run: RunNumbers) -> dict[int, dict[str, Any]]:
    """Logic's `test7` and its like, by their number."""
    if run["task"] != "logic":
        return {}
    numbered = {name.removeprefix("test"): split for name, split in run["splits"].items()}
    return dict(sorted((int(n), split) for n, split in numbered.items() if n.isdecimal()))


def _stacks(runs: Runs) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """The label, style and depths of each stack of each run."""
    for number, run in enumerate(runs):
        for stack, depth in run["depth"].items():
            words = [run["name"]] * (len(runs) > 1) + [stack] * (len(run["depth"]) > 1)
            # Colour tells the runs apart or, if there is only one, its stacks.
            colour = number if len(runs) > 1 else int(stack == "decoder")
            yield ", ".join(words), line_style(colour, stack), depth


def _columns(rows: Sequence[dict[str, Any]], *keys: str) -> list[list[Any]]:
    return [[row[key] for row in rows] for key in keys]


def _depth_range(runs: Runs) -> tuple[float, float]:
    return 0, 1.05 * max(run["steps"] for run in runs)


def _name_thresholds(
    ax: Axes, thresholds: list[float], x: list[float], y: list[float], colour: str
) -> None:
    """From the highest down, leaving out any that would be written over another."""
    named: list[float] = []
    for threshold, saved, quality in reversed(list(zip(thresholds, x, y, strict=True))):
        if all(abs(saved - other) > _LABELLED_GAP * np.ptp(x) for other in named):
            named.append(saved)
            offset = (0, -12 if quality == min(y) < y[-1] else 7)  # Clear of a falling line.
            label = ax.annotate(
                f"{threshold:g}", (saved, quality), offset, textcoords="offset points"
            )
            label.set(ha="center", size="small", color=colour)


def _mark_end_of_training(ax: Axes) -> None:
    ax.axvline(MOST_TRAINING_OPERATORS + 0.5, color=GREY, linestyle=":", linewidth=0.8)


def _label_metric(ax: Axes, metric: str) -> None:
    ax.set_ylabel(METRICS[metric])
    if metric == "accuracy":
        ax.yaxis.set_major_formatter(percentages())


def _finish(ax: Axes, entries: dict[str, Artist]) -> None:
    ax.grid(True)
    add_legend(ax, entries)
