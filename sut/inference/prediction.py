"""The model's answer to one line."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from sut.inference.answers import Answers
from sut.tasks.codec import Codec


class Hypothesis(NamedTuple):
    output: str
    log_probability: float


class Prediction(NamedTuple):
    output: str
    tokens: list[str]  # Of the input, as the model saw it.
    depths: list[int]  # The steps that each of those tokens took.
    log_probability: float | None  # Of the output. None for a blank input.
    truncated: bool = False  # By the length limit.
    nbest: list[Hypothesis] | None = None  # With `decode.nbest`. The best is first.
    probabilities: dict[str, float] | None = None  # Of each class, if the task gives them.

    def as_json(self) -> dict[str, Any]:
        fields = self._asdict()
        if self.nbest:
            fields["nbest"] = [hypothesis._asdict() for hypothesis in self.nbest]
        optional = ("nbest", "probabilities")
        return {name: x for name, x in fields.items() if x is not None or name not in optional}


def predictions(
    codec: Codec, inputs: Sequence[list[int]], batches: Sequence[Answers], nbest: int | None = None
) -> list[Prediction]:
    blank = Prediction("", [], [], None, False, [] if nbest else None)
    found = [blank] * len(inputs)
    for batch in batches:
        depths = batch.depths["encoder" if "encoder" in batch.depths else "decoder"]
        for row, place in enumerate(batch.members):
            ids, ranked = inputs[place], []
            if nbest or codec.gives_probabilities:
                ranked = [
                    Hypothesis(batch.text(codec, ids, tokens), float(log_p))
                    for tokens, log_p in zip(*(x[row] for x in batch.alternatives), strict=True)
                    if log_p > -math.inf
                ]
            found[place] = Prediction(
                batch.text(codec, ids, batch.tokens[row]),
                codec.spell(ids),
                depths[row, : len(ids)].tolist(),
                float(batch.log_probability[row]),
                bool(batch.truncated[row]),
                ranked[:nbest] if nbest else None,
                {x: math.exp(log_p) for x, log_p in ranked} if codec.gives_probabilities else None,
            )
    return found
