"""The quality and the cost of a model's answers to one split."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sut.config import ModelConfig
from sut.data.examples import Sequences
from sut.inference.answers import Answers
from sut.inference.prediction import predictions
from sut.inference.splits import Split
from sut.model import VocabSpec
from sut.model.cost import (
    by_sequence,
    count_macs,
    macs_by_component,
    without_halting,
    without_sparsity,
)
from sut.tasks import Task
from sut.tasks.scoring import Scores, Scoring


class Evaluation(NamedTuple):
    scores: Scores  # A split with no examples has None for each mean.
    outputs: list[str]


def score_answers(
    task: Task, config: ModelConfig, split: Split, batches: Sequence[Answers]
) -> Evaluation:
    found = predictions(task, split.ids, batches)
    outputs = [prediction.output for prediction in found]
    depths = [depth for batch in batches for depth in batch.depths.values()]
    steps = sum(int(depth.sum()) for depth in depths)
    tokens = sum(int(np.count_nonzero(depth)) for depth in depths)
    scores = {
        "examples": len(split.ids),
        "seen_in_training": split.seen_in_training,
        **_quality(task, split, batches, outputs, tokens),
        "truncated": sum(prediction.truncated for prediction in found),
        "mean_depth": steps / tokens if tokens else None,
        **_macs(config, task.symbols, split, batches),
        "seconds": sum(batch.seconds for batch in batches),
    }
    return Evaluation(scores, outputs)


def _quality(
    scoring: Scoring, split: Split, batches: Sequence[Answers], outputs: list[str], tokens: int
) -> Scores:
    if scoring.scored_by_likelihood and tokens:
        log_probability = sum(float(batch.log_probability.sum()) for batch in batches)
        return scoring.score_likelihood(log_probability, tokens, split.inputs)
    if outputs and not scoring.scored_by_likelihood:
        return scoring.score_against(outputs, [split.references, *split.more_references])
    return {scoring.metric: None}


def _macs(
    config: ModelConfig, symbols: VocabSpec, split: Split, batches: Sequence[Answers]
) -> dict[str, Any]:
    if config.pair_encoder != "joint":
        batches = [_by_sequence(config, symbols, split, batch) for batch in batches]
    macs: Counter[str] = Counter()
    for batch in batches:
        macs.update(macs_by_component(config, symbols, batch.depths))
    full = [without_halting(config, batch.depths) for batch in batches]
    dense = without_sparsity(config)
    return {
        "macs": macs.total(),
        "macs_with_beam": sum(count_macs(config, symbols, batch.searched) for batch in batches),
        "macs_by_component": dict(macs),
        "macs_without_halting": sum(count_macs(config, symbols, depths) for depths in full),
        "macs_without_sparsity": sum(count_macs(dense, symbols, depths) for depths in full),
    }


def _by_sequence(config: ModelConfig, symbols: VocabSpec, split: Split, batch: Answers) -> Answers:
    """The two halves of a pair are encoded apart, so each counts as a sequence of its own."""
    source = Sequences.of([split.ids[place] for place in batch.members])
    ids = source.padded(*batch.depths["encoder"].shape)
    depths = by_sequence(config, symbols, batch.depths, ids)
    return batch._replace(depths=depths, searched=depths)
