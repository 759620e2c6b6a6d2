"""A trained model, as `sut.load` returns it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from os import PathLike
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from sut.config import Config, DecodeConfig
from sut.config.files import Overrides, load_config
from sut.data.corpus import read_aligned
from sut.data.examples import Examples, Sequences
from sut.data.lengths import check_examples, check_length
from sut.doctor.fallback import check_kernels
from sut.errors import LineError, UserError
from sut.inference.likelihood import Scorer
from sut.inference.prediction import Prediction, predictions
from sut.inference.predictor import Answers, Predictor
from sut.inference.sampling import Seeds
from sut.inference.tracing import Trace, Traced, Tracer
from sut.inference.truncation import warn_of_lines, warn_of_split
from sut.model import PADDING, Transformer
from sut.model.cost import (
    by_sequence,
    count_macs,
    macs_by_component,
    without_halting,
    without_sparsity,
)
from sut.model.weights import Weights, abstract_model, weights_of, with_weights
from sut.parallel import Partitioner
from sut.storage.models import open_folder
from sut.storage.stored_task import open_task
from sut.system.files import Location
from sut.system.progress import progress
from sut.system.remote import local_copy
from sut.system.text import encode_lines
from sut.tasks import Task, choose_splits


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
    more_references: Sequence[list[str]] = ()
    seen_in_training: int | None = None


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
        self.updates = updates  # Of the checkpoints whose mean the weights are.
        self._windowed = _within_a_block(config, task)
        self._predictor = Predictor(self._windowed, task, self.partitioner)
        self._samplers: dict[DecodeConfig, Predictor] = {}
        self._scorer = Scorer(self._windowed, task.symbols, self.partitioner)
        self._tracer = Tracer(self._windowed, task, self.partitioner)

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

    def recording(self, one_length: int = 0) -> Self:
        """The same model, for a caller that traces all that it answers.

        Where an answer takes one pass, `trace_answers` then has no second one to compile or run.
        Inputs of up to `one_length` tokens share one program.
        """
        other = copy(self)
        parts = (self._windowed, self.task, self.partitioner)
        other._predictor = Predictor(*parts, records=True, one_length=one_length)
        other._tracer = Tracer(*parts, one_length * 3 // 2)  # An answer can outgrow its input.
        return other

    @property
    def module(self) -> Transformer:
        """The Flax NNX module, with the trained weights."""
        return with_weights(self._predictor.model, self.weights)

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
        return predictions(self.config, self.task, ids, batches)

    def generate(self, prompts: Sequence[str], **settings: Any) -> list[str]:
        """`predict`, with any of the `decode` keys changed: `temperature`, `top_k`, `top_p`, `seed`
        or `max_new_tokens`, for instance. An empty prompt starts a text.
        """
        decode = load_config(self.config, {"decode": settings}).decode
        shared = decode.model_copy(update={"seed": 0})  # One program serves every seed.
        config = self._windowed.model_copy(update={"decode": decode})
        if shared not in self._samplers:
            self._samplers[shared] = Predictor(config, self.task, self.partitioner)
        other = copy(self)
        other.config, other._predictor = config, self._samplers[shared]
        ids = self.encode(prompts)
        if self.task.scored_by_likelihood:
            ids = [x or self.task.encode("") for x in ids]
        return [x.output for x in predictions(config, self.task, ids, list(other.answer(ids)))]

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
        if len(sources) != len(targets):
            raise UserError(f"there are {len(sources)} sources but {len(targets)} targets.")
        examples = Examples(
            Sequences.of(encode_lines(self.task.encode, sources, origins[0])),
            Sequences.of(encode_lines(self.task.encode_target, targets, origins[1])),
        )
        check_examples(self.config.model, examples, origins[1])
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
        """At most `limit` examples of each, evenly spaced."""
        if limit is not None and limit < 1:
            raise UserError(f"a limit of {limit} leaves no examples. Give 1 or more.")
        splits = {}
        if more and (len(names) != 1 or self.task.scored_by_likelihood):
            raise UserError(
                "further references are for one split with answers. Name it with --split."
            )
        for name in choose_splits(self.task, names):
            inputs, references, origin = self.task.held_out(name)
            size = len(inputs)
            others = [read_aligned(local_copy(x), references, name, "reference") for x in more]
            count = min(size, limit or size)
            kept = [number * size // count for number in range(count)]
            # The rest are blanked and not dropped, so that an error names the right line.
            taken = set(kept)
            try:
                ids = self.encode([x if n in taken else "" for n, x in enumerate(inputs)], origin)
            except LineError as error:
                raise self.task.located(name, error) from None
            splits[name] = Split(
                name,
                size,
                [inputs[place] for place in kept],
                [references[place] for place in kept],
                [ids[place] for place in kept],
                [[lines[place] for place in kept] for lines in others],
                self.task.seen_in_training([inputs[place] for place in kept]),
            )
        return splits

    def encode(
        self, lines: Sequence[str], origin: str = "", first_line: int = 1
    ) -> list[list[int]]:
        def encode(line: str) -> list[int]:
            ids = self.task.encode(line) if line.strip() or (line and self.task.block_size) else []
            check_length(self.config.model, len(ids))
            return ids

        return encode_lines(encode, lines, origin, first_line)

    def answer(
        self,
        ids: list[list[int]],
        threshold: float | None = None,
        reading: bool = False,
        seeds: Seeds | None = None,
    ) -> Iterator[Answers]:
        """Each batch is run when it is asked for. Blank inputs are in none."""
        places = np.flatnonzero([len(source) for source in ids])
        sources = [ids[place] for place in places]
        inputs = (self.weights, Sequences.of(sources), self._threshold(threshold))
        if reading:
            batches = self._predictor.read(*inputs)
        else:
            decode = self.config.decode
            seed_of = seeds or Seeds(decode.seed)
            batches = self._predictor(
                *inputs, [seed_of(x) if decode.temperature else 0 for x in sources]
            )
        for batch in batches:
            yield batch._replace(members=places[batch.members])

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
        threshold, batches = self._threshold(threshold), list(batches)
        answers = {
            place: tokens[tokens != PADDING].tolist()
            for batch in batches
            for place, tokens in zip(batch.members, batch.tokens, strict=True)
        }
        recorded = [(x.members, x.recording) for x in batches if x.recording and not hidden_states]
        if recorded:
            by_place, usage = self._tracer.unpack(len(lines), recorded)
            found = [by_place[place] for place in answers]
        else:
            sources = Sequences.of([ids[place] for place in answers])
            examples = Examples(sources, Sequences.of(list(answers.values())))
            found, usage = self._tracer(self.weights, examples, threshold, hidden_states)
        traces = [Trace(line, "", threshold, {}) for line in lines]
        for (place, answer), stacks in zip(answers.items(), found, strict=True):
            traces[place] = Trace(
                lines[place], self.task.decode_after(ids[place], answer), threshold, stacks
            )
        return Traced(traces, usage)

    def score_answers(self, split: Split, batches: Sequence[Answers]) -> Evaluation:
        config, symbols = self.config.model, self.task.symbols
        inputs, references = split.ids, split.references
        found = predictions(self.config, self.task, inputs, batches)
        outputs = [prediction.output for prediction in found]
        depths = [depth for batch in batches for depth in batch.depths.values()]
        steps = sum(int(depth.sum()) for depth in depths)
        tokens = sum(int(np.count_nonzero(depth)) for depth in depths)
        macs: Counter[str] = Counter()
        batches = [self._by_sequence(batch, inputs) for batch in batches]
        for batch in batches:
            macs.update(macs_by_component(config, symbols, batch.depths))
        full = [without_halting(config, batch.depths) for batch in batches]
        dense = without_sparsity(config)
        quality: dict[str, Any] = {self.task.metric: None}
        if self.task.scored_by_likelihood and tokens:
            log_probability = sum(float(batch.log_probability.sum()) for batch in batches)
            quality = self.task.score_likelihood(log_probability, tokens, split.inputs)
        elif inputs and not self.task.scored_by_likelihood:
            quality = self.task.score_against(outputs, [references, *split.more_references])
        scores = {
            "examples": len(inputs),
            "seen_in_training": split.seen_in_training,
            **quality,
            "truncated": sum(prediction.truncated for prediction in found),
            "mean_depth": steps / tokens if tokens else None,
            "macs": macs.total(),
            "macs_with_beam": sum(count_macs(config, symbols, batch.searched) for batch in batches),
            "macs_by_component": dict(macs),
            "macs_without_halting": sum(count_macs(config, symbols, depths) for depths in full),
            "macs_without_sparsity": sum(count_macs(dense, symbols, depths) for depths in full),
            "seconds": sum(batch.seconds for batch in batches),
        }
        return Evaluation(scores, outputs)

    def _by_sequence(self, batch: Answers, inputs: Sequence[list[int]]) -> Answers:
        """With the depths that its MACs are counted from."""
        if self.config.model.pair_encoder == "joint":
            return batch
        source = Sequences.of([inputs[n] for n in batch.members])
        ids = source.padded(*batch.depths["encoder"].shape)
        depths = by_sequence(self.config.model, self.task.symbols, batch.depths, ids)
        return batch._replace(depths=depths, searched=depths)

    def _threshold(self, given: float | None) -> float:
        return self.config.model.threshold if given is None else check_threshold(given)

    def _warn(self, batches: Sequence[Answers], first_line: int) -> None:
        if not self.task.block_size:  # Running text has no end, so it always reaches the limit.
            warn_of_lines(self.config, batches, first_line)


def _within_a_block(config: Config, task: Task) -> Config:
    """Past the length of its training blocks, a model of running text sees a sliding window."""
    if not task.block_size or config.model.attention.pattern != "dense":
        return config
    window = {"pattern": "local", "pattern_width": task.block_size - 1}
    attention = config.model.attention.model_copy(update=window)
    return config.model_copy(
        update={"model": config.model.model_copy(update={"attention": attention})}
    )
