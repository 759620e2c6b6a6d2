"""What each command does once its arguments are read."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from io import BufferedIOBase
from pathlib import Path
from typing import cast

from sut import tables
from sut.config_files import load_config
from sut.data.text import stream_lines
from sut.inference.trained import TrainedModel
from sut.storage.run_folder import RunFolder
from sut.tasks import make_task
from sut.training.footprint import footprint
from sut.training.loop import Trainer


def train(arguments: Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    task, run = make_task(config), RunFolder(arguments.out or f"runs/{Path(arguments.config).stem}")
    with run.claim():
        print(f"preparing data for {run.path}", file=sys.stderr)
        Trainer(config, task, run).train()
        _print_scores(TrainedModel.open(run.path, task=task), (), arguments.json)


def evaluate(arguments: Namespace) -> None:
    model = TrainedModel.open(arguments.run, arguments.overrides)
    _print_scores(model, arguments.split, arguments.json)


def predict(arguments: Namespace) -> None:
    model = TrainedModel.open(arguments.run, arguments.overrides)
    for first_line, lines in stream_lines(cast(BufferedIOBase, sys.stdin.buffer)):
        for prediction in model.explain(lines, first_line):
            print(json.dumps(prediction._asdict()) if arguments.json else prediction.output)
        sys.stdout.flush()


def info(arguments: Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    found = footprint(config, arguments.source_length, arguments.target_length)
    if arguments.json:
        print(json.dumps(found))
    else:
        tables.print_footprint(found)


def _print_scores(model: TrainedModel, names: Sequence[str], as_json: bool) -> None:
    print(f"scoring the checkpoint of update {model.update}", file=sys.stderr)
    splits = model.evaluate(names)
    if as_json:
        print(json.dumps({"update": model.update, "splits": splits}))
    else:
        tables.print_scores(splits, model.task.metric, model.task.test_splits)
