"""Training and scoring a study's trials, and keeping their numbers."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.study.design import Design, Trial
from benchmarks.timing import environment
from sut.data.text import read_lines, read_text
from sut.errors import UserError
from sut.inference.trained import TrainedModel
from sut.storage.folder import replace_text
from sut.storage.run_folder import RunFolder
from sut.tasks import choose_splits, make_task
from sut.training.loop import claimed_trainer

# The numbers of one trial, as plain JSON.
Row = dict[str, Any]
_LEFT_OUT = ("macs_by_component", "macs_without_sparsity")


def run_study(design: Design, trials: Sequence[Trial], results: Path, runs: Path) -> list[Row]:
    """Rows that `results` already holds are kept, and each new one is added to it at once."""
    for trial in trials:  # A mistake must show now, and not after hours of training.
        choose_splits(make_task(trial.tested), design.splits)
    stored, rows = _read_rows(results), []
    for trial in trials:
        settings = design.tests.get(trial.arm, "")
        label = {"arm": trial.arm, "level": trial.level, "seed": trial.config.train.seed}
        recipe = {"run": trial.identity, "test_settings": settings, "limit": design.limit}
        row = next((row for row in stored if _answers(row, recipe, design.splits)), None)
        if row is None:
            print(f"study: {trial.arm} {trial.level}, seed {label['seed']}", file=sys.stderr)
            run = RunFolder(runs / trial.identity)
            with claimed_trainer(trial.config, run) as trainer:
                trainer.train()
            task = trainer.task if trial.tested.data == trial.config.data else None
            model = TrainedModel.open(run.path, settings.split(), task)
            row = label | recipe | _measure(model, run, design) | {"settings": trial.changes}
            stored.append(row)
            _write_rows(results, stored)
            jax.clear_caches()  # Or the programs of a long study would fill the memory.
        rows.append(row | label)
    return rows


def _answers(row: Row, recipe: Row, splits: Sequence[str]) -> bool:
    return recipe.items() <= row.items() and row["splits"].keys() >= set(splits)


def _measure(model: TrainedModel, run: RunFolder, design: Design) -> Row:
    log = [json.loads(line) for line in read_lines(run.metrics)]
    intervals = np.diff([0, *(record["update"] for record in log)])
    seconds = intervals @ [record["seconds_per_update"] for record in log]
    loads = log[-1]["expert_load"].values()
    return {
        "parameters": sum(weight.size for weight in model.weights.values()),
        "training_minutes": seconds / 60,
        "busiest_expert": max((max(load) * len(load) for load in loads), default=None),
        "splits": {
            name: {key: x for key, x in found.scores.items() if key not in _LEFT_OUT}
            for name, found in model.evaluate(design.splits, design.limit).items()
        },
        **environment(),
    }


def _read_rows(path: Path) -> list[Row]:
    try:
        return [dict(row) for row in json.loads(read_text(path))] if path.exists() else []
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged. Repair it, or delete it to start again.") from error


def _write_rows(path: Path, rows: Sequence[Row]) -> None:
    """One to a line, with no more digits than mean anything."""
    rounded = json.loads(json.dumps(rows), parse_float=lambda text: float(f"{float(text):.5g}"))
    replace_text(path, "[\n" + ",\n".join(map(json.dumps, rounded)) + "\n]\n")
