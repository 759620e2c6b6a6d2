"""Scoring weights on the validation data, and ranking them."""

import math
from numbers import Real
from typing import NamedTuple

from sut.config import Config, TrainConfig
from sut.data.examples import Examples
from sut.errors import UserError, quote
from sut.inference.likelihood import Scorer
from sut.inference.trained import TrainedModel
from sut.model.weights import Weights
from sut.tasks import Task


class Validated(NamedTuple):
    scores: dict[str, float]
    ranking: list[float]  # Higher is better. Later numbers break ties.


class Validator:
    """By teacher forcing and, if `train.best_metric` is one of the task's, by its answers too."""

    def __init__(
        self, model: TrainedModel, scorer: Scorer, examples: Examples, config: TrainConfig
    ) -> None:
        """`model` needs no weights, since each call brings its own."""
        self._model, self._scorer, self.task, self.examples = model, scorer, model.task, examples
        self.metric = config.best_metric or self.task.ranked_by
        is_forced = self.metric in ("loss", "accuracy") and config.best_metric != "accuracy"
        self._answers = not (is_forced or self.task.scored_by_likelihood)
        if self._answers or self.task.scored_by_likelihood:
            self._split = model.read_splits(["valid"], config.validation_examples)["valid"]

    def __call__(self, weights: Weights) -> Validated:
        found = self._scorer(weights, self.examples, self._model.config.model.threshold)
        log_p, tokens = float(found.log_probability.sum()), int(self.examples.target.lengths.sum())
        scores = {
            "accuracy": float(found.exact.mean()),
            "loss": -log_p / tokens,
            "mean_depth": float(found.steps.sum() / found.tokens.sum()),
        }
        if not math.isfinite(log_p):  # The trainer reports this, and there is no answer to score.
            return Validated(scores, [])
        own = {}
        if self.task.scored_by_likelihood:
            own = self.task.score_likelihood(log_p, tokens, self._split.inputs)
        elif self._answers:
            model = self.model(weights, 0)
            own = model.score_answers(self._split, list(model.answer_split(self._split))).scores
        scores |= {
            name: float(own[name]) for name in self.task.metrics if isinstance(own.get(name), Real)
        }
        if self.metric == "loss":
            return Validated(scores, [-scores["loss"]])
        if self.metric not in scores:
            raise UserError(f"the task gives no {self.metric} here. Change train.best_metric.")
        sign = self.task.metrics.get(self.metric, 1)
        return Validated(scores, [sign * scores[self.metric], -scores["loss"]])

    def model(self, weights: Weights, update: int) -> TrainedModel:
        return self._model.with_weights(weights, [update])


def check_best_metric(config: Config, task: Task) -> None:
    if (metric := config.train.best_metric) not in (None, "loss", *task.metrics):
        raise UserError(
            f"train.best_metric cannot be {quote(str(metric))} for {config.data.task}. "
            f"Choose from loss, {', '.join(task.metrics)}."
        )
