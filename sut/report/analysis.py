"""Running one model to get all that a report says of it."""

from collections.abc import Sequence
from functools import cache
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from sut.errors import UserError
from sut.inference.splits import Split
from sut.inference.sweep import Point, savings, sweep_split
from sut.inference.tracing import Trace, Traced, add_usage
from sut.inference.trained import TrainedModel
from sut.inference.truncation import warn_of_split
from sut.report.about import about_task
from sut.report.history import read_history
from sut.report.privacy import shared_settings, without_paths
from sut.report.progress import Progress
from sut.report.selection import (
    Levels,
    Line,
    browsable_lines,
    by_difficulty,
    harder_splits,
    thinned,
)
from sut.report.statistics import Pool, grouped, summarise_depth, summarise_router
from sut.report.steps import step_by_step
from sut.report.words import words_by_depth
from sut.storage.run_folder import RunFolder
from sut.tasks import Task
from sut.tasks.description import Verdict

# Plain JSON, laid out as docs/report.md says. The plots need nothing else.
RunNumbers = dict[str, Any]
_SMALL_MODEL = 5_000_000  # Parameters. Such a model takes longer to compile than to run.
_MIN_SWEEP_SECONDS = 1.5  # A shorter sweep is repeated, to steady its times.
_MIN_PASSES = 3  # Of any sweep, so that its times have a range.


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


class Analysis:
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
        self.own_lines = [Line("your input", text) for text in inputs]
        self.model = self.model.recording(_padded_length(self.model, self.splits))
        self.described = self.model.task.describe()
        self.levels = {split.name: self._levels(split) for split in self.splits}
        scale = self.described.difficulty
        self._thins = not splits  # Those that the user names are all swept, and whole.
        others = list(self.levels)[1:]
        if self._thins:
            others = harder_splits(self.levels, scale.most_in_training if scale else None)
        self.swept = [self.splits[0].name, *others] if self.model.config.model.halting else []

    @property
    def stages(self) -> int:
        """How many times `run` begins one."""
        return len(self.splits) + len(self.swept) + 1

    def run(self, thresholds: Sequence[float], examples: int, progress: Progress) -> Findings:
        model, config = self.model, self.model.config
        halts, threshold = config.model.halting, config.model.threshold
        thresholds = sorted({*thresholds, threshold, 1.0}) if halts else [threshold]
        scores, traced = {}, {}
        for split in self.splits:
            progress.begin(f"{self.name}: scoring {split.name}")
            scores[split.name], traced[split.name] = self._score(split)
        numbers: RunNumbers = {
            "name": self.name,
            "task": config.data.task,
            "about": without_paths(about_task(config.data.task, model.task), config),
            "metric": model.task.metric,
            "parameters": model.parameters,
            "updates": model.updates,
            "device": model.partitioner.describe(),
            "steps": config.model.steps,
            "halting": halts,
            "threshold": threshold,
            "thresholds": thresholds,
            "splits": without_paths(scores, config),
            "hardest": next(reversed(by_difficulty(self.levels)), None),
            **self._summarise(list(traced.values())),
            "sweep": self._sweep(thresholds, traced, progress) if halts else None,
            "training": self.history,
            "config": shared_settings(config),
        }
        progress.begin(f"{self.name}: tracing examples")
        lines = browsable_lines(self.splits, examples)
        shown = self._examples(self.own_lines, thresholds, reading=False)
        shown += self._examples(lines, thresholds, model.task.scored_by_likelihood)
        own = thresholds.index(threshold)
        drawn = [example.traces[own] for example in shown[: len(self.own_lines) or 1]]
        numbers["by_steps"] = step_by_step(model, self.splits, drawn)
        return Findings(numbers | {"traces": [trace.as_json() for trace in drawn]}, shown, drawn)

    def _levels(self, split: Split) -> Levels:
        scale, pairs = self.described.difficulty, zip(split.inputs, split.ids, strict=True)
        return np.array([scale.of(line) if scale else len(ids) for line, ids in pairs if ids])

    def _score(self, split: Split) -> tuple[dict[str, Any], Traced]:
        """At the model's own threshold."""
        model = self.model
        answers = list(model.answer_split(split))
        scores = model.score_answers(split, answers).scores
        warn_of_split(model.config, split.name, scores)
        scores |= savings(scores) | {
            "size": split.size,
            "note": {**model.task.test_splits, **self.described.splits}.get(split.name, ""),
            "paper": _published(model.task, split),
        }
        return scores, model.trace_answers(split.inputs, split.ids, answers)

    def _summarise(self, splits: Sequence[Traced]) -> dict[str, Any]:
        """Depths and experts, with the splits pooled."""
        traces = [trace for split in splits for trace in split.traces if trace.stacks]
        usage, scale = add_usage([split.usage for split in splits]), self.described.difficulty
        levels = grouped(np.concatenate(list(self.levels.values())), keep_few=scale is not None)
        steps = self.model.config.model.steps
        pools = {stack: Pool.of(traces, stack, levels) for stack in traces[0].stacks}
        return {
            "difficulty": scale.name if scale else "input length in tokens",
            "depth": {
                stack: summarise_depth(pool, self.described.token_types, steps)
                | {"by_word": words_by_depth([trace.stacks[stack] for trace in traces])}
                for stack, pool in pools.items()
            },
            "routers": {
                f"{stack}/{router}": summarise_router(pool, router, usage[stack][router])
                for stack, pool in pools.items()
                for router in pool.experts
            },
        }

    def _sweep(
        self, thresholds: Sequence[float], traced: dict[str, Traced], progress: Progress
    ) -> dict[str, Any]:
        model, splits = self.model, {split.name: split for split in self.splits}
        found: dict[str, list[Point]] = {}
        min_seconds = _MIN_SWEEP_SECONDS / len(thresholds)
        for name in self.swept:
            progress.begin(f"{self.name}: sweeping {len(thresholds)} thresholds on {name}")
            split = splits[name]
            if found and self._thins:
                split = thinned(split, traced[name].traces, model.task)
            found[name] = sweep_split(
                model, split, thresholds, progress.say, min_seconds, _MIN_PASSES
            )
        return {"split": self.swept[0], "points": found.pop(self.swept[0]), "others": found}

    def _examples(
        self, lines: list[Line], thresholds: Sequence[float], reading: bool
    ) -> list[Example]:
        model, task, texts = self.model, self.model.task, [line.text for line in lines]
        ids = model.encode(texts)
        # Not `trace`, which would warn of truncated answers again at each threshold.
        by_threshold = [
            model.trace_answers(texts, ids, model.answer(ids, t, reading), t).traces
            for t in thresholds
        ]

        @cache  # Most thresholds give the same answer.
        def judge(output: str, reference: str | None) -> Verdict | None:
            return None if reference is None or reading else task.judge(output, reference)

        return [
            Example(origin, reference, traces, [judge(t.output, reference) for t in traces])
            for (origin, _, reference, _), *traces in zip(lines, *by_threshold, strict=True)
        ]


def _padded_length(model: TrainedModel, splits: Sequence[Split]) -> int:
    """What to pad a small model's inputs to, or 0 to batch them as `sut eval` does."""
    if model.parameters > _SMALL_MODEL:
        return 0
    lengths = [len(ids) for split in splits for ids in split.ids if ids]
    return -(-min(max(lengths), 4 * int(np.median(lengths))) // 8) * 8


def _published(task: Task, split: Split) -> dict[str, Any] | None:
    found = task.published(split.name)
    if found is None or found.size != split.size:
        return None
    return {"source": found.source, "metric": found.metric, "scores": dict(found.scores)}
