"""The users' own parts that a config chooses, and whether their code is what a run had."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sut.config import registry
from sut.config.choices import Choosing
from sut.config.section import Section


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


def changed_sources(config: Section, recorded: Mapping[str, str]) -> list[str]:
    return [part for part, now in source_hashes(config).items() if recorded.get(part, now) != now]
