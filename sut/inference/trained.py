"""A trained model, as `sut.load` returns it."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from sut.config import Config
from sut.data.examples import Examples, Sequences
from sut.data.text import encode_lines
from sut.errors import UserError
from sut.inference.answering import Answerer, Answers
from sut.inference.cost import count_macs, macs_by_component, without_halting, without_sparsity
from sut.inference.likelihood import Scorer
from sut.model import PADDING, Transformer
from sut.model.weights import Weights, blueprint, weights_of, with_weights
from sut.parallel import Layout
from sut.storage.models import open_folder
from sut.tasks import Task, choose_splits, make_task


class Prediction(NamedTuple):
    output: str
    tokens: list[str]  # Of the input, as the model saw it.
    depths: list[int]  # The steps that each of those tokens took.
    log_probability: float | None  # Of the output. None for a blank input.


class Evaluation(NamedTuple):
    scores: dict[str, Any]  # A split with no examples has None for each mean.
    outputs: list[str]


class TrainedModel:
    def __init__(self, config: Config, task: Task, weights: Weights, updates: list[int]) -> None:
        self.config = config
        self.task = task
        self.layout = Layout(config)
        self.weights = jax.device_put(weights, self.layout.shardings(weights))
        self.updates = updates  # Of the checkpoints whose mean the weights are.
        self._answerer = Answerer(config, task, self.layout)

    @classmethod
    def open(
        cls, path: str | PathLike[str], overrides: Sequence[str] = (), task: Task | None = None
    ) -> Self:
        """A `task` that has already read its data saves reading it again."""
        folder = open_folder(path)
        config = folder.read_config(overrides)
        task = task or make_task(config, stored=folder.path)
        shapes = Layout(config).placed(weights_of(blueprint(config.model, task.symbols)))
        return cls(config, task, *folder.read_weights(shapes, config.eval))

    @property
    def module(self) -> Transformer:
        """The Flax NNX module, with the trained weights."""
        return with_weights(self._answerer.model, self.weights)

    def predict(self, lines: Sequence[str]) -> list[str]:
        """One output for each input. A blank input gives an empty output."""
        return [prediction.output for prediction in self.explain(lines)]

    def explain(self, lines: Sequence[str], first_line: int = 1) -> list[Prediction]:
        """`predict`, with the depth of each token. Errors count lines from `first_line`."""
        predictions, _ = self._answer(self._encode_inputs(lines, "", first_line))
        return predictions

    def score(self, sources: Sequence[str], targets: Sequence[str]) -> list[float]:
        """The natural logarithm of the probability of each target, given its source."""
        if len(sources) != len(targets):
            raise UserError(f"there are {len(sources)} sources but {len(targets)} targets.")
        examples = Examples(
            Sequences.of(encode_lines(self.task.encode, sources, "sources")),
            Sequences.of(encode_lines(self.task.encode_target, targets, "targets")),
        )
        found = self._scorer(self.weights, examples, self.config.model.threshold)
        return found.log_probability.tolist()

    def evaluate(self, splits: Sequence[str] = ()) -> dict[str, Evaluation]:
        """The named splits, or all of them. All are read before any is run."""
        held = {}
        for split in choose_splits(self.task, splits):
            inputs, references, origin = self.task.held_out(split)
            held[split] = (self._encode_inputs(inputs, origin, 1), references)
        return {split: self._evaluate(*lines) for split, lines in held.items()}

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.config, self.task.symbols, self.layout)

    def _encode_inputs(self, lines: Sequence[str], origin: str, first_line: int) -> list[list[int]]:
        def encode(line: str) -> list[int]:
            return self.task.encode(line) if line.strip() else []

        return encode_lines(encode, lines, origin, first_line)

    def _answer(self, inputs: list[list[int]]) -> tuple[list[Prediction], list[Answers]]:
        places = [place for place, ids in enumerate(inputs) if ids]
        sources = Sequences.of([inputs[place] for place in places])
        predictions = [Prediction("", [], [], None) for _ in inputs]
        batches = list(self._answerer(self.weights, sources, self.config.model.threshold))
        for batch in batches:
            for row, member in enumerate(batch.members):
                ids, answer = inputs[places[member]], batch.tokens[row]
                predictions[places[member]] = Prediction(
                    self.task.decode(answer[answer != PADDING].tolist()),
                    self.task.spell(ids),
                    batch.depths["encoder"][row, : len(ids)].tolist(),
                    float(batch.log_probability[row]),
                )
        return predictions, batches

    def _evaluate(self, inputs: list[list[int]], references: list[str]) -> Evaluation:
        config, symbols = self.config.model, self.task.symbols
        predictions, batches = self._answer(inputs)
        outputs = [prediction.output for prediction in predictions]
        depths = [depth for batch in batches for depth in batch.depths.values()]
        steps = sum(int(depth.sum()) for depth in depths)
        tokens = sum(int(np.count_nonzero(depth)) for depth in depths)
        macs: Counter[str] = Counter()
        for batch in batches:
            macs.update(macs_by_component(config, symbols, batch.depths))
        full = [without_halting(config, batch.depths) for batch in batches]
        dense = without_sparsity(config)
        scores = {
            "examples": len(inputs),
            **(self.task.score(outputs, references) if inputs else {self.task.metric: None}),
            "mean_depth": steps / tokens if tokens else None,
            "macs": macs.total(),
            "macs_by_component": dict(macs),
            "macs_without_halting": sum(count_macs(config, symbols, depths) for depths in full),
            "macs_without_sparsity": sum(count_macs(dense, symbols, depths) for depths in full),
            "seconds": sum(batch.seconds for batch in batches),
        }
        return Evaluation(scores, outputs)
