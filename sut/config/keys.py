"""Dotted keys: which exist, when each may change, and what the text of a value means for it."""

from collections.abc import Collection, Iterator, Mapping
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from sut.config import registry
from sut.config.choices import Chooses, SectionWithParts
from sut.config.schema import Config
from sut.config.section import Permission, Section, Use
from sut.config.yaml_nodes import as_text, parse_yaml
from sut.errors import UserError

UNSET = object()  # The key takes its default.
_NULLS = ("", "~", "null")


class Key(NamedTuple):
    """What the schema says of one key, or of one section."""

    field: FieldInfo
    may_change: Mapping[Use, Permission]
    part: str | None = None  # For a part's setting, the dotted name of the part's section.

    @property
    def types(self) -> list[Any]:
        """The members of its union."""
        return list(_members(self.field.annotation))

    @property
    def kind(self) -> str | None:
        """The kind of part that it chooses, if any."""
        return next((x.kind for x in self.field.metadata if isinstance(x, Chooses)), None)

    @property
    def section(self) -> type[Section] | None:
        found = (x for x in self.types if isinstance(x, type) and issubclass(x, Section))
        return next(found, None)

    @property
    def is_collection(self) -> bool:
        origins = (get_origin(x) or x for x in self.types)
        classes = (x for x in origins if isinstance(x, type) and x is not str)
        return any(issubclass(x, Collection) for x in classes)

    def parse(self, text: Any) -> Any:
        """Reads nulls and lists, and leaves all other text for pydantic to convert.

        `null` unsets a key, and so does `none` unless it is one of the key's values.
        """
        if not isinstance(text, str):
            return text
        word, is_optional = text.lower(), type(None) in self.types
        if self.is_collection and word in ("", "none"):
            return []
        if word in _NULLS:
            if self.kind:
                return UNSET
            return text if self.part and str in self.types and not is_optional else None
        if word == "none":
            is_literal = any("none" in get_args(x) for x in self.types)
            is_name = (self.kind or self.part) and not is_optional
            return "none" if is_literal or is_name else None
        return _parse_list(text) if self.is_collection else text


def look_up(key: str) -> Key | None:
    found, names = Key(FieldInfo.from_annotation(Config), {}), key.split(".")
    for depth, name in enumerate(names, start=1):
        if not (section := found.section):
            return None
        if field := section.model_fields.get(name):
            extra: Any = field.json_schema_extra
            own = extra.get("may_change", {}) if isinstance(extra, dict) else {}
            found = Key(field, {**found.may_change, **own}, found.part)
        elif settings := _part_settings(section, name):
            part = ".".join(names[:depth])
            found = Key(FieldInfo.from_annotation(settings), found.may_change, part)
        else:
            return None
    return found


def spell_value(value: object) -> str:
    """As on the command line."""
    return "null" if value is None else str(value).lower() if type(value) is bool else str(value)


def choosing_keys(part: str) -> list[str]:
    """The keys that could choose a part, given the dotted name of its section."""
    parent, _, name = part.rpartition(".")
    known: Any = look_up(parent)
    kinds = known.section.kinds().items()
    return [f"{parent}.{key}" for key, kind in kinds if registry.exists(kind, name)]


def keys_near(key: str) -> list[str]:
    """All the schema's keys, and those of the part in whose section `key` lies."""
    parent = look_up(key.rpartition(".")[0])
    own = keys_of(parent.section, f"{parent.part}.") if parent and parent.part else ()
    return [*keys_of(Config), *own]


def keys_of(section: type[Section] | None, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items() if section else ():
        inner = Key(field, {}).section
        yield from keys_of(inner, f"{prefix}{name}.") if inner else [prefix + name]


def _part_settings(section: type[Section], name: str) -> type[Section] | None:
    for kind in section.kinds().values() if issubclass(section, SectionWithParts) else ():
        if registry.exists(kind, name) and registry.settings(kind, name).model_fields:
            return registry.settings(kind, name)
    return None


def _members(annotation: Any) -> Iterator[Any]:
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _members(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from _members(member)
    else:
        yield annotation


def _parse_list(text: str) -> Any:
    """`a,b` or `[a, b]`."""
    if not text.startswith(("[", "{")):
        return [word.strip() for word in text.split(",") if word.strip()] or [text]
    try:
        root = parse_yaml(text, "").root
        return root and as_text(root)
    except UserError:
        return text  # The schema refuses it, and says that a list is wanted.
