"""Sparing a command most of Python's search for garbage, which finds little in JAX's objects."""

import atexit
import gc
import sys

_OBJECTS_BETWEEN_SEARCHES = 50_000


def collect_garbage_rarely() -> None:
    """For a whole process. Otherwise searching takes a fifth of importing, tracing and exiting."""
    gc.set_threshold(_OBJECTS_BETWEEN_SEARCHES)
    atexit.unregister(_skip_the_last_search)
    atexit.register(_skip_the_last_search)


def _skip_the_last_search() -> None:
    if "triton" not in sys.modules:  # Its bindings would print all that is left as a leak.
        gc.freeze()
