"""Arrays that may be larger than memory, and so are mapped from a file."""

import hashlib
import mmap
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from jaxtyping import UInt64

WINDOW = 2**20  # Elements that are worked on at once.
Hashes = UInt64[np.ndarray, " hashes"]


def mapped(path: Path, dtype: np.dtype | str, offset: int = 0) -> np.ndarray:
    if path.stat().st_size == offset:  # NumPy cannot map nothing.
        return np.zeros(0, dtype)
    return np.memmap(path, dtype, "r", offset)


def release(*arrays: np.ndarray) -> None:
    """Mapped pages that have been read count as the process's memory until it gives them back."""
    for array in arrays:
        owner: object = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, mmap.mmap):
            owner.madvise(mmap.MADV_DONTNEED)


def windows(array: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(array), WINDOW):
        yield array[start : start + WINDOW]
        release(array)


def sha256(array: np.ndarray) -> bytes:
    found = hashlib.sha256()
    for window in windows(array):
        found.update(window.ravel().data)
    return found.digest()


def is_among(hashes: Hashes, ordered: Hashes) -> np.ndarray:
    """For each of `hashes`, whether the sorted ones hold it."""
    found, order = np.zeros(len(hashes), bool), np.argsort(hashes)
    if len(ordered):
        for places in np.array_split(order, -(-len(ordered) // WINDOW)):
            wanted = hashes[places]
            found[places] = ordered.take(np.searchsorted(ordered, wanted), mode="clip") == wanted
            release(ordered)
    return found


def write_sorted(path: Path, parts: Iterable[Hashes]) -> None:
    """Each hash once, by an external sort."""
    scratch, ends = path.with_suffix(".runs"), [0]
    with scratch.open("wb") as file:
        for part in parts:
            file.write((run := _distinct(part)).data)
            ends.append(ends[-1] + len(run))
    runs = mapped(scratch, "<u8")
    write_union(path, [runs[a:b] for a, b in pairwise(ends)])
    scratch.unlink()


def write_union(path: Path, runs: Sequence[Hashes]) -> None:
    """Of sorted runs. Hashes are spread evenly, so equal ranges of them are equally full."""
    ranges = max(sum(map(len, runs)) // (2 * WINDOW), 1)
    edges = np.array([2**64 * n // ranges for n in range(1, ranges)], np.uint64)
    cuts = []
    for run in runs:
        cuts.append(np.concatenate([[0], np.searchsorted(run, edges), [len(run)]]))
        release(run)
    with path.open("wb") as file:
        for n in range(ranges if runs else 0):
            parts = [run[cut[n] : cut[n + 1]] for run, cut in zip(runs, cuts, strict=True)]
            file.write(_distinct(np.concatenate(parts)).data)
            release(*runs)


def _distinct(hashes: Hashes) -> Hashes:
    """Several times quicker than `np.unique`, which hashes them again."""
    ordered = np.sort(hashes)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]
