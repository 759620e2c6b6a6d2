"""The usual spelling of questions and queries, and the grouped form that the model writes.

A grouped clause lists subjects, predicates and objects, as in `M0 , M1 edits , writes M2`, and
stands for every combination of them.
"""

import re
import string
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby, product

_PUNCTUATION = re.compile(f"([{re.escape(string.punctuation)}])")
_QUERY = re.compile(r"(.*? \{) (.*) \}")
_LIST = re.compile(r"\S+(?: , \S+)*")
_TERM = re.compile(r"M\d+|\?x\d+|m_\w+")  # An entity or a variable.
_SUBJECTS, _PREDICATES, _OBJECTS = range(3)

Group = tuple[tuple[str, ...], ...]


def spell_question(text: str) -> str:
    return " ".join(_PUNCTUATION.sub(r" \1 ", text).split())


def spell_query(text: str) -> str:
    tokens = (token.removeprefix("ns:") for token in text.replace("(*)", " ( * )").split())
    return " ".join(f"m_{token[2:]}" if token.startswith("m.") else token for token in tokens)


def is_query(text: str) -> bool:
    return bool(_QUERY.fullmatch(text))


def group(query: str) -> str:
    """Merge objects, then subjects, then predicates. A repeated clause stays repeated."""
    opening, groups, others = _parse(query)
    for role in (_OBJECTS, _SUBJECTS, _PREDICATES):
        merged: dict[tuple[Group, Group], list[str]] = defaultdict(list)
        for clause in groups:
            merged[clause[:role], clause[role + 1 :]] += clause[role]
        groups = [
            (*before, tuple(sorted(names)), *after) for (before, after), names in merged.items()
        ]
    return _write(opening, [*(" ".join(map(" , ".join, clause)) for clause in groups), *others])


def ungroup(query: str) -> str:
    """Undo `group`. Clauses come out sorted, and text that is no query stays as it is."""
    opening, groups, others = _parse(query)
    triples = (" ".join(triple) for clause in groups for triple in product(*clause))
    return _write(opening, [*triples, *others])


def with_commas(query: str) -> str:
    """Put them back in a grouped query, where a list ends when the kind of token changes."""

    def restored(clause: str) -> str:
        runs = [list(run) for _, run in groupby(clause.split(), lambda x: bool(_TERM.fullmatch(x)))]
        if len(runs) == 2 and runs[1][0] == "a":  # Types look like predicates, but follow `a`.
            runs = [runs[0], ["a"], runs[1][1:]]
        return " ".join(map(" , ".join, runs)) if len(runs) == 3 else clause

    match = _QUERY.fullmatch(query)
    return _write(match[1], map(restored, match[2].split(" . "))) if match else query


def _parse(query: str) -> tuple[str, list[Group], list[str]]:
    """The text up to the brace, the clauses of three lists, and the others, such as filters."""
    match = _QUERY.fullmatch(query)
    if not match:
        return query, [], []
    groups, others = [], []
    for clause in match[2].split(" . "):
        lists = _LIST.findall(clause)
        if len(lists) == 3:
            groups.append(tuple(tuple(names.split(" , ")) for names in lists))
        else:
            others.append(clause)
    return match[1], groups, others


def _write(opening: str, clauses: Iterable[str]) -> str:
    body = " . ".join(sorted(clauses))
    return f"{opening} {body} }}" if body else opening
