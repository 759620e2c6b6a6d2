"""The tokens of formulas, parsing them, and finding the relation between two of them."""

import re
from typing import NamedTuple

from sut.errors import UserError, quote

VARIABLES = ("a", "b", "c", "d", "e", "f")
VARIABLES_PER_PAIR = 4  # At most, in the published data.
OPERATORS = ("not", "and", "or")
LABELS = ("=", "<", ">", "^", "|", "v", "#")
NEGATED = {token: f"not-{token}" for token in ("and", "or", *VARIABLES)}  # For compact notation.
# Stored runs depend on this order. Labels come first, so a label's id is also its class.
TOKENS = (*LABELS, "<start>", "<sep>", "(", ")", *OPERATORS, *VARIABLES, *NEGATED.values())
IDS = {token: number for number, token in enumerate(TOKENS)}

# A truth table is an integer with one bit for each assignment of the variables.
_ASSIGNMENTS = range(2 ** len(VARIABLES))
ALWAYS = 2 ** len(_ASSIGNMENTS) - 1
TABLES = {
    name: sum(1 << row for row in _ASSIGNMENTS if row >> place & 1)
    for place, name in enumerate(VARIABLES)
}

_TOKEN = re.compile(r"[()]|[^\s()]+")
_FIELD_SEPARATOR = re.compile(r"[\t,;]")
_GRAMMAR = "Write a variable from a to f, ( not x ), ( x ( and y ) ) or ( x ( or y ) )."
_FORMULA = "a formula"


class Formula(NamedTuple):
    text: str  # In the published spelling: lower case, with one space between tokens.
    table: int

    @property
    def operators(self) -> int:
        return sum(map(self.text.count, OPERATORS))


class Pair(NamedTuple):
    label: str
    left: Formula
    right: Formula

    @property
    def operators(self) -> int:
        return max(self.left.operators, self.right.operators)


def relation(left: Formula, right: Formula) -> str:
    """The label that compares the two sets of satisfying assignments."""
    both, either = left.table & right.table, left.table | right.table
    if left.table == right.table:
        return "="
    if both in (left.table, right.table):
        return "<" if both == left.table else ">"
    if not both:
        return "^" if either == ALWAYS else "|"
    return "v" if either == ALWAYS else "#"


def split_fields(line: str) -> list[str]:
    """The cells of a row, as an editor or a spreadsheet would save it."""
    cells = (cell.strip().strip('"').strip() for cell in _FIELD_SEPARATOR.split(line))
    return [cell for cell in cells if cell]


def tokenise(text: str) -> list[str]:
    return _TOKEN.findall(text.lower())


def parse(text: str) -> Formula:
    """Read a formula in either letter case, with or without spaces round the brackets."""
    tokens = tokenise(text)
    # Stacks stand in for recursion, which a deeply nested formula would exhaust.
    expected, pending, tables = [_FORMULA], [], []
    for place, token in enumerate(tokens):
        wanted = expected.pop() if expected else "the end"
        if wanted == _FORMULA and token in TABLES:
            tables.append(TABLES[token])
        elif wanted == _FORMULA and token == "(":
            if tokens[place + 1 : place + 2] == ["not"]:
                expected += ["')'", _FORMULA, "'not'"]
            else:
                expected += ["')'", "')'", _FORMULA, "'and' or 'or'", "'('", _FORMULA]
                pending.append("(")
        elif token in ("(", ")", *OPERATORS) and f"'{token}'" in wanted:
            if token in OPERATORS:
                pending.append(token)
            elif token == ")":
                _apply(pending.pop(), tables)
        else:
            raise _malformed(text, f"token {place + 1} is {quote(token)} where {wanted} should be")
    if expected:
        raise _malformed(text, f"it ends where {expected[-1]} should be")
    return Formula(" ".join(tokens), tables[0])


def _apply(operator: str, tables: list[int]) -> None:
    if operator == "not":
        tables.append(tables.pop() ^ ALWAYS)
    elif operator == "and":
        tables.append(tables.pop() & tables.pop())
    elif operator == "or":
        tables.append(tables.pop() | tables.pop())


def _malformed(text: str, fault: str) -> UserError:
    return UserError(f"malformed formula {quote(text)}: {fault}. {_GRAMMAR}")
