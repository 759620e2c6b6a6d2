"""Turning a long text into arrays on disk, a batch at a time, in a way that survives a kill."""

import json
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

BATCH_CHARACTERS = 2**21
_AHEAD = 2  # Batches that are worked on while the next is read.
_PROGRESS_FILE = "progress.json"


class TextBatch(NamedTuple):
    pieces: list[str]  # An empty one closes a document.
    offset: int  # The characters before it.
    continues: bool  # Whether it begins inside a document.


Work = Callable[[TextBatch], Sequence[np.ndarray]]


def write_arrays(paths: Sequence[Path], pieces: Iterable[str], work: Work) -> None:
    """`work` gives an array for each path. Batches that an earlier call wrote are passed over."""
    note = paths[0].with_name(_PROGRESS_FILE)
    done, written = _progress(note, paths)
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("ab")) for path in paths]
        for file, (size, _) in zip(files, written, strict=True):
            file.truncate(size)
        for arrays in _worked(islice(_batches(pieces), done, None), work):
            for file, array, state in zip(files, arrays, written, strict=True):
                file.write(array.data)
                file.flush()
                state[:] = state[0] + array.nbytes, zlib.crc32(array.data, state[1])
            done += 1
            note.with_suffix(".new").write_text(json.dumps([BATCH_CHARACTERS, done, written]))
            note.with_suffix(".new").replace(note)
    note.unlink(missing_ok=True)


def _batches(pieces: Iterable[str]) -> Iterator[TextBatch]:
    batch, size = TextBatch([], 0, False), 0
    for piece in pieces:
        batch.pieces.append(piece)
        size += len(piece)
        if size + 50 * len(batch.pieces) >= BATCH_CHARACTERS:  # Even a short piece takes memory.
            yield batch
            batch, size = TextBatch([], batch.offset + size, bool(piece)), 0
    if batch.pieces:
        yield batch


def _worked(batches: Iterator[TextBatch], work: Work) -> Iterator[Sequence[np.ndarray]]:
    with ThreadPoolExecutor(_AHEAD) as threads:
        running = deque(threads.submit(work, batch) for batch in islice(batches, _AHEAD - 1))
        for batch in batches:
            running.append(threads.submit(work, batch))
            yield running.popleft().result()
        yield from (future.result() for future in running)


def _progress(note: Path, paths: Sequence[Path]) -> tuple[int, list[list[int]]]:
    """The batches that are done, and each file's size and CRC after them, if it still has those."""
    with suppress(OSError, ValueError, TypeError):
        batch, done, written = json.loads(note.read_bytes())
        files = zip(paths, written, strict=True)
        if batch == BATCH_CHARACTERS and all(_start_of(path, x[0]) == x for path, x in files):
            return done, written
    return 0, [[0, 0] for _ in paths]


def _start_of(path: Path, size: int) -> list[int]:
    read = crc = 0
    with path.open("rb") as file:
        while chunk := file.read(min(size - read, 2**22)):
            read, crc = read + len(chunk), zlib.crc32(chunk, crc)
    return [read, crc]
