"""Which weights `train.freeze` keeps as they are."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from sut.errors import UserError, quote


def frozen_names(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    """In order, each pattern adds what it matches or, after a `!`, takes that out again.

    So a list that opens with a `!` starts from all the names.
    """
    frozen = set(names) if patterns and patterns[0].startswith("!") else set()
    for given in patterns:
        pattern = given.removeprefix("!")
        if not (matched := _matching(pattern, names)):
            raise UserError(
                f"train.freeze: {quote(given)} matches no weight. "
                f"The nearest are {', '.join(_nearest(pattern, names))}."
            )
        frozen = frozen | matched if pattern == given else frozen - matched
    return frozen


def require_some_trained(patterns: Sequence[str], names: Collection[str], left: int) -> None:
    if not left:
        spared = _modules(names, depth=2)
        raise UserError(
            f"train.freeze={','.join(patterns)} leaves nothing to train. Add a pattern that opens "
            f"with !, for one of {', '.join(spared)}."
        )


def _matching(pattern: str, names: Collection[str]) -> set[str]:
    """The name of a module stands for all its weights."""
    return {x for x in names if fnmatchcase(x, pattern) or fnmatchcase(x, f"{pattern}.*")}


def _nearest(pattern: str, names: Collection[str]) -> list[str]:
    words = {word for name in names for word in name.split(".")[1:] if not word.isdigit()}
    modules = {x for depth in range(1, 8) for x in _modules(names, depth)}
    known = {x: x for x in sorted(modules)} | {word: f"*.{word}" for word in words - modules}
    return [known[x] for x in get_close_matches(pattern.strip("*.").lower()[:200], known, 3, 0)]


def _modules(names: Collection[str], depth: int) -> list[str]:
    return list(dict.fromkeys(".".join(name.split(".")[:depth]) for name in names))
