"""All that the rest of the package knows of a task."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool

from sut.config import Config, DataConfig
from sut.config.registry import Part
from sut.data.batching import Batch
from sut.data.examples import Examples, Indices
from sut.data.provenance import DataFile, Keys, Provenance, hashed
from sut.errors import LineError
from sut.model import VocabSpec
from sut.model.extra_loss import ExtraLoss
from sut.tasks.description import Description, Published, Verdict

Scores = dict[str, Any]
# Lists with one reference for each example. In all but the first, a blank one means none.
References = Sequence[Sequence[str]]


class HeldOut(NamedTuple):
    inputs: list[str]
    references: list[str]
    origin: str  # Of the inputs, for messages.


class Task(Part):
    """Text in; examples, extra losses and metrics out. It is made as `cls(config, stored)`.

    `stored` is a folder that `store` wrote to, or None for a new run. A task should read its data
    only when a method first needs it, so that a trained model opens without the data.
    """

    kind = "task"
    needs: ClassVar[Sequence[str]] = ("examples", "held_out", "encode", "encode_target", "spell")
    layouts: ClassVar[Sequence[str]] = ("encoder-decoder", "decoder", "classifier", "tagger")
    data_keys: ClassVar[Sequence[str]] = ()  # Those that it reads of the keys that tasks share.
    settled_keys: ClassVar[Sequence[str]] = ()  # Of those, the ones that the weights depend on.
    split_names: ClassVar[Sequence[str]] = ()  # The values of `data.split`.
    free_settings: ClassVar[Sequence[str]] = ()  # Its own `Settings` that a run may change.
    stored_files: ClassVar[Sequence[str]] = ()  # What `store` writes.
    has_separator: ClassVar[bool] = False  # Whether `symbols` has one, for segment embeddings.
    has_hints: ClassVar[bool] = False  # Whether `losses` heeds `loss.hint_weight`.

    symbols: VocabSpec
    test_splits: dict[str, str]  # Each name, with a few words on what the split holds.
    metric: str = "accuracy"  # The chief one of those that `score` gives.
    # The default of `train.best_metric`. Here "accuracy" is by teacher forcing, which is quick.
    ranked_by: str = "loss"
    # Whether held-out inputs are read and not answered, for `score_likelihood`.
    scored_by_likelihood: bool = False
    block_size: int | None = None  # For running text, which has no end: the tokens seen at once.
    gives_probabilities: bool = False  # Whether a classifier's predictions list every class's.
    # Whoever opens a stored model sets these.
    read_provenance: Callable[[], Provenance] = Provenance
    withheld: Mapping[str, Sequence[DataFile]] = {}  # By data key: paths that an export lacks.

    @classmethod
    def build(cls, config: Config, stored: Path | None) -> "Task":
        make: Any = cls
        return make(config, stored)

    @property
    def metrics(self) -> dict[str, int]:
        """The scores that can choose the best checkpoint: 1 if more is better, and −1 if less."""
        return {self.metric: 1 if self.points_per_unit > 0 else -1}

    @property
    def points_per_unit(self) -> float:
        """Of the metric, for `sut sweep --max-loss`. It is negative if less is better."""
        return 100 if self.metric == "accuracy" else 1

    @classmethod
    def check(cls, config: Config) -> None:
        data, keys = config.data, ["max_length", *cls.data_keys]
        for key, field in DataConfig.model_fields.items():
            if key not in ("task", *keys) and (value := getattr(data, key)) != field.default:
                own = [f"{data.task}.{name}" for name in cls.Settings.model_fields]
                raise ValueError(
                    f"data.{key}={value} means nothing to {data.task}. "
                    f"Its data keys are: {', '.join(keys + own)}"
                )
        if cls.split_names and data.split not in (None, *cls.split_names):
            raise ValueError(
                f"data.split={data.split} is not a split of {data.task}. "
                f"Choose from {', '.join(cls.split_names)}"
            )
        if config.model.layout not in cls.layouts:
            raise ValueError(
                f"model.layout={config.model.layout} cannot do {data.task}. "
                f"Use {' or '.join(cls.layouts)}"
            )
        if config.model.segment_embedding and not cls.has_separator:
            raise ValueError(
                f"model.segment_embedding=true needs inputs in two parts, which {data.task} does "
                "not have. Set it to false"
            )
        if config.loss.hint_weight and not cls.has_hints:
            raise ValueError(f"loss.hint_weight needs hints, and {data.task} has none. Set it to 0")

    @classmethod
    def data_files(cls, data: DataConfig) -> Iterator[str]:
        """The files of every split, which no output may replace."""
        named = [*(data.train or "").split(","), data.valid, data.test, data.path]
        return (name for name in named if name and not Path(name).is_dir())

    def prepare(self) -> dict[str, Any]:
        """Get everything ready for training, and report on the training data."""
        return {"pairs": len(self.examples("train"))}

    def store(self, folder: Path) -> None:
        """Write what was learned from the data."""

    def examples(self, split: Literal["train", "valid"]) -> Examples:
        raise NotImplementedError

    def augment(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """The batch to train on in place of this one, in the same shape."""
        return batch

    def losses(self) -> dict[str, ExtraLoss]:
        """The task's own terms of the loss, by the names that they are logged under."""
        return {}

    def held_out(self, split: str) -> HeldOut:
        """The inputs and the right outputs of `valid` or one of `test_splits`, in their order."""
        raise NotImplementedError

    def encode(self, line: str) -> list[int]:
        """The ids of one input. Raises `UserError` if it is malformed or too long."""
        raise NotImplementedError

    def encode_target(self, line: str) -> list[int]:
        """The same for one output."""
        raise NotImplementedError

    def answer_tokens(self) -> Bool[np.ndarray, " symbols"]:
        """Which ids an answer may hold."""
        return np.arange(self.symbols.size) < (self.symbols.classes or self.symbols.size)

    def spell(self, ids: Sequence[int]) -> list[str]:
        """The token that each id stands for."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        """An answer as one line of text."""
        return " ".join(self.spell(ids))

    def decode_after(self, source: Sequence[int], answer: Sequence[int]) -> str:
        """`decode`, for a task in which an answer's text depends on what it continues."""
        return self.decode(answer)

    def score(self, outputs: Sequence[str], references: Sequence[str]) -> Scores:
        """By default, the share of outputs with just the words of their reference."""
        pairs = zip(outputs, references, strict=True)
        return {"accuracy": sum(a.split() == b.split() for a, b in pairs) / len(references)}

    def score_against(self, outputs: Sequence[str], references: References) -> Scores:
        """By default, each output is held to whichever of its references suits it best."""
        return self.score(outputs, self._nearest(outputs, references))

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

    def score_likelihood(self, log_probability: float, tokens: int, lines: Sequence[str]) -> Scores:
        """From the totals over these lines."""
        raise NotImplementedError

    def known_digests(self) -> dict[Path, str]:
        """The SHA-256 of files that it has hashed already, which saves reading them again."""
        return {}

    def located(self, split: str, error: LineError) -> LineError:
        """A fault in the input with that number in the split, named by where that input stands."""
        return error

    # Which inputs training had.

    @cached_property
    def provenance(self) -> Provenance:
        return self.read_provenance()

    def provenance_after(self, examples: Examples | None) -> Provenance:
        """Once the model has trained on this task's data, whose examples may be at hand."""
        if (keys := self.training_keys(examples)) is None:
            return self.provenance.noting(has_all_keys=False)
        return self.provenance.adding(keys)

    def training_keys(self, examples: Examples | None) -> Keys | None:
        if self.scored_by_likelihood:
            return None
        source = (examples or self.examples("train")).source
        ids, spans = (
            source.tokens.astype("<i4", copy=False),
            zip(source.starts, source.lengths, strict=True),
        )
        return hashed(ids[start : start + length].tobytes() for start, length in spans)

    def input_keys(self, inputs: Iterable[str]) -> Keys:
        encoded = (self.encode(x) if x.strip() else [] for x in inputs)
        return hashed(np.array(ids, "<i4").tobytes() for ids in encoded)

    def seen_in_training(self, inputs: Sequence[str]) -> int | None:
        """How many of these inputs training had, or None if that is not known."""
        if not (self.provenance.notes.has_all_keys and len(self.provenance.keys)):
            return None
        return int(self.provenance.has(self.input_keys(inputs)).sum())

    # For the report.

    def describe(self) -> Description:
        return Description()

    def judge(self, output: str, reference: str) -> Verdict:
        """Whether one answer is wrong. It is not asked of a task that is scored by likelihood."""
        share = float(output.split() == reference.split())
        if self.metric == "accuracy":
            share = self.score([output], [reference])["accuracy"]
        if 0 < share < 1:
            return Verdict(True, f"{min(share, 0.99):.0%} right")
        return Verdict(bool(share == 0), "right" if share else "wrong")

    def published(self, split: str) -> Published | None:
        """Scores to show beside ours, if this split may be a published test set."""
        return None
