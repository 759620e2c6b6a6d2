"""Warning of answers that the length limit cut short."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sut.config import Config
from sut.data.lengths import longer_answers_advice
from sut.inference.answers import Answers
from sut.parallel import hosts
from sut.system.printable import warn


def warn_of_lines(config: Config, batches: Iterable[Answers], first_line: int) -> None:
    warn_of(config, [first_line + n for batch in batches for n in batch.members[batch.truncated]])


def warn_of(config: Config, lines: Sequence[int]) -> None:
    if lines:
        others = f" and {len(lines) - 1:,} more" * (len(lines) > 1)
        _warn(config, f"the answer to line {min(lines)}{others}")


def warn_of_split(config: Config, name: str, scores: Mapping[str, Any]) -> None:
    if scores["truncated"]:
        _warn(config, f"{scores['truncated']:,} of {scores['examples']:,} answers in {name}")


def _warn(config: Config, which: str) -> None:
    if hosts.is_leader() and config.decode.max_new_tokens != 0:
        advice = longer_answers_advice(config.model, config.decode)
        warn(f"the length limit truncated {which}. {advice}")
