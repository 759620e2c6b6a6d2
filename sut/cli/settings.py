"""`sut presets` and `sut config`, which need no JAX."""

import json
from argparse import Namespace

from sut.config.files import check_config, dump_config, preset_names, preset_summary


def presets(arguments: Namespace) -> None:
    found = [
        {"name": name, "task": check_config(name).data.task, "summary": preset_summary(name)}
        for name in preset_names()
    ]
    if arguments.json:
        print(json.dumps({"presets": found}))
        return
    name, task = (max(len(preset[key]) for preset in found) for key in ("name", "task"))
    for preset in found:
        print(f"{preset['name']:{name}}  {preset['task']:{task}}  {preset['summary']}")


def config(arguments: Namespace) -> None:
    found = check_config(arguments.config, arguments.overrides)
    print(
        json.dumps(found.model_dump(mode="json")) if arguments.json else dump_config(found).rstrip()
    )
