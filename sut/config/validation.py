"""From settings as users write them to a `Config`, or to one message that says where it fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from sut.config.choices import Choosing
from sut.config.keys import UNSET, Key, choosers, keys_near, look_up
from sut.config.limits import largest_values
from sut.config.schema import Config
from sut.config.section import Section
from sut.config.suggestions import advice
from sut.errors import UserError, quote

SectionT = TypeVar("SectionT", bound=Section)


class Setting(NamedTuple):
    text: Any  # A string, or lists and dictionaries of them.
    origin: str  # A file and line, or the command line.
    layer: int  # A file lies above the one that it extends, and overrides above all.
    from_preset: bool = False
    place: int = 0  # Within its layer.


Settings = dict[str, Setting]


def validated(settings: Settings) -> Config:
    """By the schema alone."""
    keys = {key: known for key in settings if (known := look_up(key)) and not known.section}
    values = {key: known.value(settings[key].text) for key, known in keys.items()}
    values = {key: value for key, value in values.items() if value is not UNSET}
    # A missing part must be named before its settings are called unknown.
    with _located(settings):
        Config.model_validate(_nested({k: x for k, x in values.items() if keys[k].chooses}))
    for key in (key for key in settings if key not in keys):
        raise UserError(
            f"{settings[key].origin}: unknown key {quote(key)}. {advice(key, keys_near(key))}"
        )
    values = {k: x for k, x in values.items() if _applies(k, keys[k], values, settings)}
    if _is_above(settings, "model.halting_rule", "model.halting"):
        values["model.halting"] = True  # Choosing a rule turns halting on.
    order = {key: (x.layer, x.place) for key, x in settings.items()}
    if "train.epochs" in order and order.get("train.updates", ()) > order["train.epochs"]:
        values["train.epochs"] = None
    with _located(settings):
        config = Config.model_validate(_nested(values))
    _check_sizes(config, settings)
    return config


def check_parts(config: Config, settings: Settings) -> Config:
    """Import the chosen parts, fill in their default settings, and let each check the whole."""
    config = _with_default_settings(config, "", settings)
    for section in _sections(config):
        for key in section.kinds():
            for part in section.parts(key).values():
                with _located(settings):
                    part.check(config)
    return config


def _applies(key: str, known: Key, values: dict[str, Any], settings: Settings) -> bool:
    """A later choice of another part leaves the settings of the first behind."""
    if not known.part:
        return True
    name, keys = known.part.rpartition(".")[2], choosers(known.part)
    chosen = [values.get(chooser, ()) for chooser in keys]
    if any(name == names or (isinstance(names, list) and name in names) for names in chosen):
        return True
    if any(_is_above(settings, chooser, key) for chooser in keys):
        return False
    raise UserError(
        f"{settings[key].origin}: {key} is a setting of {name}, which is not chosen. "
        f"Set {keys[0]}={name}, or leave it out."
    )


def _is_above(settings: Settings, key: str, other: str) -> bool:
    return key in settings and other in settings and settings[key].layer > settings[other].layer


def _nested(values: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *parents, name = key.split(".")
        section = tree
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value
    return tree


def _with_default_settings(section: SectionT, prefix: str, settings: Settings) -> SectionT:
    inner = {
        name: _with_default_settings(value, f"{prefix}{name}.", settings)
        for name, value in section
        if isinstance(value, Choosing)
    }
    section = section.model_copy(update=inner)
    with _located(settings, prefix):
        return section.with_default_settings() if isinstance(section, Choosing) else section


def _sections(section: Section) -> Iterator[Choosing]:
    for _, value in section:
        if isinstance(value, Choosing):
            yield value
            yield from _sections(value)


@contextmanager
def _located(settings: Settings, prefix: str = "") -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        names = [name for name in fault["loc"] if isinstance(name, str)]
        key, remedy = prefix + ".".join(names), fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "missing":
            raise UserError(f"{key} has no default. Set it.") from error
        if key in settings:
            text, origin = settings[key][:2]
            raise UserError(f"{origin}: {key} cannot be {quote(text)}. {remedy}.") from error
        raise _between_keys(f"{key}.{remedy}".removeprefix("."), settings) from error
    except ValueError as error:
        raise _between_keys(f"{prefix}{error}", settings) from error


def _between_keys(message: str, settings: Settings) -> UserError:
    """The message of such a rule opens with the key at fault."""
    culprit = settings.get(message.partition("=")[0])
    return UserError(f"{culprit.origin + ': ' if culprit else ''}{message.removesuffix('.')}.")


def _check_sizes(config: Config, settings: Settings) -> None:
    for key, most in largest_values(config).items():
        if attrgetter(key)(config) > most:
            text, origin = settings[key][:2]
            raise UserError(f"{origin}: {key} cannot be {quote(text)}. The most is {most:,}.")
