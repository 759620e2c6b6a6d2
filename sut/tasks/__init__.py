"""Tasks: text in, examples and a metric out."""

from collections.abc import Callable

from sut.config import Config
from sut.tasks.interface import Task
from sut.tasks.logic.task import LogicTask

__all__ = ["Task", "make_task"]

_TASKS: dict[str, Callable[[Config], Task]] = {"logic": LogicTask}


def make_task(config: Config) -> Task:
    return _TASKS[config.data.task](config)
