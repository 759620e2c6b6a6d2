"""Hashes of the code of users' own parts, by which a run can tell that it has changed."""

import hashlib
import inspect
import sys
from contextlib import suppress
from pathlib import Path

_OURS = ("sut", "flax", "builtins", "abc", "typing")


def hash_source(part: type) -> str:
    """Of each file that defines the class or a base of it."""
    sources = [_source(x) for x in part.__mro__ if x.__module__.partition(".")[0] not in _OURS]
    return hashlib.sha256("\0".join(sources).encode()).hexdigest()


def _source(part: type) -> str:
    file = getattr(sys.modules.get(part.__module__), "__file__", None)
    if file and part.__module__ != "__main__":
        with suppress(OSError):
            return Path(file).read_text("utf-8", "replace")
    # The rest of a script or a notebook is what the user does with the part, so only methods count.
    methods = []
    for member in vars(part).values():
        with suppress(OSError, TypeError):
            methods.append(inspect.getsource(member))
    return "".join(methods)
