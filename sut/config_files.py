"""Turning a preset or YAML file, and `KEY=VALUE` overrides, into a `Config`."""

import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from sut.config import Config, Section
from sut.data.text import read_text
from sut.errors import UserError, quote

_PACKAGE = Path(__file__).parent
# A wheel holds the presets inside the package, and a checkout beside it.
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_NULLS = ("", "~", "null", "none")


class _Setting(NamedTuple):
    text: str
    origin: str  # A file and line, or the command line.


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def load_config(name: str | Path, overrides: Sequence[str] = ()) -> Config:
    """`name` is a preset or the path of a YAML file."""
    settings = _read_file(_locate(str(name), Path()), ())
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"{quote(override)} is not a setting. Write it as KEY=VALUE.")
        settings[_known(key.strip(), "command line")] = _Setting(text.strip(), "command line")
    return _validate(settings)


def dump_config(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)


def flatten(section: Section, prefix: str = "") -> dict[str, Any]:
    """Each dotted key, with its value."""
    flat: dict[str, Any] = {}
    for name, value in section:
        key = prefix + name
        flat |= flatten(value, f"{key}.") if isinstance(value, Section) else {key: value}
    return flat


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    before = flatten(old)
    return {
        key: (before[key], value) for key, value in flatten(new).items() if value != before[key]
    }


def _locate(name: str, folder: Path) -> Path:
    if name in preset_names():
        return PRESETS / f"{name}.yaml"
    path = folder / Path(name).expanduser()
    if not path.is_file():
        raise UserError(
            f"{quote(name)} is neither a preset nor a file. "
            f"Give the path of a YAML file, or one of: {', '.join(preset_names())}."
        )
    return path


def _read_file(path: Path, extended_by: tuple[Path, ...]) -> dict[str, _Setting]:
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself. Remove one of the `extends` lines.")
    try:
        # Nodes, not values: they know their line, and the schema decides what `1e-3` or `no` is.
        root = yaml.compose(read_text(path), yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or "it holds a control character"
        raise UserError(f"{place}: this is not valid YAML: {problem}. Correct it.") from error
    settings: dict[str, _Setting] = {}
    for key, setting in _walk(root, "", path) if root else ():
        if key in settings:
            raise UserError(f"{setting.origin}: {key} is set twice. Keep one of them.")
        settings[key] = setting
    if base := settings.pop("extends", None):
        return (
            _read_file(_locate(base.text, path.parent), (*extended_by, path.resolve())) | settings
        )
    return settings


def _walk(section: yaml.Node, prefix: str, path: Path) -> Iterator[tuple[str, _Setting]]:
    if not isinstance(section, yaml.MappingNode):
        raise UserError(f"{path}, line {section.start_mark.line + 1}: expected `key: value` lines.")
    for name, node in section.value:
        key, origin = f"{prefix}{name.value}", f"{path}, line {name.start_mark.line + 1}"
        is_section = any(known.startswith(f"{key}.") for known in _KEYS)
        if is_section and node.value != "":
            yield from _walk(node, f"{key}.", path)
        elif not is_section:
            key = key if key == "extends" else _known(key, origin)
            if not isinstance(node, yaml.ScalarNode):
                raise UserError(f"{origin}: {key} takes a single value.")
            yield key, _Setting(node.value, origin)


def _known(key: str, origin: str) -> str:
    if key in _KEYS:
        return key
    inside = [known for known in _KEYS if known.startswith(f"{key}.")]
    misplaced = [known for known in _KEYS if known.endswith(f".{key.rpartition('.')[2]}")]
    nearest = difflib.get_close_matches(key.lower()[:100], inside or misplaced or _KEYS, 1, 0)[0]
    raise UserError(f"{origin}: unknown key {quote(key)}. Did you mean {nearest}?")


def _validate(settings: dict[str, _Setting]) -> Config:
    tree: dict[str, Any] = {}
    for key, setting in settings.items():
        *parents, name = key.split(".")
        section = tree
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = None if setting.text.lower() in _NULLS else setting.text
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        fault = error.errors()[0]
        key, advice = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
        if key in settings:
            text, origin = settings[key]
            raise UserError(f"{origin}: {key} cannot be {quote(text)}. {advice}.") from error
        # A rule between keys. Its message opens with the key at fault.
        message = f"{key}.{advice}".removeprefix(".")
        culprit = settings.get(message.partition("=")[0])
        raise UserError(f"{culprit.origin + ': ' if culprit else ''}{message}.") from error


_KEYS = list(flatten(Config()))
