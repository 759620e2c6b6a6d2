"""The logic task in words."""

from collections.abc import Mapping, Sequence

from sut.config import DataConfig
from sut.tasks.description import Description, Difficulty
from sut.tasks.logic.formulas import parse, split_fields
from sut.tasks.logic.sources import MAX_OPERATORS, MAX_TRAINING_OPERATORS

_LABELS = {
    "=": "they are equivalent",
    "<": "the first implies the second",
    ">": "the second implies the first",
    "^": "each is the other's negation",
    "|": "never both true, but may both be false",
    "v": "never both false, but may both be true",
    "#": "none of these",
}
_TOKEN_TYPES = {
    "start": "<start>",
    "separator": "<sep>",
    "variable": "(not-)?[a-f]",
    "not": "not",
    "and, or": "(not-)?(and|or)",
    "bracket": "[()]",
    "label": ".*",
}
_PREFIX = (
    "The model reads each formula in prefix notation, operator first and with no brackets, so "
    "( a ( and b ) ) is: and a b. "
)
_NOTATIONS = {
    "brackets": "",
    "prefix": _PREFIX,
    "compact": _PREFIX + "A not is one token with what follows it, and variables are named in "
    "the order in which they occur. ",
}


def describe(data: DataConfig, tests: Mapping[str, range], unseen: Sequence[str]) -> Description:
    """`tests` has each test split's operator counts, and `unseen` the patterns kept for them."""
    summary = (
        "Given two formulas of propositional logic, say how they relate. Training pairs have at "
        f"most {MAX_TRAINING_OPERATORS} operators, and tests go on to {MAX_OPERATORS} and more."
    )
    if unseen:
        summary += f" Only the tests have formulas that contain: {' or '.join(unseen).strip()}"
    levels = {name: counts[0] for name, counts in tests.items() if len(counts) == 1}
    return Description(
        title="Logical inference",
        summary=summary,
        labels=_LABELS,
        splits={"valid": f"up to {MAX_TRAINING_OPERATORS} operators, as in training"},
        tokens=_NOTATIONS[data.notation] + "<sep> parts the two formulas.",
        token_types=_TOKEN_TYPES,
        difficulty=Difficulty("operator count", _operators, MAX_TRAINING_OPERATORS, levels),
    )


def describe_operators(counts: range) -> str:
    count = f"{counts[0]}+" if counts[-1] == MAX_OPERATORS else str(counts[0])
    return f"{count} operator{'' if count == '1' else 's'}"


def _operators(line: str) -> int:
    return min(max(parse(side).operators for side in split_fields(line)), MAX_OPERATORS)
