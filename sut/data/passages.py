"""Running text as hashed passages, by which a part of it is known again wherever it has moved."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int

from sut.data.provenance import Keys, Mask, text_keys

MIN_COPY = 50  # Characters. Less, such as a speaker's name or a brace, recurs in any text.
_MAX_LINE, _MEAN_PASSAGE, _WINDOW = 256, 64, 8


class Passages(NamedTuple):
    """Each is a line, or a part of a long one. Together they are the text."""

    ends: Int[np.ndarray, " passages"]  # In characters.
    keys: Keys

    @classmethod
    def of(cls, pieces: Iterable[str]) -> Self:
        ends, keys, done = [np.zeros(0, np.int64)], [text_keys([])], 0
        for piece in pieces:
            cuts = _cuts(piece)
            ends.append(done + cuts)
            keys.append(text_keys(piece[a:b] for a, b in pairwise([0, *cuts.tolist()])))
            done += len(piece)
        return cls(np.concatenate(ends), np.concatenate(keys))

    @property
    def lengths(self) -> Int[np.ndarray, " passages"]:
        return np.diff(self.ends, prepend=0)

    @property
    def starts(self) -> Int[np.ndarray, " passages"]:
        return self.ends - self.lengths

    def copies(self, is_known: Mask) -> Mask:
        """The known passages that, with their known neighbours, are too long to recur by chance."""
        run = np.cumsum(~is_known)
        return is_known & (np.bincount(run, self.lengths * is_known)[run] >= MIN_COPY)

    def seen(self, is_known: Mask, among: Mask) -> Mask:
        """`copies`, or all that are known if that is most, as in a shuffled list of names."""
        known = is_known & among
        is_most = 2 * self.lengths[known].sum() > self.lengths[among].sum()
        return known if is_most else self.copies(known)

    def spans(self, taken: Mask, start: int, stop: int) -> Int[np.ndarray, "spans 2"]:
        """Those of the passages that are taken, joined where they meet and cut to these bounds."""
        edges = np.flatnonzero(np.diff(taken, prepend=False, append=False))
        bounds = np.append(0, self.ends)[edges].clip(start, stop).reshape(-1, 2)
        return bounds[bounds[:, 0] < bounds[:, 1]]


def _cuts(piece: str) -> Int[np.ndarray, " passages"]:
    """A long line is cut where its last few characters say, so an edit moves no distant cut."""
    codes = np.frombuffer(piece.encode("utf-32-le"), "<u4")
    is_end = codes == ord("\n")
    is_end[-1:] = True
    lines = np.diff(np.flatnonzero(is_end), prepend=-1)
    if lines.max(initial=0) > _MAX_LINE:
        mixed = np.zeros_like(codes)
        for back in range(_WINDOW):
            mixed = (mixed + np.roll(codes, back)) * np.uint32(2654435761)
        is_end |= np.repeat(lines > _MAX_LINE, lines) & (mixed < 2**32 // _MEAN_PASSAGE)
    return np.flatnonzero(is_end) + 1
