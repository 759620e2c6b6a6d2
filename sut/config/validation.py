"""From settings as users write them to a `Config`, or to one message that says which is wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from sut.config import registry
from sut.config.choices import all_choices
from sut.config.keys import UNSET, choosing_keys, keys_near, look_up
from sut.config.schema import Config
from sut.config.suggestions import suggestion
from sut.errors import UserError, quote


class Setting(NamedTuple):
    text: Any  # A string, or lists and dictionaries of them.
    origin: str  # A file and line, or the command line.
    layer: int  # A file lies above the one that it extends, and overrides lie above all files.
    position: int  # Within its layer.
    from_preset: bool = False


Settings = dict[str, Setting]


def validate(settings: Settings) -> Config:
    """Checks the settings against the schema. This imports no built-in part, and so no JAX."""
    keys = {key: known for key in settings if (known := look_up(key)) and not known.section}
    values = {key: known.parse(settings[key].text) for key, known in keys.items()}
    values = {key: value for key, value in values.items() if value is not UNSET}
    # A part that is not registered must be reported before its settings are called unknown.
    for key in (key for key in values if keys[key].kind):
        with _as_user_error(settings, key):
            TypeAdapter(keys[key].field.rebuild_annotation()).validate_python(values[key])
    for key in (key for key in settings if key not in keys):
        advice = suggestion(key, keys_near(key))
        raise UserError(f"{settings[key].origin}: unknown key {quote(key)}. {advice}")
    values = {k: x for k, x in values.items() if _applies(k, keys[k].part, values, settings)}
    if _is_above(settings, "model.halting_rule", "model.halting"):
        values["model.halting"] = True  # Choosing a rule turns halting on.
    if values.get("loss.balance") == "bias":
        values |= {f"model.{x}.selection_bias": True for x in ("attention", "feed_forward")}
    order = {key: (x.layer, x.position) for key, x in settings.items()}
    if "train.epochs" in order and order.get("train.updates", ()) > order["train.epochs"]:
        values["train.epochs"] = None
    with _as_user_error(settings):
        return Config.model_validate(_nested(values))


def check_parts(config: Config, settings: Settings) -> None:
    """Imports the chosen parts, and lets each check the whole config."""
    for choice in all_choices(config):
        with _as_user_error(settings):
            registry.find(choice.kind, choice.name).check(config)


def _applies(key: str, part: str | None, values: dict[str, Any], settings: Settings) -> bool:
    """False for a setting of a part that a higher layer has replaced by another."""
    if not part:
        return True
    name, keys = part.rpartition(".")[2], choosing_keys(part)
    chosen = [values.get(choosing_key, ()) for choosing_key in keys]
    if any(name == names or (isinstance(names, list) and name in names) for names in chosen):
        return True
    if any(_is_above(settings, choosing_key, key) for choosing_key in keys):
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


@contextmanager
def _as_user_error(settings: Settings, key: str = "") -> Iterator[None]:
    """Adds the file and line to pydantic's first error. Give `key` if only it is validated."""
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        key = key or ".".join(name for name in fault["loc"] if isinstance(name, str))
        match fault["type"]:
            case "missing":
                raise UserError(f"{key} has no default. Set it.") from error
            case "value_error":
                advice = str(fault["ctx"]["error"])
            case "less_than_equal":
                advice = f"The maximum is {fault['ctx']['le']:,}".removesuffix(".0")
            case _:
                advice = fault["msg"]
        if key not in settings:  # It is a section, whose keys do not fit each other.
            raise _conflict(f"{key}.{advice}".removeprefix("."), settings) from error
        setting = settings[key]
        raise UserError(
            f"{setting.origin}: {key} cannot be {quote(setting.text)}. {advice}."
        ) from error
    except ValueError as error:
        raise _conflict(str(error), settings) from error


def _conflict(message: str, settings: Settings) -> UserError:
    """By convention, a rule that relates several keys opens its message with `KEY=VALUE`."""
    setting = settings.get(message.partition("=")[0])
    return UserError(f"{setting.origin + ': ' if setting else ''}{message.removesuffix('.')}.")
