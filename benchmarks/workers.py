"""Cases that live in processes of their own, and are timed in turn.

Triton compiles its kernels in Python, so threads could not compile them side by side.
"""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple


class Job(NamedTuple):
    """What a worker has built."""

    actions: dict[str, Callable[..., Any]]  # A case's action times so many calls of it.
    facts: dict[str, Any]


_actions: dict[str, Callable[..., Any]] = {}  # In a worker.


class Worker:
    """Starts `build(*arguments) -> Job` at once."""

    def __init__(self, build: Callable[..., Job], *arguments: Any) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._built = self._pool.submit(_build, build, *arguments)

    @property
    def facts(self) -> dict[str, Any]:
        """It waits for the job to be built."""
        return self._built.result()

    def do(self, action: str, *arguments: Any) -> Any:
        return self._pool.submit(_do, action, *arguments).result()

    def close(self) -> None:
        """This frees its memory on the device."""
        self._pool.shutdown()


def _build(build: Callable[..., Job], *arguments: Any) -> dict[str, Any]:
    start = time.perf_counter()
    actions, facts = build(*arguments)
    _actions.update(actions)
    return facts | {"seconds_to_build": time.perf_counter() - start}


def _do(action: str, *arguments: Any) -> Any:
    return _actions[action](*arguments)
