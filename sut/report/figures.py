"""Which figures a report has, and turning each into a PDF, SVG or PNG."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sut.inference.tracing import Trace
from sut.report import plots, step_plots
from sut.report.analysis import Findings, RunNumbers
from sut.report.model_description import rule_words
from sut.report.statistics import PARTICULAR_TOKENS
from sut.report.style import LITERAL, SETTINGS, percentages, router_title
from sut.report.summary import cost_stages, splits_by_difficulty, swept
from sut.system.printable import printable

# Sizes are in inches.
_SIZE = (4.2, 3.0)
_CELL_WIDTH, _CELL_HEIGHT, _LETTER_WIDTH = 0.27, 0.2, 0.075
_GRID_CELL, _MAX_MAP_HEIGHT = 0.22, 6.4
_MAX_TOKENS_ACROSS = 32
_NO_DATE = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


class Picture:
    """A figure, drawn when it is asked for. A notebook shows it inline."""

    def __init__(self, draw: Callable[[Figure], Any], size: tuple[float, float] = _SIZE) -> None:
        self._draw, self._size = draw, size

    def render(self, file_format: str) -> bytes:
        file = io.BytesIO()
        # Matplotlib warns of glyphs that its font lacks, but an SVG is shown in the reader's fonts.
        quiet = warnings.catch_warnings(
            action="ignore" if file_format == "svg" else None, category=UserWarning
        )
        with matplotlib.rc_context(SETTINGS), quiet:
            figure = Figure(self._size, layout="constrained")
            self._draw(figure)
            figure.savefig(file, format=file_format, metadata=_NO_DATE.get(file_format))
        return file.getvalue()

    def _repr_svg_(self) -> str:
        return self.render("svg").decode()


class Chart(NamedTuple):
    section: str
    picture: Picture
    title: str


def show(trace: Trace, quantity: str = "remaining mass") -> Picture:
    """The halting maps of one trace, folded into rows when it is long.

    `quantity` names what the halting rule keeps in `remaining`.
    """
    if not trace.stacks:
        raise ValueError("a blank input has no halting map")
    longest = max(len(part.tokens) for part in trace.stacks.values())
    across = -(-longest // -(-longest // _MAX_TOKENS_ACROSS))
    rows = [
        (stack, slice(start, start + across))
        for stack, part in trace.stacks.items()
        for start in range(0, len(part.tokens), across)
    ]

    def draw(figure: Figure) -> None:
        axes = figure.subplots(len(rows), squeeze=False)[:, 0]
        for ax, (stack, tokens) in zip(axes, rows, strict=True):
            mesh = plots.plot_halting_map(ax, trace, stack, tokens)
            ax.set_xlim(-0.5, across - 0.5)
            ax.xaxis.label.set_visible(tokens.start == 0)
        size: dict[str, Any] = {"aspect": 12, "shrink": 1 / len(rows), "pad": 0.02}
        figure.colorbar(mesh, ax=list(axes), label=quantity, ticks=[0, 0.5, 1], **size)

    steps = len(trace.first_stack.remaining)
    labels = sum(_width(trace.stacks[stack].tokens[tokens]) for stack, tokens in rows)
    height = len(rows) * (min(max(steps * _CELL_HEIGHT, 1), _MAX_MAP_HEIGHT) + 0.35) + labels
    return Picture(draw, (across * _CELL_WIDTH + 1.4, height))


def page_charts(runs: plots.Runs) -> dict[str, Chart]:
    """By file name."""
    return dict(_charts(runs))


def paper_pictures(findings: Sequence[Findings]) -> dict[str, Picture]:
    """The page's charts, and the maps and tables that it shows as HTML."""
    runs = [found.numbers for found in findings]
    pictures = {name: chart.picture for name, chart in page_charts(runs).items()}
    for number, (run, _, traces) in enumerate(findings):
        name = partial(_file_name, runs, number)
        for count, trace in enumerate(traces, start=1):
            pictures[name("halting-map", str(count))] = show(trace, rule_words(run).quantity)
        for router in run["routers"]:
            pictures[name("tokens", router)] = _token_table(run, router)
            for by in ("step", "difficulty"):
                draw = partial(_draw_load, run=run, router=router, by=by)
                pictures[name(f"load-by-{by}", router)] = Picture(draw, (4.2, 2.6))
    return pictures


def _charts(runs: plots.Runs) -> Iterator[tuple[str, Chart]]:
    def chart(
        section: str, title: str, plot: Callable[..., None], *options: str, height: float = _SIZE[1]
    ) -> Chart:
        picture = Picture(lambda f: plot(f.subplots(), runs, *options), (_SIZE[0], height))
        return Chart(section, picture, title)

    halting = any(run["halting"] for run in runs)
    difficulty = runs[0]["difficulty"]
    yield from _grid_charts(runs)
    if any(run["by_steps"] for run in runs):
        yield "score-by-steps", chart("steps", "Score by steps", step_plots.plot_score_by_steps)
    if halting:
        title = f"Depth by {difficulty}"
        yield "depth-by-difficulty", chart("depth", title, plots.plot_depth_by_difficulty)
        title = "Depth by token type"
        yield "depth-by-token-type", chart("depth", title, plots.plot_depth_by_token_type)
        yield from _word_charts(runs)
        yield "live-share", chart("depth", "Tokens live at each step", plots.plot_live_share)
        splits = list({split: None for run in runs for split in swept(run)})
        curves = len(splits) if len(runs) == 1 else len(runs)  # Each has a line of the legend.
        trade_off = partial(chart, "trade-off", height=_SIZE[1] + 0.16 * curves)
        for saving, word in (("macs", "MACs"), ("time", "time")):
            every = saving == "macs" and len(runs) == 1 and len(splits) > 1
            title = f"Score against {word} saved" + ("" if every else f" on {splits[0]}")
            yield f"trade-off-{saving}", trade_off(title, plots.plot_trade_off, saving)
        for number, split in enumerate(splits[1:] if len(runs) > 1 else [], start=2):
            title = f"Score against MACs saved on {split}"
            yield f"trade-off-macs-{number}", trade_off(title, plots.plot_trade_off, "macs", split)
    if halting or any(run["routers"] for run in runs):
        height = 0.6 + 0.4 * sum(len(cost_stages(run)) + (len(runs) > 1) for run in runs)
        yield "savings", chart("cost", "What is computed", plots.plot_savings, height=height)
    if any(len(splits_by_difficulty(run)) > 1 for run in runs):
        yield "scores", chart("scores", f"Score by {difficulty}", plots.plot_scores)
    for curve, label in plots.CURVES.items():
        idle = curve == "mean_depth" and not halting
        if not idle and any(any(run["training"].get(curve, {}).get("values", ())) for run in runs):
            title = label[0].upper() + label[1:].partition(" (")[0]
            name = f"training-{curve.replace('_', '-')}"
            yield name, chart("training", title, plots.plot_training, curve)


def _word_charts(runs: plots.Runs) -> Iterator[tuple[str, Chart]]:
    for number, run in enumerate(runs):
        for stack, depth in run["depth"].items():
            if run["halting"] and depth["by_word"]:
                draw = partial(_draw_words, run=run, stack=stack)
                picture = Picture(draw, (_SIZE[0], 0.17 * len(depth["by_word"]) + 0.9))
                title = f"Words that take the most and fewest {stack} steps"
                title += f" in {run['name']}" * (len(runs) > 1)
                yield _file_name(runs, number, "words", stack), Chart("depth", picture, title)


def _grid_charts(runs: plots.Runs) -> Iterator[tuple[str, Chart]]:
    for number, run in enumerate(runs):
        for example, grid in enumerate(run["by_steps"]["grids"] if run["by_steps"] else ()):
            columns = run["by_steps"]["columns"]
            width, height = len(grid["steps"]) * (columns + 0.5), len(grid["depths"]) / columns
            size = (_GRID_CELL * width + 0.7, _GRID_CELL * height + 0.45)
            picture = Picture(partial(_draw_grids, run=run, example=example), size)
            title = "One grid, step by step" + f", in {run['name']}" * (len(runs) > 1)
            yield _file_name(runs, number, "grid", str(example + 1)), Chart("grids", picture, title)


def _draw_grids(figure: Figure, run: RunNumbers, example: int) -> None:
    axes = figure.subplots(1, len(run["by_steps"]["grids"][example]["steps"]), squeeze=False)[0]
    meshes = [step_plots.plot_grid(ax, run, example, stage) for stage, ax in enumerate(axes)]
    options: dict[str, Any] = {"shrink": 0.9, "pad": 0.015, "ticks": MaxNLocator(5, integer=True)}
    figure.colorbar(meshes[-1], ax=list(axes), label="depth (steps)", **options)


def _draw_words(figure: Figure, run: RunNumbers, stack: str) -> None:
    plots.plot_depth_by_word(figure.subplots(), run, stack)


def _draw_load(figure: Figure, run: RunNumbers, router: str, by: Any) -> None:
    ax = figure.subplots()
    mesh = plots.plot_expert_load(ax, run, router, by)
    figure.colorbar(mesh, label="share of choices", format=percentages())


def _token_table(run: RunNumbers, router: str) -> Picture:
    experts = run["routers"][router]["particular_tokens"]
    column = max(1.5 * _width([entry["token"] for tokens in experts for entry in tokens]), 1.2)

    def draw(figure: Figure) -> None:
        ax = figure.subplots()
        plots.plot_particular_tokens(ax, run, router)
        ax.set_title(f"{printable(run['name'])}: {router_title(router)}", **LITERAL)

    return Picture(draw, (PARTICULAR_TOKENS * column + 0.6, 0.24 * len(experts) + 0.9))


def _width(tokens: Sequence[str]) -> float:
    return _LETTER_WIDTH * max((len(printable(token)) for token in tokens), default=0)


def _file_name(runs: plots.Runs, number: int, kind: str, detail: str) -> str:
    """A run goes by its number, because its name could be any text."""
    name = f"{kind}-{detail}".replace("/", "-").replace("_", "-")
    return f"run{number + 1}-{name}" if len(runs) > 1 else name
