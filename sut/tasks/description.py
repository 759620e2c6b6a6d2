"""What a task tells a report about itself. All of it is plain text, and all of it is optional."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sut.tasks.scoring import Scoring

WORD_TYPES = {
    "start": "<s>|<start>",
    "end": "</s>",
    "number": r"\d+",
    "punctuation": r"[\W_]+",
    "word": ".*",
}


@dataclass(frozen=True)
class Difficulty:
    """A scale on which to place inputs, in place of their length."""

    name: str
    of: Callable[[str], float]  # Of a held-out input.
    most_in_training: float | None = None
    of_splits: Mapping[str, float] = field(default_factory=dict)  # Those that hold one level.


class Board(NamedTuple):
    """How a tagger's tokens fill a grid, row by row."""

    columns: int
    box: int = 1  # A thick line follows every so many cells.
    blank: str = "."  # The token of a cell that is to be filled in.


@dataclass(frozen=True)
class Description:
    title: str = ""  # By default, the name that the task is registered under.
    summary: str = ""  # A sentence or two, for a reader who has never heard of the task.
    labels: Mapping[str, str] = field(default_factory=dict)  # What each answer means.
    splits: Mapping[str, str] = field(default_factory=dict)  # Adds to `Task.test_splits`.
    scores: Mapping[str, str] = field(default_factory=dict)  # Titles, for keys that need one.
    tokens: str = ""  # How the model's tokens differ from the input as it is typed.
    # A token has the first type whose regular expression matches it whole, or else "other".
    token_types: Mapping[str, str] = field(default_factory=lambda: WORD_TYPES)
    difficulty: Difficulty | None = None
    error: str = ""  # What `Task.judge` counts as wrong, if that is not plain.
    board: Board | None = None


class Verdict(NamedTuple):
    wrong: bool
    text: str


class Published(NamedTuple):
    """Other people's scores on one test set."""

    source: str
    size: int  # A split of another size is some other data, and is not compared.
    metric: str  # The one of our scores that theirs match.
    scores: Mapping[str, float]  # By model.


class Reporting(Scoring):
    """The side of a task that a report uses."""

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
