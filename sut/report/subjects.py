"""What makes an example hard, a token of one type, and an answer wrong, in each task."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from sacrebleu import sentence_chrf

from sut.inference.tracing import Trace
from sut.tasks import Task
from sut.tasks.logic.formulas import parse, split_fields
from sut.tasks.logic.sources import MOST_OPERATORS

LEAST_CHRF = 50  # Few translations equal their reference, so an error is one that scores less.
_MOST_LENGTH_GROUPS = 12

# A token has the first type whose pattern it matches whole.
_TOKEN_TYPES = {
    "logic": {
        "start": "<start>",
        "separator": "<sep>",
        "variable": "[a-f]",
        "not": "not",
        "and, or": "and|or",
        "bracket": "[()]",
        "label": ".*",
    },
    "cfq": {
        "end": "</s>",
        "entity": r"▁M\d",
        "variable": r"▁\?x\d",
        "keyword": r"▁(SELECT|DISTINCT|WHERE|FILTER|count.*)",
        "relation, type": r"▁\S*\w[.:]\w.*",
        "punctuation": r"[\W_]+",
        "word": ".*",
    },
    "translation": {
        "end": "</s>",
        "byte": "<0x..>",
        "number": r"▁?\d+",
        "punctuation": r"▁?[^\w▁]+",
        "word start": "▁.*",
        "rest of word": ".*",
    },
    "copy": {"separator": "0", "hidden": r"\?", "symbol": ".*"},
    "automaton": {"start": "<start>", "symbol": ".*"},
    "connectivity": {"start": "<start>", "question": r".*\?.*", "edge": ".*"},
}
_TOKEN_TYPES["language"] = {"start": "<s>", **_TOKEN_TYPES["translation"]}


class Difficulty(NamedTuple):
    name: str
    values: Float[np.ndarray, " examples"]  # Few distinct ones, so that examples form groups.


class Verdict(NamedTuple):
    wrong: bool
    text: str


def difficulty(task: str, traces: Sequence[Trace]) -> Difficulty:
    if task == "logic":
        counts = [max(parse(side).operators for side in split_fields(t.input)) for t in traces]
        return Difficulty("operator count", np.minimum(counts, MOST_OPERATORS))
    lengths = np.array([len(trace.first_stack.tokens) for trace in traces])
    # The rare longest inputs join the last group, which would otherwise leave most groups empty.
    lengths = np.minimum(lengths, np.quantile(lengths, 0.99, method="higher"))
    width = -(-(np.ptp(lengths) + 1) // _MOST_LENGTH_GROUPS)
    return Difficulty("input length in tokens", lengths // width * width + (width - 1) / 2)


def token_types(task: str) -> list[str]:
    return list(_TOKEN_TYPES[task])


def token_type(task: str, token: str) -> str:
    patterns = _TOKEN_TYPES[task].items()
    return next(name for name, pattern in patterns if re.fullmatch(pattern, token, re.DOTALL))


def judge(task: Task, output: str, reference: str) -> Verdict | None:
    if task.metric == "perplexity":  # No continuation is the right one.
        return None
    if task.metric == "accuracy":
        right = task.score([output], [reference])["accuracy"] == 1
        return Verdict(not right, "right" if right else "wrong")
    chrf = sentence_chrf(output, [reference]).score
    return Verdict(chrf < LEAST_CHRF, f"chrF {chrf:.0f}")
