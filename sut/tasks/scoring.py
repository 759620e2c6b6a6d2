"""How a task's answers are scored and ranked."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sut.data.examples import Indices

Scores = dict[str, Any]
# Each list has one reference for each example. After the first list, a blank means none.
References = Sequence[Sequence[str]]


class Scoring:
    """The side of a task that evaluation, validation, sweeps and comparisons use."""

    metric: str = "accuracy"  # The main score among those that `score` gives.
    # The default of `train.best_metric`. Here "accuracy" is by teacher forcing, which is quick.
    ranked_by: str = "loss"
    # A language model reads held-out text and gives no answers, so `score_likelihood` scores it.
    scored_by_likelihood: bool = False

    @property
    def metrics(self) -> dict[str, int]:
        """The scores that can choose the best checkpoint: 1 if more is better, and −1 if less."""
        return {self.metric: 1 if self.points_per_unit > 0 else -1}

    @property
    def points_per_unit(self) -> float:
        """The points of `sut sweep --max-loss` in one unit of the metric, negative for a loss."""
        return 100 if self.metric == "accuracy" else 1

    def score(self, outputs: Sequence[str], references: Sequence[str]) -> Scores:
        """By default, the share of outputs with just the words of their reference."""
        pairs = zip(outputs, references, strict=True)
        return {"accuracy": sum(a.split() == b.split() for a, b in pairs) / len(references)}

    def score_against(self, outputs: Sequence[str], references: References) -> Scores:
        """By default, each output is held to whichever of its references suits it best."""
        return self.score(outputs, self._nearest(outputs, references))

    def score_likelihood(self, log_probability: float, tokens: int, lines: Sequence[str]) -> Scores:
        """The scores of these lines, from their total log-probability and number of tokens."""
        raise NotImplementedError

    def resampler(
        self, outputs: Sequence[str], references: References
    ) -> Callable[[Indices], float]:
        """From the places of some examples to the metric on those, for a bootstrap."""
        nearest = self._nearest(outputs, references)
        if self.metric == "accuracy":
            pairs = zip(outputs, nearest, strict=True)
            right = np.array([self.score([a], [b])["accuracy"] for a, b in pairs])
            # Where an answer is partly right, accuracy is a mean over its words.
            is_partial = ((right > 0) & (right < 1)).any()
            weights = np.array([len(x.split()) if is_partial else 1 for x in nearest])
            return lambda places: float(np.average(right[places], weights=weights[places]))
        return lambda places: self.score(
            [outputs[n] for n in places], [nearest[n] for n in places]
        )[self.metric]

    def _nearest(self, outputs: Sequence[str], references: References) -> Sequence[str]:
        def best(output: str, first: str, *others: str) -> str:
            def quality(reference: str) -> float:
                return self.points_per_unit * self.score([output], [reference])[self.metric]

            return max([first, *filter(str.strip, others)], key=quality)

        return references[0] if len(references) == 1 else list(map(best, outputs, *references))
