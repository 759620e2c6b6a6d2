"""Tasks: text in; examples, extra losses and metrics out."""

from collections.abc import Sequence
from pathlib import Path

from sut.config import Config
from sut.errors import UserError, quote
from sut.tasks.interface import Task

__all__ = ["Task", "choose_splits", "make_task"]


def make_task(config: Config, stored: Path | None = None) -> Task:
    """`stored` is a folder that `Task.store` wrote to. Without it, the task starts afresh."""
    return config.data.part("task").build(config, stored)


def choose_splits(task: Task, names: Sequence[str]) -> Sequence[str]:
    """The named splits, if the task has them, or all that can be scored."""
    known = ["valid", *task.test_splits]
    for name in names or known:
        _require_paths(task, name)
        if name not in known:
            raise UserError(f"there is no split {quote(name)}. Choose from: {', '.join(known)}.")
    return names or known


def _require_paths(task: Task, split: str) -> None:
    """Without its path, a task would say that there is no such split, or make other data."""
    for key in ("path", "valid", "train") if split == "valid" else ("path", "test"):
        if files := task.withheld.get(key):
            names = ", ".join(file.name for file in files)
            raise UserError(
                f"an export does not keep the paths of its data. To score {split}, give "
                f"data.{key}=PATH, which had {quote(names)}."
            )
