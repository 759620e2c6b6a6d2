"""Dotted keys: which exist, and what the text of a value means for each."""

from collections.abc import Collection, Iterator
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from sut.config import registry
from sut.config.choices import Chooses, Choosing
from sut.config.schema import Config
from sut.config.section import Section
from sut.config.yaml_nodes import as_text, parse_yaml
from sut.errors import UserError

UNSET = object()  # The key takes its default.
_NULLS = ("", "~", "null")


class Key(NamedTuple):
    """What the schema says of one key, or of one section."""

    types: list[Any]  # The members of its union.
    chooses: bool = False  # Whether its value names a part.
    part: str | None = None  # The section of the part whose setting it is.

    @property
    def section(self) -> type[Section] | None:
        found = (x for x in self.types if isinstance(x, type) and issubclass(x, Section))
        return next(found, None)

    @property
    def takes_many(self) -> bool:
        kinds = (get_origin(x) or x for x in self.types)
        classes = (x for x in kinds if isinstance(x, type) and x is not str)
        return any(issubclass(x, Collection) for x in classes)

    def value(self, text: Any) -> Any:
        """Where `none` is one of a key's values it means that value, and `null` unsets the key."""
        if not isinstance(text, str):
            return text
        word, optional = text.lower(), type(None) in self.types
        if self.takes_many and word in ("", "none"):
            return []
        if word in _NULLS:
            is_word = self.part and str in self.types and not optional
            return UNSET if self.chooses else text if is_word else None
        if word == "none":
            is_choice = any("none" in get_args(x) for x in self.types)
            is_word = (self.chooses or self.part) and not optional
            return "none" if is_choice or is_word else None
        return _listed(text) if self.takes_many else text


def look_up(key: str) -> Key | None:
    found, names = Key([Config]), key.split(".")
    for place, name in enumerate(names):
        if not (section := found.section):
            return None
        if field := section.model_fields.get(name):
            chooses = any(isinstance(mark, Chooses) for mark in field.metadata)
            found = Key(list(_members(field.annotation)), chooses, found.part)
        elif settings := _part_settings(section, name):
            found = Key([settings], part=".".join(names[: place + 1]))
        else:
            return None
    return found


def choosers(part: str) -> list[str]:
    """The keys that could choose the part whose section this is."""
    parent, _, name = part.rpartition(".")
    section: Any = (look_up(parent) or Key([])).section
    kinds = section.kinds().items()
    return [f"{parent}.{key}" for key, kind in kinds if registry.exists(kind, name)]


def keys_near(key: str) -> list[str]:
    """All the schema's keys, and those of the part in whose section `key` lies."""
    parent = look_up(key.rpartition(".")[0])
    own = _keys(parent.section, f"{parent.part}.") if parent and parent.part else ()
    return [*_keys(Config, ""), *own]


def _keys(section: type[Section] | None, prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items() if section else ():
        inner = Key(list(_members(field.annotation))).section
        yield from _keys(inner, f"{prefix}{name}.") if inner else [prefix + name]


def _part_settings(section: type[Section], name: str) -> type[Section] | None:
    for kind in section.kinds().values() if issubclass(section, Choosing) else ():
        if registry.exists(kind, name) and registry.settings(kind, name).model_fields:
            return registry.settings(kind, name)
    return None


def _members(annotation: Any) -> Iterator[Any]:
    origin = get_origin(annotation)
    if origin in (Union, UnionType, Annotated):
        for member in get_args(annotation)[: 1 if origin is Annotated else None]:
            yield from _members(member)
    else:
        yield annotation


def _listed(text: str) -> Any:
    """`a,b` or `[a, b]`."""
    if not text.startswith(("[", "{")):
        return [word.strip() for word in text.split(",") if word.strip()]
    try:
        root = parse_yaml(text, "").root
        return root and as_text(root)
    except UserError:
        return text  # The schema refuses it, and says that a list is wanted.
