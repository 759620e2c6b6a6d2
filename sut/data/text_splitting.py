"""Which spans of a running text are trained on, and which are held out as `valid`."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sut.data.passages import Mask, Passages
from sut.data.provenance import HeldOutText, Keys, Provenance
from sut.data.running_text import RunningText
from sut.errors import UserError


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

    @property
    def _cut(self) -> int:
        return int((1 - self.fraction) * self._length)

    @cached_property
    def _is_trained_on(self) -> Mask:
        passages = self.passages
        before, held = passages.starts < self._cut, passages.keys[passages.ends > self._cut]
        copies = passages.copies(np.isin(passages.keys, held) & (passages.ends <= self._cut))
        # A text that is little but repeats, such as one verse many times, has no part to spare.
        is_spared = self.drops_copies and 2 * passages.lengths[copies].sum() <= self._cut
        return before & ~copies if is_spared else before


def held_out_as_before(text: RunningText, before: HeldOutText) -> RunningText:
    """A trained model has one `valid`. Any other cut could hold its training text, edited."""
    found = replace(text, spans=before.spans)
    if found.checksum() != before.sha256:
        raise UserError(
            f"{text.files[-1]} no longer has the text that this model held out, where it had it. "
            "Give data.train as it was, or score other text with data.valid=FILE."
        )
    return found
