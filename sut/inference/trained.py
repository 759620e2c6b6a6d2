"""A trained model, as `sut.load` returns it. Each method hands its job to a module beside this."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from os import PathLike
from typing import Any, Self

import jax

from sut.config import Config, DecodeConfig, ModelConfig
from sut.config.files import Overrides, load_config
from sut.doctor.fallback import check_kernels
from sut.errors import UserError
from sut.inference.answers import Answers
from sut.inference.evaluation import Evaluation, score_answers
from sut.inference.generator import Generator, Request
from sut.inference.likelihood import Scorer, encode_pairs
from sut.inference.prediction import Prediction, predictions
from sut.inference.predictor import Predictor
from sut.inference.sampling import Seeds
from sut.inference.splits import Split, encode_inputs, read_splits
from sut.inference.streaming import pieces
from sut.inference.tracing import Trace, Traced, Tracer
from sut.inference.truncation import warn_of, warn_of_lines, warn_of_split
from sut.model import Transformer
from sut.model.weights import Weights, abstract_model, count_parameters, weights_of, with_weights
from sut.parallel import Partitioner
from sut.storage.changes import may_change
from sut.storage.models import open_folder
from sut.storage.stored_task import open_task
from sut.system.files import Location
from sut.system.progress import progress
from sut.tasks import Task


def check_threshold(threshold: float) -> float:
    if not 0 < threshold <= 1:
        raise UserError(f"{threshold} is no threshold. Give one above 0 and up to 1, such as 0.9.")
    return float(threshold)


class TrainedModel:
    def __init__(self, config: Config, task: Task, weights: Weights, updates: list[int]) -> None:
        self.config = config
        self.task = task
        self.partitioner = Partitioner(config)
        self.weights = jax.device_put(weights, self.partitioner.shardings(weights))
        self.updates = updates  # The weights are the mean of these updates' checkpoints.
        self._shapes = abstract_model(_within_a_block(config.model, task.block_size), task.symbols)
        self._generator = Generator(task, self.partitioner, config.eval.batch_tokens)
        self._predictors: dict[tuple[ModelConfig, DecodeConfig], Predictor] = {}
        self._records, self._padded_length = False, 0
        self._scorer = Scorer(self._shapes, self.partitioner, config.eval.batch_tokens)
        self._tracer = Tracer(self._shapes, task, self.partitioner, config.eval.batch_tokens)

    @classmethod
    def open(
        cls, path: str | PathLike[str], overrides: Overrides = (), task: Task | None = None
    ) -> Self:
        """A `task` that has already read its data saves reading it again."""
        folder = open_folder(path)
        config = folder.read_config(overrides)
        task = task or open_task(folder, config)
        needed = stored = weights_of(abstract_model(config.model, task.symbols))
        trained = folder.trained_config().model
        if trained.halting_rule != config.model.halting_rule:  # Its halting head is left behind.
            stored = weights_of(abstract_model(trained, task.symbols))
        weights, updates = folder.read_weights(Partitioner(config).placed(stored), config.eval)
        check_kernels(config.model, training=False)
        return cls(config, task, {name: weights[name] for name in needed}, updates)

    def with_weights(self, weights: Weights, updates: list[int]) -> Self:
        """The same model with other weights. The two share their compiled programs."""
        other = copy(self)
        other.weights, other.updates = weights, updates
        return other

    def recording(self, padded_length: int = 0) -> Self:
        """The same model, for a caller that traces all that it answers.

        Where an answer takes one pass, `trace_answers` then has no second one to compile or run.
        Inputs of up to `padded_length` tokens share one program.
        """
        other, tokens = copy(self), self.config.eval.batch_tokens
        other._generator = Generator(self.task, self.partitioner, tokens, padded_length)
        other._predictors, other._records, other._padded_length = {}, True, padded_length
        longer = padded_length * 3 // 2  # An answer can outgrow its input.
        other._tracer = Tracer(self._shapes, self.task, self.partitioner, tokens, longer)
        return other

    @property
    def module(self) -> Transformer:
        """The Flax NNX module, with the trained weights."""
        return with_weights(self._shapes, self.weights)

    @property
    def parameters(self) -> int:
        return count_parameters(self._shapes)

    def predict(self, lines: Sequence[str]) -> list[str]:
        """One output for each input. A blank input gives an empty output."""
        return [prediction.output for prediction in self.explain(lines)]

    def explain(
        self, lines: Sequence[str], first_line: int = 1, seeds: Seeds | None = None
    ) -> list[Prediction]:
        """`predict`, with the depth of each token. Errors count lines from `first_line`.

        A stream that comes in several calls gives each the same `seeds`.
        """
        ids = self.encode(lines, first_line=first_line)
        batches = list(self.answer(ids, seeds=seeds))
        self._warn(batches, first_line)
        return predictions(self.task, ids, batches, self.config.decode.nbest)

    def generate(self, prompts: Sequence[str], **settings: Any) -> list[str]:
        """`predict`, with other `steps`, another `threshold`, or any `decode` keys, such as
        `temperature`, `stop` or `max_new_tokens`. An empty prompt starts a text.
        """
        ids = self._encode_prompts(prompts)
        batches = list(self._answer(self._request_with(settings), ids))
        return [prediction.output for prediction in predictions(self.task, ids, batches)]

    def stream(self, prompt: str, **settings: Any) -> Iterator[str]:
        """What `generate` gives for one prompt, in pieces as they are made."""
        if not isinstance(prompt, str):
            raise UserError("stream takes one prompt, as a string. For several, use generate.")
        return self._stream(self._request_with(settings), self._encode_prompts([prompt])[0])

    def stream_line(self, line: str, number: int, seeds: Seeds) -> Iterator[str]:
        """The same for `explain`."""
        (ids,) = self.encode([line], first_line=number)
        return self._stream(self._request(None, seeds), ids, number)

    def trace(
        self,
        lines: Sequence[str],
        threshold: float | None = None,
        first_line: int = 1,
        *,
        hidden_states: bool = False,
        seeds: Seeds | None = None,
    ) -> list[Trace]:
        """`predict`, with each token's remaining mass, experts and gates at each step."""
        ids = self.encode(lines, first_line=first_line)
        batches = list(self.answer(ids, threshold, seeds=seeds))
        self._warn(batches, first_line)
        return self.trace_answers(lines, ids, batches, threshold, hidden_states).traces

    def score(
        self,
        sources: Sequence[str],
        targets: Sequence[str],
        origins: tuple[str, str] = ("sources", "targets"),
    ) -> list[float]:
        """The natural logarithm of the probability of each target, given its source.

        Errors call the two lists by their `origins`.
        """
        examples = encode_pairs(self.task, self.config.model, sources, targets, origins)
        found = self._scorer(self.weights, examples, self.config.model.threshold)
        return found.log_probability.tolist()

    def evaluate(
        self,
        splits: Sequence[str] = (),
        limit: int | None = None,
        references: Sequence[Location] = (),
    ) -> dict[str, Evaluation]:
        """The named splits, or all of them. All are read before any is run.

        For one split, `references` are files with a further right answer for each example.
        """
        found = {}
        for name, split in self.read_splits(splits, limit, references).items():
            batches: list[Answers] = []
            with progress(f"scoring {name}", len(split.ids)) as advance:
                for batch in self.answer_split(split):
                    batches.append(batch)
                    advance(len(batch.members))
            found[name] = self.score_answers(split, batches)
            warn_of_split(self.config, name, found[name].scores)
        return found

    # The stages of the methods above, for callers that repeat or share one.

    def read_splits(
        self, names: Sequence[str] = (), limit: int | None = None, more: Sequence[Location] = ()
    ) -> dict[str, Split]:
        return read_splits(self.task, self.config.model, names, limit, more)

    def encode(
        self, lines: Sequence[str], origin: str = "", first_line: int = 1
    ) -> list[list[int]]:
        return encode_inputs(self.task, self.config.model, lines, origin, first_line)

    def answer(
        self,
        ids: list[list[int]],
        threshold: float | None = None,
        reading: bool = False,
        seeds: Seeds | None = None,
        decode: DecodeConfig | None = None,
    ) -> Iterator[Answers]:
        """Each batch is run when it is asked for. With `reading`, the inputs are only scored."""
        request = self._request(threshold, seeds, decode)
        if reading:
            return self._predictor(request).read(self.weights, ids, request.threshold)
        return self._answer(request, ids)

    def answer_split(self, split: Split, threshold: float | None = None) -> Iterator[Answers]:
        """What `score_answers` takes. A language model reads its inputs, and adds nothing."""
        return self.answer(split.ids, threshold, reading=self.task.scored_by_likelihood)

    def trace_answers(
        self,
        lines: Sequence[str],
        ids: list[list[int]],
        batches: Iterable[Answers],
        threshold: float | None = None,
        hidden_states: bool = False,
    ) -> Traced:
        threshold = self._threshold(threshold)
        return self._tracer(self.weights, lines, ids, list(batches), threshold, hidden_states)

    def score_answers(self, split: Split, batches: Sequence[Answers]) -> Evaluation:
        return score_answers(self.task, self.config.model, split, batches)

    def _answer(self, request: Request, ids: list[list[int]]) -> Iterator[Answers]:
        if self.task.symbols.end is not None:
            return self._generator.answer(request, ids)
        return self._predictor(request).answer(self.weights, ids, request.threshold, request.seeds)

    def _stream(self, request: Request, ids: list[int], line: int | None = None) -> Iterator[str]:
        if not ids or self.task.symbols.end is None:
            (found,) = predictions(self.task, [ids], list(self._answer(request, [ids])))
            return iter([found.output] if found.output else [])

        def growing() -> Iterator[list[int]]:
            is_truncated = False
            for tokens, is_truncated in self._generator.stream(request, ids):  # noqa: B007
                yield tokens
            if is_truncated and line and not self.task.block_size:
                warn_of(self.config, [line])

        return pieces(self.task, ids, growing(), request.decode.stop)

    def _encode_prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        ids = self.encode(prompts)
        return [x or self.task.encode("") for x in ids] if self.task.scored_by_likelihood else ids

    def _request(
        self, threshold: float | None, seeds: Seeds | None, decode: DecodeConfig | None = None
    ) -> Request:
        decode = decode or self.config.decode
        seeds = seeds or Seeds(decode.seed)
        return Request(self._shapes, self.weights, decode, self._threshold(threshold), seeds)

    def _request_with(self, settings: dict[str, Any]) -> Request:
        own = {
            key: x for key in ("steps", "threshold") if (x := settings.pop(key, None)) is not None
        }
        config = load_config(self.config, {"decode": settings, "model": own})
        request = self._request(config.model.threshold, None, config.decode)
        if (steps := config.model.steps) == self.config.model.steps:
            return request
        if not may_change("model.steps", "eval", self.config, config):
            raise UserError(
                f"this model has weights for each of {self.config.model.steps} steps, so it cannot "
                f"take {steps}. Leave out steps."
            )
        changed = self._shapes.config.model_copy(update={"steps": steps})
        return request._replace(model=abstract_model(changed, self.task.symbols))

    def _predictor(self, request: Request) -> Predictor:
        decode = request.decode.model_copy(update={"seed": 0})  # One program serves every seed.
        if (key := (request.model.config, decode)) not in self._predictors:
            options = (self.config.eval.batch_tokens, self._records, self._padded_length)
            self._predictors[key] = Predictor(
                request.model, self.task, decode, self.partitioner, *options
            )
        return self._predictors[key]

    def _threshold(self, given: float | None) -> float:
        return self.config.model.threshold if given is None else check_threshold(given)

    def _warn(self, batches: Sequence[Answers], first_line: int) -> None:
        if not self.task.block_size:  # Running text has no end, so it always reaches the limit.
            warn_of_lines(self.config, batches, first_line)


def _within_a_block(config: ModelConfig, block_size: int | None) -> ModelConfig:
    """Past the length of its training blocks, a model of running text sees a sliding window."""
    if not block_size or config.attention.pattern != "dense":
        return config
    window = {"pattern": "local", "pattern_width": block_size - 1}
    return config.model_copy(update={"attention": config.attention.model_copy(update=window)})
