"""Parts of a held-out text on which models are compared, whatever their tokens and blocks."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from jaxtyping import Float, Int

from sut.data.blocks import HeldOutBlocks
from sut.data.examples import Indices
from sut.inference.answers import Answers
from sut.system.text import composed
from sut.tasks.running_text import RunningTextTask

FEWEST_PARTS = 64  # A bootstrap needs many, even of one long file.
_LIMITED_PART = 1024  # Characters.


class SharedText:
    """A part is a document, or an even share of a long one. A token is in the one it starts in."""

    def __init__(self, blocks: HeldOutBlocks, limit: int | None) -> None:
        """With a `limit`, that many short parts are taken, evenly spaced."""
        self._documents = documents = list(map(composed, blocks.documents))
        lengths = np.array(list(map(len, documents)), int)
        longest = max(lengths.sum() // FEWEST_PARTS, 1)
        self._parts = -(-lengths // (min(longest, _LIMITED_PART) if limit else longest))
        self._bytes = np.array(
            [
                len(text[a:b].encode())
                for text, parts in zip(documents, self._parts, strict=True)
                for a, b in pairwise(-(-np.arange(parts + 1) * len(text) // parts))
            ]
        )
        count = min(len(self._bytes), limit or len(self._bytes))
        self._taken = np.arange(count) * len(self._bytes) // max(count, 1)

    @property
    def sizes(self) -> Int[np.ndarray, " parts"]:
        """In bytes."""
        return self._bytes[self._taken]

    def is_in(self, blocks: HeldOutBlocks) -> bool:
        return list(map(composed, blocks.documents)) == self._documents

    def blocks_needed(self, blocks: HeldOutBlocks) -> Indices:
        is_taken = np.isin(self._part_of_tokens(blocks), self._taken)
        return np.flatnonzero(np.logical_or.reduceat(is_taken, blocks.ids.starts))

    def bits(
        self, task: RunningTextTask, blocks: HeldOutBlocks, batches: Sequence[Answers]
    ) -> Float[np.ndarray, " parts"]:
        """Of each part, from the answers to the `blocks_needed`."""
        bits, needed = np.zeros(len(blocks.offsets)), self.blocks_needed(blocks)
        for batch in batches:
            assert batch.token_log_probabilities is not None
            for block, log_p in zip(
                needed[batch.members], batch.token_log_probabilities, strict=True
            ):
                start, length = blocks.ids.starts[block], blocks.ids.lengths[block]
                lost = task.code_length(0, [blocks.texts[block]])
                bits[start : start + length] = lost / length - log_p[:length] / np.log(2)
        return np.bincount(self._part_of_tokens(blocks), bits, len(self._bytes))[self._taken]

    def _part_of_tokens(self, blocks: HeldOutBlocks) -> Int[np.ndarray, " tokens"]:
        lengths = np.array(list(map(len, blocks.documents)))
        starts, first_parts = lengths.cumsum() - lengths, self._parts.cumsum() - self._parts
        document = np.searchsorted(starts, blocks.offsets, side="right") - 1
        within = (blocks.offsets - starts[document]) * self._parts[document] // lengths[document]
        return first_parts[document] + within.clip(max=self._parts[document] - 1)
