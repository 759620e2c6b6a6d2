"""The users' own parts that a config chooses, and whether their code is what a run had."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from sut.config import registry
from sut.config.choices import Choosing
from sut.config.section import Section
from sut.system.printable import warn


class OwnPart(NamedTuple):
    key: str  # That chooses it.
    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


def own_parts(section: Section, prefix: str = "") -> Iterator[OwnPart]:
    for key, kind in section.kinds().items() if isinstance(section, Choosing) else ():
        value = getattr(section, key)
        for name in [value] if isinstance(value, str) else value:
            if name not in registry.BUILT_IN[kind]:
                yield OwnPart(prefix + key, kind, name)
    for key, value in section:
        if isinstance(value, Choosing):
            yield from own_parts(value, f"{prefix}{key}.")


def source_hashes(config: Section) -> dict[str, str]:
    return {str(part): registry.source_hash(part.kind, part.name) for part in own_parts(config)}


def warn_of_changed_sources(config: Section, recorded: Mapping[str, str], model: str) -> None:
    for part, now in source_hashes(config).items():
        if recorded.get(part, now) != now:
            _warn_once(part, model, now)


@cache
def _warn_once(part: str, model: str, _source: str) -> None:
    """One command may open a model many times."""
    warn(f"the source of the {part} has changed since {model} was trained. Its results may differ.")
