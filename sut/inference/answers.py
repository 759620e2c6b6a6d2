"""What answering a batch of inputs gives."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sut.data.examples import Indices, Sequences
from sut.errors import DivergedError
from sut.inference.recording import Recording
from sut.inference.stops import before_stop
from sut.model import PADDING
from sut.model.cost import Depths
from sut.tasks.codec import Codec


class Alternatives(NamedTuple):
    """The n-best list or, for a classifier, every class. The best is first."""

    tokens: Int[np.ndarray | Array, "batch places positions"]
    log_probability: Float[np.ndarray | Array, "batch places"]  # −inf at an empty place.


class Answers(NamedTuple):
    """For one batch."""

    members: Indices
    tokens: Int[np.ndarray, "batch positions"]  # Padded.
    log_probability: Float[np.ndarray, " batch"]
    depths: dict[str, Depths]  # The decoder's are those of the answer that won.
    seconds: float  # Without compilation.
    truncated: Bool[np.ndarray, " batch"]  # By the length limit.
    searched: dict[str, Depths]  # As `depths`, but with every hypothesis that the decoder ran.
    alternatives: Alternatives
    recording: Recording | None = None  # Of a predictor that records.
    token_log_probabilities: Float[np.ndarray, "batch positions"] | None = None  # Of a text read.
    stops: Sequence[str] = ()

    def text(self, codec: Codec, source: list[int], tokens: Int[np.ndarray | Array, " _"]) -> str:
        """Of one of these answers, up to any stop string."""
        return answer_text(codec, source, tokens[tokens != PADDING].tolist(), self.stops)


def answer_text(codec: Codec, source: list[int], tokens: list[int], stops: Sequence[str]) -> str:
    text = codec.decode_after(source, tokens)
    # A line loses its last space, which may be the one that completed a stop string.
    if stops and tokens and not text.endswith(" ") and codec.token_bytes()[tokens[-1]] == b" ":
        return before_stop(f"{text} ", stops)[: len(text)]
    return before_stop(text, stops)


def require_finite(log_probability: Float[np.ndarray | Array, " batch"]) -> None:
    """Logits of NaN would otherwise give the first label, or no text."""
    if not np.isfinite(log_probability).all():
        raise DivergedError(
            "the model's output is not finite, so it has no answer. Its states may have "
            "overflowed: try fewer steps, model.dtype=float32, or another checkpoint."
        )


def without_blanks(inputs: Sequence[list[int]]) -> tuple[Indices, Sequences]:
    places = np.flatnonzero([len(ids) for ids in inputs])
    return places, Sequences.of([inputs[place] for place in places.tolist()])
