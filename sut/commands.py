"""What each command does once its arguments are read."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import AbstractContextManager
from io import BufferedIOBase, TextIOWrapper
from pathlib import Path
from typing import Any, cast

from sut import tables
from sut.compile_cache import keep_compiled_programs
from sut.config_files import load_config
from sut.data.parallel import ParallelFiles
from sut.data.text import read_lines, stream_lines, write_lines
from sut.errors import LineError, UserError, quote
from sut.inference import sweep as sweeping
from sut.inference.trained import Evaluation, TrainedModel
from sut.parallel import hosts
from sut.printable import printable
from sut.shading import print_depths
from sut.storage.export_folder import ExportFolder
from sut.storage.models import open_folder
from sut.storage.run_folder import RunFolder
from sut.tasks import Task, choose_splits, make_task
from sut.theory import commands as theory_commands
from sut.training.footprint import footprint
from sut.training.loop import claimed_trainer
from sut.training.planning import plan


def runtime(arguments: Namespace) -> AbstractContextManager[None]:
    """What every command runs within."""
    keep_compiled_programs()
    options = ("cluster", "coordinator", "hosts", "host_id", "host_timeout")
    given = [getattr(arguments, name) for name in options if name in arguments]
    return hosts.joined(hosts.Cluster(*given))


def train(arguments: Namespace) -> None:
    with hosts.all_or_none():
        config = load_config(arguments.config, arguments.overrides)
    run = RunFolder(arguments.out or f"runs/{Path(arguments.config).stem}")
    with claimed_trainer(config, run) as trainer:
        trainer.train()
        same_mesh = [f"mesh.{axis}={size}" for axis, size in config.mesh]
        _score_splits(TrainedModel.open(run.path, same_mesh, trainer.task), (), arguments.json)


def evaluate(arguments: Namespace) -> None:
    options = (arguments.overrides, arguments.split, arguments.limit, arguments.hypotheses)
    hosts.require_same(options)
    if (arguments.hypotheses or arguments.write_hypotheses) and len(arguments.split) != 1:
        raise UserError("a file of hypotheses is for one split. Name it, as in `--split test`.")
    if arguments.hypotheses and arguments.limit:
        raise UserError("--hypotheses scores the whole split. Leave out --limit.")
    if arguments.hypotheses:
        _score_hypotheses(arguments)
        return
    with hosts.all_or_none():
        open_folder(arguments.run).read_config(arguments.overrides)
        if path := hosts.is_leader() and arguments.write_hypotheses:
            write_lines(path, [], mode="a")  # Fail before the slow part, and lose nothing yet.
    model = TrainedModel.open(arguments.run, arguments.overrides)
    if arguments.write_hypotheses and model.task.metric == "perplexity":
        raise UserError("a language model is scored without outputs. Use `sut predict` for some.")
    found = _score_splits(model, arguments.split, arguments.json, arguments.limit)
    if path:
        write_lines(path, found[arguments.split[0]].outputs)


def predict(arguments: Namespace) -> None:
    if arguments.depths and arguments.json:
        raise UserError("--json already gives the depths. Leave out --depths.")
    model = TrainedModel.open(arguments.run, arguments.overrides)
    cast(TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")  # As its input, in any locale.

    def answer(lines: list[str], first_line: int) -> None:
        if arguments.depths:
            for trace in model.trace(lines, first_line=first_line):
                print_depths(trace)
        else:
            for prediction in model.explain(lines, first_line):
                print(json.dumps(prediction._asdict()) if arguments.json else prediction.output)
        sys.stdout.flush()

    for first_line, lines in stream_lines(cast(BufferedIOBase, sys.stdin.buffer)):
        try:
            answer(lines, first_line)
        except LineError as error:
            answer(lines[: error.line - first_line], first_line)
            raise


def sweep(arguments: Namespace) -> None:
    model = TrainedModel.open(arguments.run, arguments.overrides)
    found = sweeping.sweep(
        model,
        arguments.thresholds,
        arguments.split,
        arguments.limit,
        max_loss=arguments.max_loss,
        budget=arguments.budget,
        progress=_say,
    )
    if arguments.json:
        print(json.dumps({"updates": model.updates, **found._asdict()}))
    else:
        tables.print_sweep(found)
    if arguments.budget and found.chosen is None:
        least = 1 - max(point["macs_saved"] for point in found.splits["valid"])
        raise UserError(
            f"no threshold is within a budget of {arguments.budget:g}: the cheapest needs "
            f"{least:.3f}. Raise --budget, or give lower --thresholds."
        )


def report(arguments: Namespace) -> None:
    from sut.report.report import Report, check_writable  # Matplotlib is slow to import.

    if arguments.out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {quote(str(arguments.out))} is for a page. End it with .html.")
    if arguments.format and not arguments.figures:
        raise UserError("--format is for figures. Add --figures DIR.")
    check_writable(arguments.out)
    if arguments.figures:
        check_writable(arguments.figures / "numbers.json")
    # The folders of a grid search often have names like lr=0.1.
    more = [word for word in arguments.overrides if "=" not in word or Path(word).is_dir()]
    made = Report.of(
        arguments.run,
        *more,
        overrides=[word for word in arguments.overrides if word not in more],
        splits=arguments.split,
        limit=arguments.limit,
        thresholds=arguments.thresholds,
        examples=arguments.examples,
        inputs=arguments.input,
        progress=_say,
    )
    _say("drawing")
    made.write_page(arguments.out)
    written = f"wrote {arguments.out} ({arguments.out.stat().st_size / 1e6:.1f} MB)"
    if arguments.figures:
        files = made.write_figures(arguments.figures, arguments.format or ["pdf"])
        written += f" and {len(files)} files in {arguments.figures}"
    print(json.dumps({"runs": made.runs}) if arguments.json else printable(written))


def info(arguments: Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    planned = {}
    if arguments.devices or arguments.topology:  # First, because it must set up JAX's devices.
        lengths = (arguments.source_length, arguments.target_length)
        planned["plan"] = plan(config, lengths, arguments.devices, arguments.topology)
    found = footprint(config, arguments.source_length, arguments.target_length)
    if arguments.json:
        print(json.dumps(found | planned))
        return
    tables.print_footprint(found)
    if planned:
        tables.print_plan(planned["plan"])


def score(arguments: Namespace) -> None:
    model = TrainedModel.open(arguments.run, arguments.overrides)
    pairs = list(ParallelFiles([(arguments.sources, arguments.targets)]))
    for value in model.score([source for source, _ in pairs], [target for _, target in pairs]):
        print(json.dumps({"log_probability": value}) if arguments.json else f"{value:.6f}")


def export(arguments: Namespace) -> None:
    model = TrainedModel.open(arguments.run, arguments.overrides)
    folder = ExportFolder(arguments.out)
    folder.write(model.config, model.task, model.weights, model.updates)
    report = {"folder": str(folder.path), "updates": model.updates}
    print(json.dumps(report) if arguments.json else f"exported {_origin(model)} to {folder.path}")


def prepare(arguments: Namespace) -> None:
    report = make_task(load_config(arguments.config, arguments.overrides)).prepare()
    print(json.dumps(report) if arguments.json else tables.describe_data(report))


def theory(arguments: Namespace) -> None:
    getattr(theory_commands, arguments.result)(arguments)


def _score_splits(
    model: TrainedModel, names: Sequence[str], as_json: bool, limit: int | None = None
) -> dict[str, Evaluation]:
    if hosts.is_leader():
        print(f"scoring {_origin(model)}", file=sys.stderr)
    found = model.evaluate(names, limit)
    splits = {name: evaluation.scores for name, evaluation in found.items()}
    _print_scores({"updates": model.updates, "splits": splits}, model.task, as_json)
    return found


def _score_hypotheses(arguments: Namespace) -> None:
    """This needs no model, so a config can stand in for a run."""
    folder = open_folder(arguments.run)
    if folder.marker.exists():
        task = make_task(folder.read_config(arguments.overrides), stored=folder.path)
    else:
        task = make_task(load_config(arguments.run, arguments.overrides))
    (split,) = choose_splits(task, arguments.split)
    outputs, references = list(read_lines(arguments.hypotheses)), task.held_out(split).references
    if len(outputs) != len(references) or not outputs:
        raise UserError(
            f"{arguments.hypotheses} has {len(outputs)} lines and the {split} split has "
            f"{len(references)}. Give one hypothesis for each example."
        )
    scores = {"examples": len(outputs), **task.score(outputs, references)}
    _print_scores({"splits": {split: scores}}, task, arguments.json)


def _print_scores(report: dict[str, Any], task: Task, as_json: bool) -> None:
    if not hosts.is_leader():
        return
    if as_json:
        print(json.dumps(report))
    else:
        tables.print_scores(report["splits"], task.test_splits)


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def _origin(model: TrainedModel) -> str:
    which = "the checkpoint of update" if len(model.updates) == 1 else "the mean of updates"
    return f"{which} {', '.join(map(str, model.updates))}"
