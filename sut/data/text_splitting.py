"""Which spans of a running text are trained on, and which are held out as `valid`."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sut.data.passages import Mask, Passages
from sut.data.provenance import HeldOutText, Keys, Provenance
from sut.data.running_text import RunningText
from sut.errors import UserError

_MIN_HELD_OUT = 100  # Characters.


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
        whole = replace(self.text, spans=[(self._cut, self._length)])
        if not len(provenance.keys) or (origins and origins.sha256 == whole.checksum()):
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
    found = replace(text, spans=before.spans)
    if found.checksum() != before.sha256:
        raise UserError(
            f"{text.files[-1]} no longer has the text that this model held out, where it had it. "
            "Give data.train as it was, or score other text with data.valid=FILE."
        )
    return found
