"""A trained model, as `sut.load` returns it."""

from collections.abc import Sequence
from os import PathLike
from typing import NamedTuple, Self

from sut.config import Config
from sut.config_files import differences
from sut.data.examples import Sequences
from sut.errors import UserError, quote
from sut.inference.answering import Answerer
from sut.inference.evaluation import Scores, evaluate
from sut.model import Transformer
from sut.model.weights import Weights, blueprint, weights_of, with_weights
from sut.storage.checkpoints import Checkpoints
from sut.storage.run_folder import RunFolder
from sut.tasks import Task, make_task

_LEARNED = ("data.task", "data.notation")  # The data keys that the weights depend on.


class Prediction(NamedTuple):
    output: str
    tokens: list[str]  # Of the input, as the model saw it.
    depths: list[int]  # The steps that each of those tokens took.


class TrainedModel:
    def __init__(self, config: Config, task: Task, weights: Weights, update: int) -> None:
        self.config = config
        self.task = task
        self.weights = weights
        self.update = update
        self._answerer = Answerer(config, task.symbols)

    @classmethod
    def open(
        cls, path: str | PathLike[str], overrides: Sequence[str] = (), task: Task | None = None
    ) -> Self:
        """A `task` that has already read its data saves reading it again."""
        run = RunFolder(path)
        config = run.read_config(overrides)
        _check_overrides(run.read_config(), config)
        checkpoints = Checkpoints(run.checkpoints)
        progress = checkpoints.latest()
        if progress is None:
            raise UserError(f"{run.path} has no checkpoint yet. Let `sut train` run for longer.")
        update = (config.eval.checkpoint == "best" and progress.best_update) or progress.update
        task = task or make_task(config)
        shapes = weights_of(blueprint(config.model, task.symbols))
        return cls(config, task, checkpoints.load(update, weights=shapes)["weights"], update)

    @property
    def module(self) -> Transformer:
        """The Flax NNX module, with the trained weights."""
        return with_weights(self._answerer.model, self.weights)

    def predict(self, lines: Sequence[str]) -> list[str]:
        """One output for each input. A blank input gives an empty output."""
        return [prediction.output for prediction in self.explain(lines)]

    def explain(self, lines: Sequence[str], first_line: int = 1) -> list[Prediction]:
        """`predict`, with the depth of each token. Errors count lines from `first_line`."""
        if isinstance(lines, str):
            raise TypeError("expected a list of inputs, not one string")
        inputs = {}
        for place, line in enumerate(lines):
            try:
                if line.strip():
                    inputs[place] = self.task.encode(line)
            except UserError as error:
                raise UserError(f"line {first_line + place}: {error}") from error
        places, sources = list(inputs), Sequences.of(list(inputs.values()))
        predictions = [Prediction("", [], []) for _ in lines]
        for batch in self._answerer(self.weights, sources, self.config.model.threshold):
            for row, member in enumerate(batch.members):
                ids = inputs[places[member]]
                output = self.task.decode([int(batch.log_probabilities[row].argmax())])
                depths = batch.depths["encoder"][row, : len(ids)].tolist()
                predictions[places[member]] = Prediction(output, self.task.spell(ids), depths)
        return predictions

    def evaluate(self, splits: Sequence[str] = ()) -> dict[str, Scores]:
        """The scores of the named splits, or of all of them."""
        known = ["valid", *self.task.test_splits]
        for split in splits:
            if split not in known:
                raise UserError(
                    f"there is no split {quote(split)}. Choose from: {', '.join(known)}."
                )
        examples = {split: self.task.examples(split) for split in splits or known}
        return {
            split: evaluate(
                self._answerer, self.weights, self.task, held, self.config.model.threshold
            )
            for split, held in examples.items()
        }


def _check_overrides(trained: Config, config: Config) -> None:
    free = ["model.threshold", "model.kernels", *["model.steps"] * trained.model.tied]
    for key, (old, new) in differences(trained, config).items():
        if key in _LEARNED or (key not in free and not key.startswith(("data.", "eval."))):
            raise UserError(
                f"{key} was {old} in training and cannot become {new} now. "
                f"On this model you can set {', '.join(free)}, the eval keys, "
                "and where the data comes from."
            )
