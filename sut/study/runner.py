"""Training and scoring a study's trials, and keeping their numbers."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from pydantic import BaseModel, TypeAdapter

from sut.errors import UserError
from sut.inference.trained import TrainedModel
from sut.storage.metrics_file import read_records
from sut.storage.run_folder import RunFolder
from sut.study.design import Design, Trial, short_hash
from sut.study.workers import Workers
from sut.system.compile_cache import keeping_compiled_programs
from sut.system.environment import environment
from sut.system.files import write_output
from sut.system.printable import printable
from sut.system.text import read_text
from sut.training.assembly import claimed_trainer

# The numbers of one trial, as plain JSON.
Row = dict[str, Any]
_LEFT_OUT = ("macs_by_component", "macs_without_sparsity")


class _StoredScores(BaseModel):
    examples: int
    macs: float


class _StoredRow(BaseModel):
    """What the tables need of a row that is read back."""

    splits: dict[str, _StoredScores]


def run_study(
    design: Design, trials: Sequence[Trial], results: Path, runs: Path, workers: Workers
) -> list[Row]:
    """Rows that `results` already holds are kept, and each new one is added to it at once."""
    stored = _read_rows(results)

    def row_of(trial: Trial) -> Row | None:
        recipe = _recipe(design, trial)
        return next((row for row in stored if _answers(row, recipe, design.splits)), None)

    by_run: dict[str, dict[str, Trial]] = {}  # Trials that share a run go to one worker.
    for trial in trials:
        if row_of(trial) is None:
            by_run.setdefault(trial.identity, {}).setdefault(design.tests.get(trial.arm, ""), trial)
    jobs = [(design, list(group.values()), runs / name) for name, group in by_run.items()]
    for rows in workers.run(_train_and_score, jobs):
        stored += rows
        _write_rows(results, stored)
    return [(row_of(trial) or {}) | _label(trial) for trial in trials]


def _train_and_score(design: Design, trials: Sequence[Trial], folder: Path) -> list[Row]:
    first, run, rows = trials[0], RunFolder(folder), []
    name = printable(f"{first.arm} {first.level}")
    print(f"study: {name}, seed {first.config.train.seed}", file=sys.stderr)
    with keeping_compiled_programs():
        with claimed_trainer(first.config, run) as trainer:
            trainer.train()
        for trial in trials:
            task = trainer.task if trial.tested.data == trial.config.data else None
            model = TrainedModel.open(run.path, design.tests.get(trial.arm, "").split(), task)
            found = _measure(model, run, design) | {"settings": trial.changes}
            rows.append(_label(trial) | _recipe(design, trial) | found)
    jax.clear_caches()  # Or the programs of a long study would fill the memory.
    return rows


def _label(trial: Trial) -> Row:
    return {"arm": trial.arm, "level": trial.level, "seed": trial.config.train.seed}


def _recipe(design: Design, trial: Trial) -> Row:
    settings = design.tests.get(trial.arm, "")
    recipe = {"run": trial.identity, "test_settings": settings, "limit": design.limit}
    if trial.tested_contents != trial.contents:
        recipe["test_data"] = short_hash(trial.tested_contents)
    return recipe


def _answers(row: Row, recipe: Row, splits: Sequence[str]) -> bool:
    return recipe.items() <= row.items() and row["splits"].keys() >= set(splits)


def _measure(model: TrainedModel, run: RunFolder, design: Design) -> Row:
    log = read_records(run.metrics)  # A log that failed leaves its measures unknown.
    intervals = np.diff([0, *(record["update"] for record in log)])
    seconds = intervals @ [record.get("seconds_per_update", 0) for record in log]
    whole = bool(log) and log[-1]["update"] == run.checkpoints.updates()[-1]
    loads = log[-1].get("expert_load", {}).values() if whole else []
    return {
        "parameters": sum(weight.size for weight in model.weights.values()),
        "training_minutes": seconds / 60 if whole else None,
        "training_macs": sum(record.get("macs", 0) for record in log) if whole else None,
        "busiest_expert": max((max(load) * len(load) for load in loads), default=None),
        "splits": {
            name: {key: x for key, x in found.scores.items() if key not in _LEFT_OUT}
            for name, found in model.evaluate(design.splits, design.limit).items()
        },
        **environment(),
    }


def _read_rows(path: Path) -> list[Row]:
    try:
        rows = json.loads(read_text(path)) if path.exists() else []
        TypeAdapter(list[_StoredRow]).validate_python(rows)
        return rows
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged. Repair it, or delete it to start again.") from error


def _write_rows(path: Path, rows: Sequence[Row]) -> None:
    """One to a line, with no more digits than mean anything."""
    rounded = json.loads(
        json.dumps(rows, default=str), parse_float=lambda text: float(f"{float(text):.5g}")
    )
    write_output(path, ("[\n" + ",\n".join(map(json.dumps, rounded)) + "\n]\n").encode())
