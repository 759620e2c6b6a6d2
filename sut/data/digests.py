"""The SHA-256 of files, remembered for as long as the file system shows no change to them."""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sut.system.files import replace_file

_WORTH_A_WAIT = 2**22  # Bytes.
_TICK, _COARSE_TICK = 0.05, 2  # Seconds. Some file systems keep only whole ones.


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_digests(paths: Sequence[Path], memo: Path) -> list[str]:
    """`memo` is a file for what is remembered. If that is lost, the files are only read again."""
    known: dict[str, str] = {}
    with suppress(OSError, ValueError, TypeError):
        known = dict(json.loads(memo.read_bytes()))
    found, kept = [], {}
    for path in paths:
        stamp = _stamp(path)
        is_settled = stamp in known or _is_settled(path)
        found.append(known.get(stamp) or digest(path))
        if is_settled:
            kept[stamp] = found[-1]
    if kept.keys() - known.keys():
        names = {path.name for path in paths}
        others = {x: value for x, value in known.items() if x.partition("/")[0] not in names}
        with suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            replace_file(memo, json.dumps(others | kept).encode())
    return found


def _stamp(path: Path) -> str:
    """A program can put back the time of modification, but not that of the change."""
    status = path.stat()
    return f"{path.name}/{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _is_settled(path: Path) -> bool:
    """A second write within one tick of the file system's clock would leave the same stamp."""
    status = path.stat()
    tick = _TICK if status.st_ctime_ns % 10**9 else _COARSE_TICK
    wait = min(status.st_ctime + tick - time.time(), tick)
    if wait > 0 and status.st_size < _WORTH_A_WAIT:
        return False
    time.sleep(max(wait, 0))
    return True
