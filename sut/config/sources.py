"""Hashes of the code of users' own parts, by which a run can tell that it has changed."""

import hashlib
import inspect
import re
import sys
from contextlib import suppress
from pathlib import Path

_OURS = ("sut", "flax", "builtins", "abc", "typing")
_MAIN_BLOCK = re.compile(r"^if __name__ == .__main__.:.*(\n([ \t#].*)?)*", re.MULTILINE)


def hash_source(part: type) -> str:
    """Of each file that defines the class or a base of it."""
    sources = [_source(x) for x in part.__mro__ if x.__module__.partition(".")[0] not in _OURS]
    return hashlib.sha256("\0".join(sources).encode()).hexdigest()


def _source(part: type) -> str:
    return _importable_text(part.__module__) + _methods(part)


def _importable_text(module: str) -> str:
    """Without what only a script does, so that a script and the same file as a plugin agree."""
    try:
        text = Path(inspect.getfile(sys.modules[module])).read_text("utf-8", "replace")
    except (KeyError, OSError, TypeError):  # A notebook has no file.
        return ""
    if module == "__main__" and not _MAIN_BLOCK.search(text):
        return ""  # Nothing tells the part's helpers from what the script does with it.
    return _MAIN_BLOCK.sub("", text)


def _methods(part: type) -> str:
    methods = []
    for member in vars(part).values():
        with suppress(OSError, TypeError):
            methods.append(inspect.getsource(member))
    return "".join(methods)
