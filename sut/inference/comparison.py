"""Several trained models side by side, each tested against the first by a paired bootstrap."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sut.config.files import flatten
from sut.data.examples import Indices
from sut.errors import UserError
from sut.inference.predictor import Answers
from sut.inference.splits import Split
from sut.inference.trained import TrainedModel
from sut.system.files import Location

RESAMPLES = 1000
Measure = Callable[[Indices], float]  # The metric on the examples at these places.


def compare(
    models: Sequence[tuple[str, TrainedModel]],
    splits: Sequence[str] = (),
    limit: int | None = None,
    references: Sequence[Location] = (),
    progress: Callable[[str], None] = lambda message: None,
) -> dict[str, Any]:
    """Each model comes with its name. All are read before any is run."""
    metric = models[0][1].task.metric
    held = [model.read_splits(splits or ["valid"], limit, references) for _, model in models]
    for (name, model), own in zip(models, held, strict=True):
        _require_comparable(name, model, own, models[0][0], metric, held[0])
    runs: list[dict[str, Any]] = []
    baseline: dict[str, tuple[float, np.ndarray]] = {}
    for (name, model), own in zip(models, held, strict=True):
        progress(f"scoring {name}")
        found = {}
        for split in own.values():
            batches = list(model.answer_split(split))
            scores, outputs = model.score_answers(split, batches)
            draws = _bootstrap(_measure(model, split, batches, outputs), len(split.ids))
            score, first_draws = baseline.setdefault(split.name, (scores[metric], draws))
            test = paired_test(scores[metric] - score, draws - first_draws) if runs else {}
            found[split.name] = scores | test
        runs.append(
            {"run": name, "updates": model.updates, "parameters": model.parameters, "splits": found}
        )
    return {"metric": metric, "runs": runs, "settings": _differing([x for _, x in models])}


def paired_test(difference: float, draws: np.ndarray) -> dict[str, Any]:
    """`draws` are the differences on resamples. Centred, they show what chance alone would give."""
    as_extreme = np.abs(draws - draws.mean()) >= abs(difference) - 1e-12
    return {
        "difference": difference,
        "interval": np.percentile(draws, [2.5, 97.5]).tolist(),
        "p_value": (1 + int(as_extreme.sum())) / (1 + len(draws)),
    }


def _bootstrap(measure: Measure, examples: int) -> np.ndarray:
    """Every model gets the same resamples, which is what pairs them."""
    rng = np.random.default_rng(0)
    return np.array([measure(rng.integers(examples, size=examples)) for _ in range(RESAMPLES)])


def _measure(
    model: TrainedModel, split: Split, batches: Sequence[Answers], outputs: Sequence[str]
) -> Measure:
    task = model.task
    if not task.scored_by_likelihood:
        return task.resampler(outputs, [split.references, *split.more_references])
    log_p, tokens = np.zeros((2, len(split.ids)))
    for batch in batches:
        log_p[batch.members] = batch.log_probability
        tokens[batch.members] = np.count_nonzero(batch.depths["decoder"], axis=1)

    def measure(places: Indices) -> float:
        lines = [split.inputs[place] for place in places]
        return task.score_likelihood(log_p[places].sum(), tokens[places].sum(), lines)[task.metric]

    return measure


def _require_comparable(
    name: str,
    model: TrainedModel,
    splits: dict[str, Split],
    first: str,
    metric: str,
    first_splits: dict[str, Split],
) -> None:
    if model.task.metric != metric:
        raise UserError(
            f"{name} is scored by {model.task.metric}, and {first} by {metric}. "
            "Compare runs of one task."
        )
    for split, other in zip(splits.values(), first_splits.values(), strict=True):
        if not split.inputs:
            raise UserError(f"the {split.name} split has no examples. Choose another --split.")
        if (split.inputs, split.references) != (other.inputs, other.references):
            raise UserError(
                f"{name} and {first} have different examples in {split.name}. Give both the same, "
                "with data keys such as data.valid=FILE."
            )


def _differing(models: Sequence[TrainedModel]) -> dict[str, list[Any]]:
    configs = [flatten(model.config) for model in models]
    values = {key: [x.get(key) for x in configs] for config in configs for key in config}
    return {key: x for key, x in values.items() if any(value != x[0] for value in x)}
