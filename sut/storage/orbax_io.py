"""Orbax, made to take every local path literally, and to leave the reporting of failures to us."""

import atexit
import logging
import pathlib
import re
import shutil
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Self

from etils.epath.gpath import PosixGPath  # type: ignore[import-untyped]
from orbax.checkpoint import v1 as ocp

_SETTLING_SECONDS = 5


class LiteralPath(PosixGPath):
    """Etils' own path treats `[2026]` in a folder's name as a pattern, and `/gs/x` as a bucket."""

    _uri_scheme = None

    def glob(self, pattern: str) -> Iterator[Self]:
        return map(type(self), pathlib.Path(self).glob(pattern))


def is_bucket(path: pathlib.Path) -> bool:
    return not isinstance(path, pathlib.Path)


def needs_a_link(path: pathlib.Path) -> bool:
    """TensorStore takes a backslash for a slash and needs UTF-8, and Orbax rewrites any `gs:/`."""
    return not is_bucket(path) and bool(re.search(r"\\|gs:/|\.__lock/|[\udc80-\udcff]", str(path)))


@contextmanager
def orbax(checkpoint: pathlib.Path) -> Iterator[pathlib.Path]:
    """For calls to Orbax, which are to be given the path that this yields."""
    context = ocp.Context()
    if not str(checkpoint).startswith("gs://"):
        context.file.path_class = LiteralPath
        if is_bucket(checkpoint):  # A local folder that stands for one.
            context.atomicity.mode = ocp.options.AtomicityMode.COMMIT_FILE
    with _quiet(), context:
        if needs_a_link(checkpoint):
            checkpoint = _link_to(checkpoint.parent) / checkpoint.name
        try:
            yield checkpoint
        except Exception:
            _wait_for_threads()
            raise


@cache
def _link_to(folder: pathlib.Path) -> pathlib.Path:
    """It lasts as long as the process, since a save goes on in the background."""
    atexit.register(shutil.rmtree, scratch := tempfile.mkdtemp(), ignore_errors=True)
    (link := pathlib.Path(scratch, "checkpoints")).symlink_to(folder)
    return link


@contextmanager
def _quiet() -> Iterator[None]:
    """When a call fails, each of its threads and tasks would print a traceback of the error."""
    _ignore_late_callbacks()
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "coroutine .* was never awaited")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


@cache
def _ignore_late_callbacks() -> None:
    """TensorStore's threads report to the event loop of a failed call, at any time after it."""
    report = sys.unraisablehook

    def hook(failure: Any) -> None:
        # The reads that Orbax abandoned fail in turn, once they are collected.
        code = getattr(failure.object, "cr_code", None)
        is_abandoned = code is not None and "orbax" in code.co_filename
        if not is_abandoned and str(failure.exc_value) != "Event loop is closed":
            report(failure)

    sys.unraisablehook = hook


def _wait_for_threads() -> None:
    """Orbax raises the first failure at once, while its other threads go on writing."""
    deadline = time.monotonic() + _SETTLING_SECONDS
    for thread in threading.enumerate():
        if type(thread).__module__.startswith("orbax"):
            threading.Thread.join(thread, max(deadline - time.monotonic(), 0))  # Its own raises.
