"""Whether a directed graph has a path from one node to another, as in `0?2 0>1 1>2`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sut.config import Config
from sut.errors import UserError, quote
from sut.tasks.description import Description
from sut.tasks.synthetic.task import GENERATOR_KEYS, Ids, SyntheticTask, words

ANSWERS = ("no", "yes")
MIN_NODES = 4
_GRAPHS_AT_ONCE = 4096
_START = len(ANSWERS)
# A node has a token for each of these parts that it can play.
_ROLES = ("{}?", "?{}", "{}>", ">{}")


class Question(NamedTuple):
    start: int
    goal: int
    edges: list[tuple[int, int]]


def parse_question(line: str, nodes: int) -> Question:
    """Nodes are numbered from 0, and below `nodes`."""
    pairs = []
    for place, word in enumerate(words(line) or [""]):
        found = re.fullmatch(rf"([0-9]{{1,9}}){'>' if place else '[?]'}([0-9]{{1,9}})", word)
        if not found:
            raise UserError(
                f"{quote(word)} is not {'an edge' if place else 'a question'}. "
                "Write a question and then the edges, as in: 0?2 0>1 1>2"
            )
        pairs.append((int(found[1]), int(found[2])))
        if max(pairs[-1]) >= nodes:
            raise UserError(f"{quote(word)} names too high a node. The last is {nodes - 1}.")
    return Question(*pairs[0], pairs[1:])


class ConnectivityTask(SyntheticTask):
    """Each graph is two paths. The question runs from the start of one to the end of either.

    So the answers are balanced, and nothing short of following a whole path tells them apart.
    """

    layouts = ("classifier",)
    data_keys = ("length", "test_length", "symbols", *GENERATOR_KEYS)

    def __init__(self, config: Config, stored: Path | None = None) -> None:
        data = config.data
        most = max(data.length, data.test_length or 0)
        if min(data.length, data.test_length or most) < MIN_NODES or most > data.symbols:
            raise UserError(
                f"a graph needs from {MIN_NODES} to data.symbols={data.symbols} nodes. "
                "Change data.length or data.test_length, or train a new model with more."
            )
        nodes = [role.format(node) for role in _ROLES for node in range(data.symbols)]
        super().__init__(data, ANSWERS, ["<start>", *nodes], least=MIN_NODES)

    def draw(self, size: int, count: int, rng: np.random.Generator) -> tuple[Ids, Ids]:
        every, half = np.arange(self.config.symbols, dtype=np.int32), size // 2
        parts = np.diff([*range(0, count, _GRAPHS_AT_ONCE), count])
        nodes = np.vstack(
            [rng.permuted(np.tile(every, (part, 1)), axis=1)[:, :size].copy() for part in parts]
        )
        tails = np.tile(np.delete(np.arange(size - 1), half - 1), (count, 1))
        tails = rng.permuted(tails, axis=1)
        answers = rng.integers(2, size=(count, 1), dtype=np.int32)
        question = np.hstack([0 * answers, np.where(answers, half - 1, size - 1)])
        places = np.hstack([question, np.stack([tails, tails + 1], axis=2).reshape(count, -1)])
        return self._ids(np.take_along_axis(nodes, places, axis=1)), answers

    def tokens_at(self, size: int) -> int:
        return 2 * size - 1

    def parse(self, line: str) -> list[int]:
        start, goal, edges = parse_question(line, self.config.symbols)
        return self._ids(np.array([(start, goal), *edges]).reshape(1, -1))[0].tolist()

    def encode_target(self, line: str) -> list[int]:
        if len(ids := super().encode_target(line)) != 1:
            raise UserError(f"{quote(line)} is not one answer. Write yes or no.")
        return ids

    def write(self, source: Sequence[int]) -> str:
        tokens = self.spell(source[1:])
        return " ".join(a + b[1:] for a, b in zip(tokens[::2], tokens[1::2], strict=True))

    def describe(self) -> Description:
        return replace(
            super().describe(),
            title="Graph connectivity",
            summary="Say whether a directed graph has a path from one node to another. 0?2 asks "
            "for a path from 0 to 2, and 0>1 is an edge. A graph's size is its number of nodes.",
            labels={"yes": "there is a path", "no": "there is none"},
            tokens="The question and each edge are two tokens, one for each node.",
            token_types={"start": "<start>", "question": r".*\?.*", "edge": ".*"},
        )

    def _ids(self, nodes: Ids) -> Ids:
        """From the two nodes of the question, and then those of each edge."""
        place = np.arange(nodes.shape[1], dtype=np.int32)
        role = np.where(place < 2, place, 2 + place % 2)
        ids = _START + 1 + role * self.config.symbols + nodes
        return np.pad(ids, ((0, 0), (1, 0)), constant_values=_START)
