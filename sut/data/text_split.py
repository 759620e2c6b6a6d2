"""Which spans of a running text are held out of training as `valid`, and which are trained on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from sut.data.cache import cached
from sut.data.mapped_arrays import is_among, mapped, write_sorted
from sut.data.passages import Passages
from sut.data.provenance import HeldOutText, Keys, Mask, Provenance
from sut.data.running_text import RunningText, Spans, text_checksum
from sut.data.text_preparation import TextPreparation
from sut.errors import UserError

MAX_HELD_OUT = 10**7  # Characters. Held-out text is kept in memory.
_MIN_HELD_OUT = 100


class Excerpt(NamedTuple):
    spans: Spans
    pieces: list[str]

    @classmethod
    def of(cls, whole: TextPreparation, spans: Spans) -> Self:
        return cls(spans, TextPreparation(replace(whole.text, spans=spans), whole.config).pieces())

    @property
    def checksum(self) -> str:
        return text_checksum(self.pieces)


@dataclass(frozen=True)
class TextSplit:
    """The last `fraction` of the characters is held out, up to `MAX_HELD_OUT` of them."""

    whole: TextPreparation
    fraction: float
    drops_copies: bool = True

    @property
    def is_capped(self) -> bool:
        return self.fraction * self._length > self._most

    def training(self) -> RunningText:
        return replace(self.whole.text, spans=mapped(self._folder / "spans", "<i8").reshape(-1, 2))

    def training_keys(self) -> Keys:
        """Sorted."""
        return mapped(self._folder / "keys", "<u8")

    def held_out(self, provenance: Provenance) -> Excerpt:
        """Without what the weights have seen already, as they may have in fine-tuning."""
        cut, origins = int((self._folder / "cut").read_text()), provenance.notes.held_out_text
        whole = Excerpt.of(self.whole, np.array([(cut, self._length)]))
        if not len(provenance.keys) or (origins and origins.sha256 == whole.checksum):
            return whole
        tail = self._passages.after(cut)
        is_unseen = ~tail.seen(provenance.has(tail.keys))
        unseen = Excerpt.of(self.whole, tail.spans(is_unseen, cut, self._length))
        if not any(piece.strip() for piece in unseen.pieces):
            raise UserError(
                f"the model has trained on all the text at the end of {self.whole.text.files[-1]}, "
                "so none can be held out. Set data.valid to a file of other text."
            )
        return unseen

    @cached_property
    def _passages(self) -> Passages:
        return self.whole.passages()

    @property
    def _length(self) -> int:
        return int(self._passages.ends[-1])

    @property
    def _most(self) -> int:
        """Earlier releases had no limit."""
        return MAX_HELD_OUT if self.whole.text.by_document else self._length

    @cached_property
    def _folder(self) -> Path:
        settings = {
            "fraction": self.fraction,
            "drops_copies": self.drops_copies,
            "most": self._most,
        }
        return cached(self.whole.config, "split", self.whole.inputs | settings, self._write)

    def _write(self, folder: Path) -> None:
        cut = max(int((1 - self.fraction) * self._length), self._length - self._most)
        drops_copies = self.drops_copies
        if drops_copies and not self._can_spare_copies(cut):
            # The end repeats most of the text, so the fraction is of one copy of each passage.
            size = self._share_of_distinct()
            # A text such as one verse many times has no part to spare.
            drops_copies = size >= _MIN_HELD_OUT and self._can_spare_copies(self._length - size)
            cut = self._length - size if drops_copies else cut
        (folder / "cut").write_text(str(cut))

        def trained_on() -> Iterator[Keys]:
            with (folder / "spans").open("wb") as spans:
                for window, copies in self._copies(cut):
                    taken = (window.starts < cut) & ~(copies & drops_copies)
                    spans.write(window.spans(taken, 0, cut).astype("<i8").tobytes())
                    yield window.keys[taken]

        write_sorted(folder / "keys", trained_on())

    def _copies(self, cut: int) -> Iterator[tuple[Passages, Mask]]:
        """Each window of passages, with those before the cut that repeat any after it."""
        later = np.sort(self._passages.after(cut).keys)
        for window, own in self._passages.windows():
            copies = window.copies(is_among(window.keys, later) & (window.ends <= cut))
            yield window.part(own), copies[own]

    def _can_spare_copies(self, cut: int) -> bool:
        copied = sum(window.lengths[copies].sum() for window, copies in self._copies(cut))
        return 2 * copied <= (1 - self.fraction) * self._length

    def _share_of_distinct(self) -> int:
        seen, length = np.zeros(0, np.uint64), 0
        for window, own in self._passages.windows():
            keys, firsts = np.unique(window.keys[own], return_index=True)
            length += window.lengths[own][firsts[~is_among(keys, seen)]].sum()
            if self.fraction * length >= self._most:
                return self._most
            seen = np.union1d(seen, keys)
        return int(self.fraction * length)


def held_out_as_before(whole: TextPreparation, before: HeldOutText) -> Excerpt:
    """A trained model has one `valid`. Any other cut could hold its training text, edited."""
    found = Excerpt.of(whole, np.array(before.spans))
    if found.checksum != before.sha256:
        raise UserError(
            f"{whole.text.files[-1]} no longer has the text that this model held out, where it had "
            "it. Give data.train as it was, or score other text with data.valid=FILE."
        )
    return found
