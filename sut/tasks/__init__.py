"""Tasks: text in, examples and a metric out."""

from collections.abc import Sequence
from pathlib import Path

from sut.config import Config
from sut.errors import UserError, quote
from sut.tasks.cfq.task import CfqTask
from sut.tasks.interface import Task
from sut.tasks.language import LanguageTask
from sut.tasks.logic.task import LogicTask
from sut.tasks.synthetic.connectivity import ConnectivityTask
from sut.tasks.synthetic.copying import CopyTask
from sut.tasks.synthetic.prefixes import PrefixTask
from sut.tasks.translation import TranslationTask

__all__ = ["Task", "choose_splits", "make_task"]


def make_task(config: Config, stored: Path | None = None) -> Task:
    """`stored` is a folder that `Task.store` wrote to. Without it, the task starts afresh."""
    match config.data.task:
        case "logic":
            return LogicTask(config)
        case "translation":
            return TranslationTask(config.data, stored)
        case "cfq":
            return CfqTask(config.data, stored)
        case "language":
            return LanguageTask(config.data, stored)
        case "copy":
            return CopyTask(config.data)
        case "automaton":
            return PrefixTask(config.data, stored)
        case "connectivity":
            return ConnectivityTask(config.data)


def choose_splits(task: Task, names: Sequence[str]) -> Sequence[str]:
    """The named splits, if the task has them, or all that can be scored."""
    known = ["valid", *task.test_splits]
    for name in names:
        if name not in known:
            raise UserError(f"there is no split {quote(name)}. Choose from: {', '.join(known)}.")
    return names or known
