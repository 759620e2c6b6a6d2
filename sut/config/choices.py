"""Sections with keys that choose parts. A part's settings are there too, under its name."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, TypeAdapter, model_validator

from sut.config import registry
from sut.config.section import Section


@dataclass(frozen=True)
class Chooses:
    """Marks a key whose value is the name of a part of this kind, or a list of such names."""

    kind: str

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return AfterValidator(self._require).__get_pydantic_core_schema__(source, handler)

    def _require(self, names: str | tuple[str, ...]) -> str | tuple[str, ...]:
        if isinstance(names, str):
            return registry.require(self.kind, names)
        return tuple(registry.require(self.kind, name) for name in dict.fromkeys(names))


class Choice(NamedTuple):
    key: str
    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


class SectionWithParts(Section):
    model_config = ConfigDict(extra="allow")

    @classmethod
    def kinds(cls) -> dict[str, str]:
        """The kind of part that each key chooses."""
        marks = ((key, x) for key, field in cls.model_fields.items() for x in field.metadata)
        return {key: mark.kind for key, mark in marks if isinstance(mark, Chooses)}

    def choices(self) -> Iterator[Choice]:
        for key, kind in self.kinds().items():
            value = getattr(self, key)
            for name in [value] if isinstance(value, str) else value:
                yield Choice(key, kind, name)

    def part(self, key: str) -> Any:
        """The class that `key` names."""
        return registry.find(self.kinds()[key], getattr(self, key))

    def parts(self, key: str) -> dict[str, Any]:
        """The classes that `key` names, by name."""
        return {x.name: registry.find(x.kind, x.name) for x in self.choices() if x.key == key}

    def settings_of(self, part: type[registry.Part]) -> Any:
        """The settings that this section gives a part, or else the part's defaults."""
        given = self.model_extra or {}
        for _, kind, name in self.choices():
            if name in given and kind == part.kind and registry.find(kind, name) is part:
                return given[name]
        return part.Settings()

    @model_validator(mode="after")
    def _validate_part_settings(self) -> Self:
        """Their defaults are filled in too, so that a run records every setting."""
        given = self.model_extra
        assert given is not None
        sections: dict[str, Section] = {}
        for _, kind, name in self.choices():
            if not (schema := registry.settings(kind, name)).model_fields:
                continue
            if name in sections or name in type(self).model_fields:
                raise ValueError(f"{name} names a {kind} and also another key. Rename the {kind}")
            values = given.pop(name, {})
            values = values.model_dump() if isinstance(values, BaseModel) else values
            # In a dictionary, so that the location of an error begins with the part's name.
            by_name: Any = dict[str, schema]  # type: ignore[valid-type]
            sections |= TypeAdapter(by_name).validate_python({name: values})
        if given:
            raise ValueError(f"{min(given)} is neither a key nor a chosen part that has settings")
        given |= sections
        return self


def all_choices(section: Section, prefix: str = "") -> Iterator[Choice]:
    """The parts that a section and those within it choose, each with its dotted key."""
    if isinstance(section, SectionWithParts):
        yield from (choice._replace(key=prefix + choice.key) for choice in section.choices())
    for name, value in section:
        if isinstance(value, Section):
            yield from all_choices(value, f"{prefix}{name}.")
