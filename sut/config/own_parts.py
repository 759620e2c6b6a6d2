"""The users' own parts that a config chooses, and whether their code has changed since training."""

from collections.abc import Mapping
from functools import cache

from sut.config import registry
from sut.config.choices import Choice, all_choices
from sut.config.section import Section
from sut.system.printable import warn


def own_parts(config: Section) -> list[Choice]:
    return [x for x in all_choices(config) if x.name not in registry.BUILT_IN[x.kind]]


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
