"""The ways of writing a pair of formulas as tokens."""

from collections.abc import Sequence
from functools import lru_cache

from sut.config import DataConfig
from sut.data.lengths import too_long_advice
from sut.errors import UserError, quote
from sut.tasks.logic.formulas import NEGATED, VARIABLES, VARIABLES_PER_PAIR, Formula

_VARIABLE_OF = {form: name for name in VARIABLES for form in (name, NEGATED[name])}


def check_pair(left: Formula, right: Formula, config: DataConfig) -> None:
    """Tokens are counted as written, with the brackets and one separator."""
    length = left.text.count(" ") + right.text.count(" ") + 3
    if length > config.max_length:
        raise UserError(
            f"the pair that begins {quote(left.text[:40])} is too long: it has {length} "
            f"tokens, and data.max_length is {config.max_length}. {too_long_advice(length)}"
        )
    if config.notation != "compact":
        return
    variables = len({*left.text.split(), *right.text.split()}.intersection(VARIABLES))
    if variables > VARIABLES_PER_PAIR:
        raise UserError(
            f"the pair that begins {quote(left.text[:40])} has {variables} variables, and "
            f"data.notation=compact has names for {VARIABLES_PER_PAIR}. Use fewer, or a model "
            "with another notation."
        )


def write_pair(left: str, right: str, notation: str, pinned: Sequence[str] = ()) -> list[str]:
    """The tokens of a pair that has been checked. The variables in `pinned` keep their names."""
    tokens = [*_write(left, notation), "<sep>", *_write(right, notation)]
    if notation != "compact":
        return tokens
    used = dict.fromkeys(_VARIABLE_OF[token] for token in tokens if token in _VARIABLE_OF)
    free = [name for name in used if name not in pinned]
    new_names = dict(zip(free, free_names(notation, pinned), strict=False))
    new_names |= {NEGATED[old]: NEGATED[new] for old, new in new_names.items()}
    return [new_names.get(token, token) for token in tokens]


def free_names(notation: str, pinned: Sequence[str]) -> list[str]:
    """The variables that can stand for each other."""
    names = [name for name in VARIABLES if name not in pinned]
    return names[:VARIABLES_PER_PAIR] if notation == "compact" else names


def to_prefix(text: str) -> list[str]:
    """Each operator before its operands, which needs no brackets."""
    tokens: list[str] = []
    open_brackets = []
    for token in text.split():
        if token == "(":
            open_brackets.append(len(tokens))
            tokens.append("")
        elif token == ")":
            open_brackets.pop()
        elif token in ("and", "or"):
            tokens[open_brackets[-2]] = token  # The bracket that opens its left operand.
        else:
            tokens.append(token)
    return list(filter(None, tokens))


def join_negations(prefix: Sequence[str]) -> list[str]:
    """A `not` and the token after it become one, and two in a row cancel."""
    tokens, is_negated = [], False
    for token in prefix:
        if token != "not":
            tokens.append(NEGATED[token] if is_negated else token)
        is_negated = token == "not" and not is_negated
    return tokens


@lru_cache(maxsize=2**16)  # Short formulas recur very often.
def _write(formula: str, notation: str) -> list[str]:
    if notation == "brackets":
        return formula.split()
    return join_negations(to_prefix(formula)) if notation == "compact" else to_prefix(formula)
