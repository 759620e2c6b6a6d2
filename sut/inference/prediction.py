"""The model's answer to one line."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from sut.config import Config
from sut.inference.predictor import Answers
from sut.model import PADDING
from sut.tasks import Task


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
    config: Config, task: Task, inputs: Sequence[list[int]], batches: Sequence[Answers]
) -> list[Prediction]:
    nbest, first_stack = config.decode.nbest, next(iter(config.model.stacks))
    blank = Prediction("", [], [], None, False, [] if nbest else None)
    found = [blank] * len(inputs)
    for batch in batches:
        for row, place in enumerate(batch.members):
            ids, ranked = inputs[place], []
            if nbest or task.gives_probabilities:
                ranked = [
                    Hypothesis(_text(task, ids, tokens), float(log_p))
                    for tokens, log_p in zip(*(x[row] for x in batch.alternatives), strict=True)
                    if log_p > -math.inf
                ]
            found[place] = Prediction(
                _text(task, ids, batch.tokens[row]),
                task.spell(ids),
                batch.depths[first_stack][row, : len(ids)].tolist(),
                float(batch.log_probability[row]),
                bool(batch.truncated[row]),
                ranked[:nbest] if nbest else None,
                {x: math.exp(log_p) for x, log_p in ranked} if task.gives_probabilities else None,
            )
    return found


def _text(task: Task, source: list[int], answer: Any) -> str:
    return task.decode_after(source, answer[answer != PADDING].tolist())
