"""Each figure of the report, drawn on a Matplotlib axis. `runs` is `Report.runs`."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.ticker import MaxNLocator

from sut.inference.tracing import Trace
from sut.report.about import about, is_share, score_title
from sut.report.analysis import RunNumbers
from sut.report.point_labels import PointLabels, by_importance
from sut.report.statistics import PARTICULAR_TOKENS
from sut.report.style import (
    GREY,
    LITERAL,
    SHADES,
    add_legend,
    line_style,
    percentages,
)
from sut.report.summary import cost_stages, split_title, splits_by_difficulty, swept
from sut.system.printable import printable, si_count

Runs = Sequence[RunNumbers]
CURVES = {
    "loss": "training loss",
    "valid_loss": "validation loss",
    "accuracy": "training accuracy, by target",
    "valid_accuracy": "validation accuracy, whole answers",
    "mean_depth": "mean depth in training (steps)",
    "mim": "MIM loss, all routers (nats)",
}
# The least range of a trade-off's axis, so that a change in a few answers does not fill it.
_MIN_RANGE = 0.08  # Of a share, or else of the highest score.
_MAX_WORD = 20  # Characters.
_MAX_RULED_STEPS = 32  # With more, the lines between a map's cells would hide them.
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
    line = 0.8 if len(steps) <= _MAX_RULED_STEPS else 0
    mesh = ax.pcolormesh(*edges, mass, cmap=SHADES, vmin=0, vmax=1, edgecolor="white", lw=line)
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
    _mark_end_of_training(ax, runs[0])
    ax.set_xlabel(printable(runs[0]["difficulty"]), **LITERAL)
    ax.set(ylabel="mean depth (steps)", ylim=_depth_range(runs))
    finish(ax, entries)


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
    ax.set_yticks(range(len(types)), list(map(printable, types)), **LITERAL)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="depth (steps)", ylabel="token type", xlim=_depth_range(runs))
    ax.set_ylim(len(types) - 0.5, -0.5)
    finish(ax, entries)


def plot_depth_by_word(ax: Axes, run: RunNumbers, stack: str) -> None:
    """The words that take the most steps and the fewest, each with its count."""
    depth = run["depth"][stack]
    words, counts, means = _columns(depth["by_word"], "word", "count", "mean")
    ax.barh(range(len(words)), means, 0.7, color=line_style(0)["color"])
    labels = [f"{printable(x[:_MAX_WORD])} ({n:,})" for x, n in zip(words, counts, strict=True)]
    ax.set_yticks(range(len(words)), labels, **LITERAL)
    ax.axvline(depth["mean"], color=GREY, linestyle=":")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="mean depth (steps); dotted, of all tokens", ylabel="word (count)")
    ax.set(xlim=(0, run["steps"]), ylim=(len(words) - 0.5, -0.5))


def plot_live_share(ax: Axes, runs: Runs) -> None:
    entries: dict[str, Artist] = {}
    for label, style, depth in _stacks(runs):
        shares = depth["live_share"]
        (entries[label],) = ax.plot(range(1, len(shares) + 1), shares, **style)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter(percentages())
    ax.set(xlabel="step", ylabel="tokens still live", ylim=(0, 1.05))
    finish(ax, entries)


def plot_trade_off(
    ax: Axes, runs: Runs, saving: Literal["macs", "time"] = "macs", split: str | None = None
) -> None:
    """A point for each threshold, with a ring round the run's own. Without halting, a level.

    Without `split`, it is the first, but a lone run's MACs have a curve for each swept split.
    """
    entries, labels = dict[str, Artist](), PointLabels(ax)
    metric, curves = (
        runs[0]["metric"],
        list(_curves(runs, split, every=saving == "macs" and len(runs) == 1)),
    )
    for number, (label, run, name) in enumerate(curves):
        style = line_style(runs.index(run) if len(runs) > 1 else number)
        if name not in swept(run):
            level = run["splits"][name][metric]
            entries[label] = ax.axhline(level, color=style["color"], linestyle="--", linewidth=1)
            continue
        thresholds, x, y = _columns(swept(run)[name], "threshold", f"{saving}_saved", metric)
        own = thresholds.index(run["threshold"])
        (entries[label],) = ax.plot(x, y, **style)
        for point in swept(run)[name] if saving == "time" else ():
            if extremes := point.get("time_saved_range"):
                ax.hlines(point[metric], *extremes, color=style["color"], alpha=0.3, linewidth=4)
        ax.scatter(x[own], y[own], s=70, facecolor="none", edgecolor=style["color"])
        for place in dict.fromkeys([own, *by_importance(np.column_stack([x, y]))]):
            labels.add(
                f"{thresholds[place]:g}", (x[place], y[place]), size="small", color=style["color"]
            )
    ax.margins(0.09, 0.13)
    low, high = ax.get_ylim()
    spare = max(_MIN_RANGE * (1 if is_share(runs[0], metric) else abs(high)) - (high - low), 0)
    ax.set_ylim(low - 0.75 * spare, high + 0.25 * spare)
    ax.xaxis.set_major_formatter(percentages())
    ax.set_xlabel(f"{'MACs' if saving == 'macs' else 'time'} saved against threshold 1")
    label_metric(ax, runs[0])
    ax.grid(True)
    add_legend(ax, entries, loc="lower left", bbox_to_anchor=(0, 1), frameon=False, borderpad=0)


def plot_savings(ax: Axes, runs: Runs) -> None:
    """The MACs of an example, as sparsity and then halting are switched on."""
    row = 0
    for number, run in enumerate(runs):
        if len(runs) > 1:
            ax.text(0, row + 0.2, printable(run["name"]), va="center", weight="bold", **LITERAL)
            row += 1
        for name, macs, saving in cost_stages(run):
            ax.barh(row + 0.2, macs, 0.36, color=line_style(number)["color"])
            words = f"{name}: {si_count(macs)}" + f", {saving}" * bool(saving)
            ax.text(0, row - 0.05, words, va="bottom", size="small")
            row += 1
    ax.xaxis.set_major_formatter(lambda macs, _: si_count(macs))
    ax.set(xlabel="MACs for one example", yticks=[], ylim=(row - 0.4, -0.5))
    ax.spines["left"].set_visible(False)


def plot_scores(ax: Axes, runs: Runs) -> None:
    """The metric on each split that holds one level of difficulty, with any published scores."""
    entries: dict[str, Artist] = {}
    paper: dict[str, dict[float, float]] = {}
    for number, run in enumerate(runs):
        splits = splits_by_difficulty(run)
        scored = [split[run["metric"]] for split in splits.values()]
        (entries[run["name"]],) = ax.plot(list(splits), scored, **line_style(number))
        for count, split in splits.items():
            same = split["paper"] and split["paper"]["metric"] == run["metric"]
            for model, score in split["paper"]["scores"].items() if same else ():
                paper.setdefault(f"published {model}", {})[count] = score
    for (label, scores), dashes in zip(paper.items(), ("-", "--", ":"), strict=False):
        (entries[label],) = ax.plot(list(scores), list(scores.values()), dashes, color=GREY)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    _mark_end_of_training(ax, runs[0])
    ax.set_xlabel(printable(runs[0]["difficulty"]), **LITERAL)
    if is_share(runs[0], runs[0]["metric"]):
        ax.set_ylim(0, 1.03)
    label_metric(ax, runs[0])
    finish(ax, entries)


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
    ax.set_xlabel("expert")
    ax.set_ylabel("step" if by == "step" else printable(run["difficulty"]), **LITERAL)
    ax.set_ylim(len(load) - 0.5, -0.5)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return mesh


def plot_particular_tokens(ax: Axes, run: RunNumbers, router: str) -> None:
    """The co-occurrence table: each token, with the mean gate that it gives the expert."""
    experts = run["routers"][router]["particular_tokens"]
    unlisted = run["routers"][router].get("unlisted_ties", [0] * len(experts))
    for expert, tokens in enumerate(experts):
        ax.axhspan(expert - 0.5, expert + 0.5, color="white" if expert % 2 else "#f1f3f5", lw=0)
        for rank, entry in enumerate(tokens[:PARTICULAR_TOKENS], start=1):
            ax.text(rank - 0.2, expert, printable(entry["token"]), va="center", **LITERAL)
            share = f"{entry['share']:.0%}"
            ax.text(rank - 0.24, expert, share, va="center", ha="right", color=GREY, size="x-small")
        if ties := len(tokens[PARTICULAR_TOKENS:]) + unlisted[expert]:
            place = PARTICULAR_TOKENS + 0.52, expert
            ax.text(*place, f"+{ties} tied", va="center", color=GREY, size="x-small")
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
    finish(ax, entries)


def _curves(runs: Runs, split: str | None, every: bool) -> Iterator[tuple[str, RunNumbers, str]]:
    """The label, run and split of each curve of a trade-off."""
    for run in runs:
        names = list(swept(run) or run["splits"])
        if split:
            names = [split] if split in names else []
        for name in names if every and run["sweep"] else names[:1]:
            yield run["name"] if len(runs) > 1 else split_title(run, name), run, name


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


def _mark_end_of_training(ax: Axes, run: RunNumbers) -> None:
    if (most := about(run)["most_in_training"]) is not None:
        ax.axvline(most + 0.5, color=GREY, linestyle=":", linewidth=0.8)


def label_metric(ax: Axes, run: RunNumbers) -> None:
    ax.set_ylabel(printable(score_title(run, run["metric"])), **LITERAL)
    if is_share(run, run["metric"]):
        ax.yaxis.set_major_formatter(percentages())


def finish(ax: Axes, entries: dict[str, Artist]) -> None:
    ax.grid(True)
    add_legend(ax, entries)
