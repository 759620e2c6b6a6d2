"""Running one model to get all that a report says of it."""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from sut.config_files import flatten
from sut.errors import UserError
from sut.inference.sweep import savings, sweep_split
from sut.inference.tracing import Trace, add_usage
from sut.inference.trained import Split, TrainedModel
from sut.report.history import read_history
from sut.report.published import published_scores
from sut.report.statistics import Pool, summarise_depth, summarise_router
from sut.report.subjects import Verdict, difficulty, judge
from sut.storage.run_folder import RunFolder

# Plain JSON, laid out as docs/report.md says. The plots need nothing else.
RunNumbers = dict[str, Any]
_HANDY_LENGTH = 24  # Long enough to show a pattern, and short enough for a column of a paper.


class Example(NamedTuple):
    """One input, run at each threshold."""

    origin: str
    reference: str | None  # None for an input of the user's.
    traces: list[Trace]
    verdicts: list[Verdict | None]


class Findings(NamedTuple):
    numbers: RunNumbers
    examples: list[Example]  # Those most worth showing come first.
    drawn: list[Trace]  # The ones that become figures.


class _Line(NamedTuple):
    origin: str
    text: str
    reference: str | None = None
    length: int = 0


class Study:
    """Making one reads and checks everything. `run` is the slow part."""

    def __init__(
        self,
        name: str,
        path: str | PathLike[str],
        overrides: Sequence[str],
        splits: Sequence[str],
        limit: int | None,
        inputs: Sequence[str],
    ) -> None:
        self.name = name
        self.model = TrainedModel.open(path, overrides)
        self.history = read_history(RunFolder(path).metrics)
        self.splits = [s for s in self.model.read_splits(splits, limit).values() if any(s.ids)]
        if not self.splits:
            raise UserError(f"there are no examples in these splits of {path}. Choose another.")
        if not all(self.model.encode(inputs, "--input")):
            raise UserError("an --input is blank. Give it some text, or leave it out.")
        self.own_lines = [_Line("your input", text) for text in inputs]

    def run(
        self, thresholds: Sequence[float], examples: int, say: Callable[[str], None]
    ) -> Findings:
        model, config = self.model, self.model.config
        halts, threshold = config.model.halting, config.model.threshold
        thresholds = sorted({*thresholds, threshold, 1.0}) if halts else [threshold]
        numbers: RunNumbers = {
            "name": self.name,
            "task": config.data.task,
            "metric": model.task.metric,
            "parameters": sum(weight.size for weight in model.weights.values()),
            "updates": model.updates,
            "device": model.layout.describe(),
            "steps": config.model.steps,
            "halting": halts,
            "threshold": threshold,
            "thresholds": thresholds,
            **self._survey(say),
            "sweep": None,
            "training": self.history,
            "config": flatten(config),
        }
        if halts:
            first = self.splits[0]
            points = sweep_split(model, first, thresholds, say)
            numbers["sweep"] = {"split": first.name, "points": points}
        say("tracing examples")
        shown = self._examples([*self.own_lines, *self._choose_lines(examples)], thresholds)
        own = thresholds.index(threshold)
        drawn = [example.traces[own] for example in shown[: len(self.own_lines) or 1]]
        return Findings(numbers | {"traces": [trace.as_json() for trace in drawn]}, shown, drawn)

    def _survey(self, say: Callable[[str], None]) -> dict[str, Any]:
        """Scores, depths and experts at the model's own threshold."""
        model, config = self.model, self.model.config
        splits, traces, usages = {}, [], []
        for split in self.splits:
            say(f"scoring {split.name}")
            answers = list(model.answer_split(split))
            scores = model.score_answers(split, answers).scores
            splits[split.name] = {
                **scores,
                **savings(scores),
                "size": split.size,
                "note": model.task.test_splits.get(split.name, ""),
                "paper": published_scores(config.data, split.name, split.size),
            }
            traced = model.trace_answers(split.inputs, split.ids, answers)
            traces += [trace for trace in traced.traces if trace.stacks]
            usages.append(traced.usage)
        usage = add_usage(usages)
        scale = difficulty(config.data.task, traces)
        pools = {stack: Pool.of(traces, stack, scale.values) for stack in traces[0].stacks}
        return {
            "splits": splits,
            "difficulty": scale.name,
            "depth": {
                stack: summarise_depth(pool, config.data.task, config.model.steps)
                for stack, pool in pools.items()
            },
            "routers": {
                f"{stack}/{router}": summarise_router(pool, router, usage[stack][router])
                for stack, pool in pools.items()
                for router in pool.experts
            },
        }

    def _choose_lines(self, count: int) -> list[_Line]:
        """An input of a handy length, the longest, then a random one from each split in turn."""
        rng = np.random.default_rng(0)
        turns = [
            (turn, _line(split, place))
            for split in self.splits
            for turn, place in enumerate(rng.permutation(len(split.ids)))
            if split.ids[place]
        ]
        lines = [line for _, line in sorted(turns, key=lambda pair: pair[0])]
        lines.insert(0, lines.pop(np.argmax([line.length for line in lines])))
        lines.insert(0, lines.pop(np.argmin([abs(line.length - _HANDY_LENGTH) for line in lines])))
        return lines[:count]

    def _examples(self, lines: list[_Line], thresholds: Sequence[float]) -> list[Example]:
        texts, task = [line.text for line in lines], self.model.task
        by_threshold = [self.model.trace(texts, threshold) for threshold in thresholds]
        return [
            Example(
                origin,
                reference,
                traces,
                [None if reference is None else judge(task, t.output, reference) for t in traces],
            )
            for (origin, _, reference, _), *traces in zip(lines, *by_threshold, strict=True)
        ]


def _line(split: Split, place: int) -> _Line:
    return _Line(split.name, split.inputs[place], split.references[place], len(split.ids[place]))
