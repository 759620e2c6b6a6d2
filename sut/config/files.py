"""Turning a preset or YAML file, and overrides, into a `Config`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

from sut.config.data import DATA_FILE_KEYS
from sut.config.keys import look_up
from sut.config.schema import Config
from sut.config.section import Section
from sut.config.validation import Setting, Settings, check_parts, validate
from sut.config.yaml_nodes import as_text, read_yaml
from sut.errors import UserError, quote
from sut.storage.migrations.config_keys import current_key
from sut.system.files import Location, is_remote, local_path, refuse_url
from sut.system.remote import local_copy

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the presets inside the package, and a checkout beside it.
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
MAX_EXTENDED = 100  # Files in one chain of `extends`.
_MAY_BE_REMOTE = (*(f"data.{key}" for key in DATA_FILE_KEYS), "data.vocabulary", "train.init_from")
_STOP = "decode.stop"  # The one key that holds any text at all.

# `{"train.updates": 500}`, `{"train": {"updates": 500}}` or `["train.updates=500"]`.
Overrides = Mapping[str, Any] | Sequence[str]


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def preset_summary(name: str) -> str:
    """The first sentence of the comment that its file begins with."""
    lines = (PRESETS / f"{name}.yaml").read_text(encoding="utf-8").splitlines()
    comment = " ".join(x.lstrip("# ") for x in takewhile(lambda x: x.startswith("#"), lines))
    return comment.partition(". ")[0].removesuffix(".")


def load_config(name: Location | Config, overrides: Overrides = ()) -> Config:
    """`name` is a preset, the path of a YAML file, or a config to start from."""
    settings = _read(name, overrides)
    config = validate(settings)
    check_parts(config, settings)
    return config.chosen_by_user(key for key, x in settings.items() if not x.from_preset)


def check_config(name: str | Path, overrides: Overrides = ()) -> Config:
    """`load_config` without the parts' own checks, which would import JAX."""
    return validate(_read(name, overrides))


def check_overrides(overrides: Overrides) -> None:
    """Finds the mistakes that are the same whatever config they apply to."""
    settings = _read_overrides(overrides)
    choices = {key: x for key, x in settings.items() if (known := look_up(key)) and known.kind}
    if unknown := {key: x for key, x in settings.items() if not look_up(key)}:
        validate(choices | unknown)


def as_words(overrides: Overrides, prefix: str = "") -> list[str]:
    """The overrides as `KEY=VALUE` strings."""
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)
    words = []
    for name, value in overrides.items():
        key = look_up(f"{prefix}{name}")
        if isinstance(value, Mapping) and (key is None or key.section):
            words += as_words(value, f"{prefix}{name}.")
        elif f"{prefix}{name}" == _STOP and isinstance(value, str | None):
            words += as_words({_STOP: [value] if value else []})  # One string, whatever it holds.
        elif value is None or isinstance(value, list | tuple | Mapping):
            words.append(f"{prefix}{name}={json.dumps(value, default=str, ensure_ascii=False)}")
        else:
            words.append(f"{prefix}{name}={value}")
    return words


def dump_config(config: Config) -> str:
    """Any control character is escaped, so that the text is safe to show."""
    values = config.model_dump(mode="json")
    is_plain = json.dumps(values, ensure_ascii=False).isprintable()
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=is_plain)


def flatten(section: Section, prefix: str = "") -> dict[str, Any]:
    """Each dotted key, with its value."""
    flat: dict[str, Any] = {}
    for name, value in section:
        key = prefix + name
        flat |= flatten(value, f"{key}.") if isinstance(value, Section) else {key: value}
    return flat


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    """The old and the new value by key. A part's settings count only if both choose that part."""
    before, after = flatten(old), flatten(new)
    return {key: (before[key], x) for key, x in after.items() if x != before.get(key, x)}


def _locate(name: Location, folder: Path) -> Path:
    presets = preset_names()
    if str(name) in presets:
        return PRESETS / f"{name}.yaml"
    path = local_copy(name) if is_remote(name) else folder / local_path(name)
    if not path.is_file():
        close = get_close_matches(str(name).lower()[:100].removesuffix(".yaml"), presets, 1, 0.85)
        guess = f"Did you mean {close[0]}? " if close else ""
        raise UserError(
            f"{quote(str(name))} is neither a preset nor a file. {guess}"
            f"Give the path of a YAML file, or one of: {', '.join(presets)}."
        )
    return path


def _read(name: Location | Config, overrides: Overrides) -> Settings:
    if isinstance(name, Config):
        given = _read_overrides(name.model_dump(mode="json", exclude_defaults=True))
        return {key: x._replace(layer=0) for key, x in given.items()} | _read_overrides(overrides)
    return _read_file(_locate(name, Path()), ()) | _read_overrides(overrides)


def _read_overrides(overrides: Overrides) -> Settings:
    settings: Settings = {}
    origin = "overrides" if isinstance(overrides, Mapping) else "command line"
    for position, override in enumerate(as_words(overrides)):
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"{quote(override)} is not a setting. Write it as KEY=VALUE.")
        _add(settings, key.strip(), Setting(text.strip(), origin, layer=1, position=position))
    return settings


def _read_file(path: Path, extended_by: tuple[Path, ...]) -> Settings:
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself. Remove one of the `extends` lines.")
    if len(extended_by) > MAX_EXTENDED:
        raise UserError(f"{extended_by[0]} extends over {MAX_EXTENDED} files. Join some of them.")
    root, aliased = read_yaml(path)
    from_preset = path.resolve().parent == PRESETS.resolve()
    settings: Settings = {}
    for key, text, origin in _walk(root, "", path, aliased) if root else ():
        if key in settings:
            raise UserError(f"{origin}: {key} is set twice. Keep one of them.")
        _add(settings, key, Setting(text, origin, -len(extended_by), len(settings), from_preset))
    if base := settings.pop("extends", None):
        return (
            _read_file(_locate(base.text, path.parent), (*extended_by, path.resolve())) | settings
        )
    return settings


def _walk(
    section: yaml.Node, prefix: str, path: Path, aliased: set[yaml.Node]
) -> Iterator[tuple[str, Any, str]]:
    """Each key, with its text and its origin. An unknown one is refused later."""
    if not isinstance(section, yaml.MappingNode):
        raise UserError(f"{path}, line {section.start_mark.line + 1}: expected `key: value` lines.")
    for name, node in section.value:
        key = current_key(f"{prefix}{name.value}")
        origin = f"{path}, line {name.start_mark.line + 1}"
        known = look_up(key)
        if known and known.section:
            if node.value not in ("", "null"):
                yield from _walk(node, f"{key}.", path, aliased)
        elif known or key == "extends":
            if not (isinstance(node, yaml.ScalarNode) or (known and known.is_collection)):
                raise UserError(f"{origin}: {key} takes a single value.")
            yield key, as_text(node), origin
        elif prefix or not _only_holds_an_anchor(name, node, aliased):
            yield key, "", origin


def _only_holds_an_anchor(name: yaml.Node, node: yaml.Node, aliased: set[yaml.Node]) -> bool:
    """As in `shared: &experts {...}`, which later lines repeat. An alias points backwards."""
    return node in aliased and node.start_mark.index > name.start_mark.index


def _add(settings: Settings, key: str, setting: Setting) -> None:
    known = look_up(key)
    # A part's own setting may be a URL, such as a tracker's address.
    if known and not known.part and key != _STOP and isinstance(setting.text, str):
        for word in setting.text.split(","):
            if not (key in _MAY_BE_REMOTE and is_remote(word.strip())):
                refuse_url(word, f"{setting.origin}: {key}: ")
    settings[key] = setting
