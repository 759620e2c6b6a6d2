"""Running text as hashed passages, by which a part of it is known again wherever it has moved."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int

from sut.data import mapped_arrays
from sut.data.provenance import Keys, Mask, hashed, text_keys
from sut.data.vocabulary import spaced
from sut.system.text import composed

MIN_COPY = 50  # Characters. Less, such as a speaker's name or a brace, recurs in any text.
_MAX_LINE, _MEAN_PASSAGE, _MIXER = 256, 64, 2654435761


class Passages(NamedTuple):
    """Each is a line, or a part of a long one. Together they are the text."""

    ends: Int[np.ndarray, " passages"]  # In characters.
    keys: Keys
    start: int = 0

    @classmethod
    def of(cls, pieces: Iterable[str]) -> Self:
        ends, keys, done = [np.zeros(0, np.int64)], [text_keys([])], 0
        for piece in pieces:
            cuts = _cuts(piece)
            ends.append(done + cuts)
            keys.append(_keys(piece, [piece[a:b] for a, b in pairwise([0, *cuts.tolist()])]))
            done += len(piece)
        return cls(np.concatenate(ends), np.concatenate(keys))

    @property
    def lengths(self) -> Int[np.ndarray, " passages"]:
        return np.diff(self.ends, prepend=self.start)

    @property
    def starts(self) -> Int[np.ndarray, " passages"]:
        return self.ends - self.lengths

    def part(self, places: slice) -> "Passages":
        start = int(self.ends[places.start - 1]) if places.start else self.start
        return Passages(np.asarray(self.ends[places]), np.asarray(self.keys[places]), start)

    def after(self, cut: int) -> "Passages":
        """With the one that this character is in."""
        return self.part(slice(int(np.searchsorted(self.ends, cut, side="right")), None))

    def windows(self) -> Iterator[tuple["Passages", slice]]:
        """Parts that overlap by enough for `copies`, each with the places that are its own."""
        size = mapped_arrays.WINDOW
        for first in range(0, len(self.ends), size):
            margin = min(first, MIN_COPY)
            wider = slice(first - margin, first + size + MIN_COPY)
            yield self.part(wider), slice(margin, margin + size)
            mapped_arrays.release(self.ends, self.keys)

    def copies(self, is_known: Mask) -> Mask:
        """The known passages that, with their known neighbours, are too long to recur by chance."""
        run = np.cumsum(~is_known)
        return is_known & (np.bincount(run, self.lengths * is_known)[run] >= MIN_COPY)

    def seen(self, is_known: Mask) -> Mask:
        """`copies`, or all that are known if that is most, as in a shuffled list of names."""
        is_most = 2 * self.lengths[is_known].sum() > self.lengths.sum()
        return is_known if is_most else self.copies(is_known)

    def spans(self, taken: Mask, start: int, stop: int) -> Int[np.ndarray, "spans 2"]:
        """Those of the passages that are taken, joined where they meet and cut to these bounds."""
        edges = np.flatnonzero(np.diff(taken, prepend=False, append=False))
        bounds = np.append(self.start, self.ends)[edges].clip(start, stop).reshape(-1, 2)
        return bounds[bounds[:, 0] < bounds[:, 1]]


def _keys(piece: str, passages: list[str]) -> Keys:
    """`text_keys`, in half the time for the usual piece, whose passages need only be stripped."""
    if not piece.replace("\n", "").isprintable() or composed(piece) != piece:
        return text_keys(passages)
    return hashed([(spaced(x) if "  " in x else x.strip()).encode() for x in passages])


def _cuts(piece: str) -> Int[np.ndarray, " passages"]:
    """A long line is cut where its last few characters say, so an edit moves no distant cut."""
    codes = np.frombuffer(piece.encode("utf-32-le"), "<u4")
    is_end = codes == ord("\n")
    is_end[-1:] = True
    lines = np.diff(np.flatnonzero(is_end), prepend=-1)
    if lines.max(initial=0) > _MAX_LINE:
        mixed = codes * np.uint32(_MIXER)
        for back in (1, 2, 4):  # A polynomial in the last eight characters.
            mixed = mixed * np.uint32(pow(_MIXER, back, 2**32)) + np.roll(mixed, back)
        is_end |= np.repeat(lines > _MAX_LINE, lines) & (mixed < 2**32 // _MEAN_PASSAGE)
    return np.flatnonzero(is_end) + 1
