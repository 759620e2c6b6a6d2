"""Scoring a split: the task's metric, with depth, MACs and time."""

import numpy as np

from sut.data.examples import Examples
from sut.inference.answering import Answerer
from sut.inference.cost import count_macs, without_halting
from sut.model.weights import Weights
from sut.tasks import Task

# A split with no examples has None for each mean.
Scores = dict[str, float | None]


def evaluate(
    answerer: Answerer, weights: Weights, task: Task, examples: Examples, threshold: float
) -> Scores:
    config = answerer.model.config
    answers = np.zeros((len(examples), 1), int)
    targets = examples.target.padded(len(examples), 1)
    loss = seconds = 0.0
    steps = tokens = macs = most_macs = 0
    for batch in answerer(weights, examples.source, threshold):
        answers[batch.members] = batch.log_probabilities.argmax(1, keepdims=True)
        loss -= float(np.take_along_axis(batch.log_probabilities, targets[batch.members], 1).sum())
        steps += sum(int(depth.sum()) for depth in batch.depths.values())
        tokens += sum(int(np.count_nonzero(depth)) for depth in batch.depths.values())
        macs += count_macs(config, task.symbols, batch.depths)
        most_macs += count_macs(config, task.symbols, without_halting(config, batch.depths))
        seconds += batch.seconds
    return {
        "examples": len(examples),
        task.metric: task.score(answers.tolist(), examples) if tokens else None,
        "loss": loss / len(examples) if tokens else None,
        "mean_depth": steps / tokens if tokens else None,
        "macs": macs,
        "macs_without_halting": most_macs,
        "seconds": seconds,
    }
