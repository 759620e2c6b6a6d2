"""A trained model, as `sut.load` returns it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from os import PathLike
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from sut.config import Config
from sut.data.examples import Examples, Sequences
from sut.data.fitting import check_examples, check_length
from sut.data.text import encode_lines
from sut.errors import UserError
from sut.inference.answering import Answerer, Answers
from sut.inference.cost import count_macs, macs_by_component, without_halting, without_sparsity
from sut.inference.likelihood import Scorer
from sut.inference.tracing import Trace, Traced, Tracer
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


class Split(NamedTuple):
    """The examples taken from a held-out split, read and encoded once."""

    name: str
    size: int  # Of the whole split.
    inputs: list[str]
    references: list[str]
    ids: list[list[int]]  # Empty for a blank input.


def check_threshold(threshold: float) -> float:
    if not 0 < threshold <= 1:
        raise UserError(f"{threshold} is no threshold. Give one above 0 and up to 1, such as 0.9.")
    return float(threshold)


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
        ids = self.encode(lines, first_line=first_line)
        return self._predictions(ids, self.answer(ids))

    def trace(
        self, lines: Sequence[str], threshold: float | None = None, first_line: int = 1
    ) -> list[Trace]:
        """`predict`, with each token's remaining mass, experts and gates at each step."""
        ids = self.encode(lines, first_line=first_line)
        return self.trace_answers(lines, ids, self.answer(ids, threshold), threshold).traces

    def score(self, sources: Sequence[str], targets: Sequence[str]) -> list[float]:
        """The natural logarithm of the probability of each target, given its source."""
        if len(sources) != len(targets):
            raise UserError(f"there are {len(sources)} sources but {len(targets)} targets.")
        examples = Examples(
            Sequences.of(encode_lines(self.task.encode, sources, "sources")),
            Sequences.of(encode_lines(self.task.encode_target, targets, "targets")),
        )
        check_examples(self.config.model, examples)
        found = self._scorer(self.weights, examples, self.config.model.threshold)
        return found.log_probability.tolist()

    def evaluate(
        self, splits: Sequence[str] = (), limit: int | None = None
    ) -> dict[str, Evaluation]:
        """The named splits, or all of them. All are read before any is run."""
        return {
            name: self.score_answers(split, list(self.answer_split(split)))
            for name, split in self.read_splits(splits, limit).items()
        }

    # The stages of the methods above, for callers that repeat or share one.

    def read_splits(self, names: Sequence[str] = (), limit: int | None = None) -> dict[str, Split]:
        """At most `limit` examples of each, evenly spaced."""
        if limit is not None and limit < 1:
            raise UserError(f"a limit of {limit} leaves no examples. Give 1 or more.")
        splits = {}
        for name in choose_splits(self.task, names):
            inputs, references, origin = self.task.held_out(name)
            size, ids = len(inputs), self.encode(inputs, origin)
            count = min(size, limit or size)
            kept = [number * size // count for number in range(count)]
            splits[name] = Split(
                name,
                size,
                [inputs[place] for place in kept],
                [references[place] for place in kept],
                [ids[place] for place in kept],
            )
        return splits

    def encode(
        self, lines: Sequence[str], origin: str = "", first_line: int = 1
    ) -> list[list[int]]:
        def encode(line: str) -> list[int]:
            ids = self.task.encode(line) if line.strip() else []
            check_length(self.config.model, len(ids))
            return ids

        return encode_lines(encode, lines, origin, first_line)

    def answer(
        self, ids: list[list[int]], threshold: float | None = None, reading: bool = False
    ) -> Iterator[Answers]:
        """Each batch is run when it is asked for. Blank inputs are in none."""
        places = np.flatnonzero([len(source) for source in ids])
        sources = Sequences.of([ids[place] for place in places])
        for batch in self._answerer(self.weights, sources, self._threshold(threshold), reading):
            yield batch._replace(members=places[batch.members])

    def answer_split(self, split: Split, threshold: float | None = None) -> Iterator[Answers]:
        """What `score_answers` takes. A language model reads its inputs, and adds nothing."""
        return self.answer(split.ids, threshold, reading=self.task.metric == "perplexity")

    def trace_answers(
        self,
        lines: Sequence[str],
        ids: list[list[int]],
        batches: Iterable[Answers],
        threshold: float | None = None,
    ) -> Traced:
        threshold = self._threshold(threshold)
        answers = {
            place: tokens[tokens != PADDING].tolist()
            for batch in batches
            for place, tokens in zip(batch.members, batch.tokens, strict=True)
        }
        sources = Sequences.of([ids[place] for place in answers])
        examples = Examples(sources, Sequences.of(list(answers.values())))
        found, usage = self._tracer(self.weights, examples, threshold)
        traces = [Trace(line, "", threshold, {}) for line in lines]
        for (place, answer), stacks in zip(answers.items(), found, strict=True):
            traces[place] = Trace(lines[place], self.task.decode(answer), threshold, stacks)
        return Traced(traces, usage)

    def score_answers(self, split: Split, batches: Sequence[Answers]) -> Evaluation:
        config, symbols = self.config.model, self.task.symbols
        inputs, references = split.ids, split.references
        predictions = self._predictions(inputs, batches)
        outputs = [prediction.output for prediction in predictions]
        depths = [depth for batch in batches for depth in batch.depths.values()]
        steps = sum(int(depth.sum()) for depth in depths)
        tokens = sum(int(np.count_nonzero(depth)) for depth in depths)
        macs: Counter[str] = Counter()
        for batch in batches:
            macs.update(macs_by_component(config, symbols, batch.depths))
        full = [without_halting(config, batch.depths) for batch in batches]
        dense = without_sparsity(config)
        if self.task.metric == "perplexity":
            log_probability = sum(float(batch.log_probability.sum()) for batch in batches)
            quality = {"perplexity": float(np.exp(-log_probability / tokens)) if tokens else None}
        else:
            quality = self.task.score(outputs, references) if inputs else {self.task.metric: None}
        scores = {
            "examples": len(inputs),
            **quality,
            "mean_depth": steps / tokens if tokens else None,
            "macs": macs.total(),
            "macs_by_component": dict(macs),
            "macs_without_halting": sum(count_macs(config, symbols, depths) for depths in full),
            "macs_without_sparsity": sum(count_macs(dense, symbols, depths) for depths in full),
            "seconds": sum(batch.seconds for batch in batches),
        }
        return Evaluation(scores, outputs)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.config, self.task.symbols, self.layout)

    @cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self.config, self.task, self.layout)

    def _threshold(self, given: float | None) -> float:
        return self.config.model.threshold if given is None else check_threshold(given)

    def _predictions(self, inputs: list[list[int]], batches: Iterable[Answers]) -> list[Prediction]:
        predictions = [Prediction("", [], [], None) for _ in inputs]
        first_stack = next(iter(self.config.model.stacks))
        for batch in batches:
            for row, place in enumerate(batch.members):
                ids, answer = inputs[place], batch.tokens[row]
                predictions[place] = Prediction(
                    self.task.decode(answer[answer != PADDING].tolist()),
                    self.task.spell(ids),
                    batch.depths[first_stack][row, : len(ids)].tolist(),
                    float(batch.log_probability[row]),
                )
        return predictions
