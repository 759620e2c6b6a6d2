"""Which examples, or which spans of a running text, are held out of training as `valid`."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sut.data.passages import Passages
from sut.data.provenance import HeldOutText, Keys, Mask, Provenance, checksum
from sut.data.running_text import RunningText, text_checksum
from sut.errors import UserError

_MIN_HELD_OUT = 100  # Characters.


def held_out_examples(keys: Keys, fraction: float, provenance: Provenance, origin: str) -> Mask:
    """Those whose inputs have the lowest hashes, of the inputs that training never had.

    So the order of the rows does not matter, and the copies of an input stay together.
    """
    require_known_split(provenance, origin)
    wanted = min(max(round(fraction * len(keys)), 1), len(keys) - 1)
    if _is_by_position(keys, fraction, provenance):
        # NumPy promises that the stream of this older generator never changes.
        return np.random.RandomState(0).permutation(len(keys)) < wanted
    inputs, input_of_row, copies = np.unique(keys, return_inverse=True, return_counts=True)
    unseen = np.flatnonzero(~provenance.has(inputs))
    if len(inputs) and not len(unseen):
        raise UserError(
            f"the model has trained on every input of {origin}, so none can be held out. "
            "Set data.valid to a file of other examples."
        )
    # An input with more copies than are wanted is the last resort. One is always left to train on.
    order = unseen[np.argsort(copies[unseen] > wanted, kind="stable")]
    fits = np.cumsum(copies[order]) - copies[order] < wanted
    fits[1:] &= copies[order[1:]] <= wanted
    taken = np.zeros(len(inputs), bool)
    taken[order[fits][: len(inputs) - 1]] = True
    return taken[input_of_row]


def every_nth_example(keys: Keys, n: int, provenance: Provenance, origin: str) -> Mask:
    """For data that is shuffled already. It gives way to the above, where it would leak."""
    require_known_split(provenance, origin)
    taken = np.arange(1, len(keys) + 1) % n == 0
    if _is_by_position(keys, 1 / n, provenance):
        return taken
    taken &= ~np.isin(keys, keys[~taken])
    if provenance.has(keys[taken]).any():
        return held_out_examples(keys, 1 / n, provenance.noting(positions=None), origin)
    return taken


def _is_by_position(keys: Keys, fraction: float, provenance: Provenance) -> bool:
    return provenance.notes.positions in ((fraction, None), (fraction, checksum(keys)))


def require_known_split(provenance: Provenance, origin: str) -> None:
    if provenance.notes.is_split_lost:
        raise UserError(
            f"an earlier release held out this model's valid rows by their position, and {origin} "
            "cannot be shown to be the file that it had. Give that file as it was, or score "
            "other data, with data.valid=FILE or --split."
        )


@dataclass(frozen=True)
class TextSplit:
    """The last `fraction` of the characters is held out."""

    text: RunningText
    passages: Passages
    fraction: float
    drops_copies: bool = True

    def training(self) -> RunningText:
        return replace(self.text, spans=self.passages.spans(self._is_trained_on, 0, self._cut))

    def training_keys(self) -> Keys:
        return self.passages.keys[self._is_trained_on]

    def held_out(self, provenance: Provenance) -> RunningText:
        """Without what the weights have seen already, as they may have in fine-tuning."""
        passages, origins = self.passages, provenance.notes.held_out_text
        whole = replace(self.text, spans=np.array([(self._cut, self._length)]))
        if not len(provenance.keys) or (origins and origins.sha256 == text_checksum(whole)):
            return whole
        is_unseen = ~passages.seen(provenance.has(passages.keys), passages.ends > self._cut)
        unseen = replace(self.text, spans=passages.spans(is_unseen, self._cut, self._length))
        if not any(piece.strip() for piece in unseen):
            raise UserError(
                f"the model has trained on all the text at the end of {self.text.files[-1]}, so "
                "none can be held out. Set data.valid to a file of other text."
            )
        return unseen

    @property
    def _length(self) -> int:
        return int(self.passages.ends.max(initial=0))

    @cached_property
    def _cut(self) -> int:
        """If the end repeats most of the text, the fraction is of one copy of each passage."""
        cut = int((1 - self.fraction) * self._length)
        if not self.drops_copies or self._can_spare(self._copies(cut)):
            return cut
        firsts = np.unique(self.passages.keys, return_index=True)[1]
        size = int(self.fraction * self.passages.lengths[firsts].sum())
        is_enough = size >= _MIN_HELD_OUT and self._can_spare(self._copies(self._length - size))
        return self._length - size if is_enough else cut

    @cached_property
    def _is_trained_on(self) -> Mask:
        before, copies = self.passages.starts < self._cut, self._copies(self._cut)
        # A text such as one verse many times has no part to spare.
        return before & ~copies if self.drops_copies and self._can_spare(copies) else before

    def _copies(self, cut: int) -> Mask:
        """The passages before the cut that repeat those after it."""
        keys, is_after = self.passages.keys, self.passages.ends > cut
        return self.passages.copies(np.isin(keys, keys[is_after]) & ~is_after)

    def _can_spare(self, copies: Mask) -> bool:
        return 2 * self.passages.lengths[copies].sum() <= (1 - self.fraction) * self._length


def held_out_as_before(text: RunningText, before: HeldOutText) -> RunningText:
    """A trained model has one `valid`. Any other cut could hold its training text, edited."""
    found = replace(text, spans=np.array(before.spans))
    if text_checksum(found) != before.sha256:
        raise UserError(
            f"{text.files[-1]} no longer has the text that this model held out, where it had it. "
            "Give data.train as it was, or score other text with data.valid=FILE."
        )
    return found
