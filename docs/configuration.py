"""Writes `configuration.md` from the schema. Run it as `python docs/configuration.py`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from sut.config import Config, registry
from sut.config.keys import Key, keys_of, look_up
from sut.config.section import Condition, Use
from sut.storage.changes import permission

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """\
<!-- Generated from sut/config/ by `python docs/configuration.py`. -->
# Configuration

A config is a preset or a YAML file, and `KEY=VALUE` words override it. `sut presets` lists the
[presets](../configs), and `sut config` prints a full config. A file can use YAML's anchors, or
extend another:

```yaml
extends: logic-quick   # a preset, or a path relative to this file
model:
  steps: 8
  feed_forward: {experts: 8, top_k: 2}
```

`null` unsets a key, as does `none` where it is not a value. A list is `a,b` or `[a, b]`. Data paths
are relative to the current folder. A key that chooses a part also takes [your own](extending.md).

The last column says when a key may differ from its trained value: **R** on a resume, **E** in
evaluation and inference, **F** in a fine-tune.
"""
SECTIONS = {
    "data": "A task refuses keys that it does not read. A resume also needs the same examples. "
    "Lookup's `data.seed` and an automaton are part of the model.",
    "model": "[model.md](model.md) gives the equations.",
    "mesh": "[scaling.md](scaling.md#the-mesh) explains the axes.",
}


def page() -> str:
    text = INTRODUCTION
    for section, field in Config.model_fields.items():
        text += f"\n## {section.capitalize()}\n\n"
        text += f"{SECTIONS[section]}\n\n" if section in SECTIONS else ""
        text += "| key | default | meaning | may change |\n|---|---|---|---|\n"
        for key in keys_of(field.annotation, f"{section}."):
            text += "".join(rows(key))
    return text


def rows(key: str) -> Iterator[str]:
    """The row of a key, and then those of the settings of the parts that it can choose."""
    known = look_up(key)
    assert known
    meaning = f"{known.field.description} {other_values(known)}".strip()
    yield f"| `{key}` | `{as_yaml(known.field.default)}` | {meaning} | {may_change(key)} |\n"
    for part in registry.BUILT_IN[known.kind] if known.kind else ():
        prefix = f"{key.rpartition('.')[0]}.{part}."
        for setting in keys_of(registry.settings(known.kind, part), prefix):
            yield from rows(setting)


def other_values(known: Key) -> str:
    values = [x for kind in known.types if get_origin(kind) is Literal for x in get_args(kind)]
    values += registry.BUILT_IN[known.kind] if known.kind else []
    others = ", ".join(f"`{x}`" for x in values if x != known.field.default)
    if known.is_collection:
        return others and f"Any of {others}."
    return others and f"{'One of' if known.field.default is None else 'Or'} {others}."


def as_yaml(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]


def may_change(key: str) -> str:
    """Such as `RF`, or `RF; E unless exported`."""
    letters: dict[str, str] = {"": ""}
    for use in get_args(Use):
        if allowed := permission(key, use):
            condition = allowed if isinstance(allowed, Condition) else ""
            letters[condition] = letters.get(condition, "") + use[0].upper()
    return "; ".join(f"{uses} {condition}".strip() for condition, uses in letters.items() if uses)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
