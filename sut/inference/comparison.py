"""Several trained models side by side, each tested against the first by a paired bootstrap."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from sut.config.files import flatten
from sut.data.examples import Indices
from sut.errors import UserError
from sut.inference.answers import Answers
from sut.inference.shared_text import SharedText
from sut.inference.splits import Split, check_limit
from sut.inference.trained import TrainedModel
from sut.system.files import Location
from sut.tasks import Task, choose_splits
from sut.tasks.running_text import RunningTextTask
from sut.tasks.scoring import Scores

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
    (first, task), names = (models[0][0], models[0][1].task), splits or ["valid"]
    metric = _metric(task)
    for name, model in models:
        if _metric(model.task) != metric:
            raise UserError(
                f"{name} is scored by {_metric(model.task)}, and {first} by {metric}. "
                "Compare runs of one task."
            )
    shared = {}
    if isinstance(task, RunningTextTask):
        check_limit(limit)
        names = choose_splits(task, names)
        shared = {name: SharedText(task.held_out_blocks(name), limit) for name in names}
    held = [model.read_splits(names, None if shared else limit, references) for _, model in models]
    for (name, model), own in zip(models, held, strict=True):
        for split in own.values():
            text = shared.get(split.name)
            _require_same(name, model.task, split, first, text or held[0][split.name])
    runs: list[dict[str, Any]] = []
    baseline: dict[str, tuple[float, np.ndarray]] = {}
    for (name, model), own in zip(models, held, strict=True):
        progress(f"scoring {name}")
        found = {}
        for split in own.values():
            text = shared.get(split.name)
            scores, draws = _by_parts(model, split, text) if text else _by_examples(model, split)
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


def _metric(task: Task) -> str:
    return "bits_per_byte" if isinstance(task, RunningTextTask) else task.metric


def _by_examples(model: TrainedModel, split: Split) -> tuple[Scores, np.ndarray]:
    """The scores, and the metric on each resample."""
    batches = list(model.answer_split(split))
    scores, outputs = model.score_answers(split, batches)
    return scores, _bootstrap(_measure(model, split, batches, outputs), len(split.ids))


def _by_parts(model: TrainedModel, split: Split, text: SharedText) -> tuple[Scores, np.ndarray]:
    """The same for running text, which each model cuts into blocks of its own."""
    task = cast(RunningTextTask, model.task)
    blocks = task.held_out_blocks(split.name)
    needed = text.blocks_needed(blocks)
    inputs, ids = [split.inputs[n] for n in needed], [split.ids[n] for n in needed]
    split = split._replace(
        inputs=inputs, references=inputs, ids=ids, seen_in_training=task.seen_in_training(inputs)
    )
    batches = list(model.answer_split(split))
    bits, sizes = text.bits(task, blocks, batches), text.sizes
    scores = model.score_answers(split, batches).scores
    scores |= {"bits_per_byte": float(bits.sum() / sizes.sum()), "parts": len(sizes)}
    return scores, _bootstrap(lambda places: bits[places].sum() / sizes[places].sum(), len(sizes))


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


def _require_same(
    name: str, task: Task, split: Split, first: str, other: Split | SharedText
) -> None:
    if not split.inputs:
        raise UserError(f"the {split.name} split has no examples. Choose another --split.")
    if isinstance(other, SharedText):
        is_same = other.is_in(cast(RunningTextTask, task).held_out_blocks(split.name))
    else:
        is_same = (split.inputs, split.references) == (other.inputs, other.references)
    if not is_same:
        raise UserError(
            f"{name} and {first} have different examples in {split.name}. Give both the same, "
            "with data keys such as data.valid=FILE."
        )


def _differing(models: Sequence[TrainedModel]) -> dict[str, list[Any]]:
    configs = [flatten(model.config) for model in models]
    values = {key: [x.get(key) for x in configs] for config in configs for key in config}
    return {key: x for key, x in values.items() if any(value != x[0] for value in x)}
