"""What each command does once its arguments are read."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from io import BufferedIOBase, TextIOWrapper
from pathlib import Path
from typing import Any, cast

from sut import api
from sut.cli import tables
from sut.cli.benchmark_table import print_benchmarks
from sut.cli.shading import print_depths
from sut.config.files import load_config
from sut.conversion import folding
from sut.conversion.exporting import write_transformers
from sut.data.corpus import ParallelFiles, read_aligned
from sut.doctor import diagnose, usual_preset
from sut.errors import CheckFailedError, LineError, UserError, quote
from sut.inference import comparison
from sut.inference import sweep as sweeping
from sut.inference.sampling import Seeds
from sut.inference.splits import read_references
from sut.inference.trained import TrainedModel
from sut.kernels import stand_in_for
from sut.parallel import hosts
from sut.storage.export_folder import ExportFolder
from sut.storage.inputs import Inputs
from sut.storage.models import open_folder
from sut.storage.stored_task import open_task
from sut.system.compile_cache import keeping_compiled_programs
from sut.system.files import Location, check_writable, is_remote, local_path, write_output
from sut.system.printable import printable
from sut.system.text import stream_lines
from sut.tasks import Task, choose_splits, make_task
from sut.tasks.data_checks import describe_data, prepare_and_check
from sut.training.fine_tuning import Origin
from sut.training.footprint import footprint, row_lengths
from sut.training.plan import plan


@contextmanager
def runtime(arguments: Namespace) -> Iterator[None]:
    """What every command runs within."""
    options = ("cluster", "coordinator", "hosts", "host_id", "host_timeout")
    given = [getattr(arguments, name) for name in options if name in arguments]
    with keeping_compiled_programs(), hosts.joined(hosts.Cluster(*given)):
        yield


def train(arguments: Namespace) -> None:
    with api.training(
        arguments.config, arguments.overrides, arguments.out, owns_process=True
    ) as model:
        _score_splits(model, (), arguments.json)


def evaluate(arguments: Namespace) -> None:
    options = (
        arguments.overrides,
        arguments.split,
        arguments.limit,
        arguments.hypotheses,
        arguments.reference,
    )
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
            Inputs.of_models([arguments.run], arguments.overrides).refuse_replacing(path)
            Inputs(list(map(Path, arguments.reference))).refuse_replacing(path)
            check_writable(path)
    model = api.load(arguments.run, arguments.overrides)
    if arguments.write_hypotheses and model.task.scored_by_likelihood:
        raise UserError("a language model is scored without outputs. Use `sut predict` for some.")
    _score_splits(
        model, arguments.split, arguments.json, arguments.limit, path or None, arguments.reference
    )


def predict(arguments: Namespace) -> None:
    if arguments.depths and arguments.json:
        raise UserError("--json already gives the depths. Leave out --depths.")
    if arguments.stream and (arguments.depths or arguments.json):
        raise UserError("--stream prints only the text. Leave it out for --json or --depths.")
    model = api.load(arguments.run, arguments.overrides)
    cast(TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")  # As its input, in any locale.

    seeds = Seeds(model.config.decode.seed)

    def answer(lines: list[str], first_line: int) -> None:
        if arguments.depths:
            for trace in model.trace(lines, first_line=first_line, seeds=seeds):
                print_depths(trace)
        elif arguments.stream:
            for number, line in enumerate(lines, first_line):
                for piece in model.stream_line(line, number, seeds):
                    print(piece, end="", flush=True)
                print(flush=True)
        else:
            for prediction in model.explain(lines, first_line, seeds):
                print(json.dumps(prediction.as_json()) if arguments.json else prediction.output)
        sys.stdout.flush()

    for first_line, lines in stream_lines(cast(BufferedIOBase, sys.stdin.buffer)):
        try:
            answer(lines, first_line)
        except LineError as error:
            if not arguments.stream:  # It has answered the lines before.
                answer(lines[: error.line - first_line], first_line)
            raise


def sweep(arguments: Namespace) -> None:
    model = api.load(arguments.run, arguments.overrides)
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
    from sut.report.report import Report  # Matplotlib is slow to import.

    if arguments.out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {quote(str(arguments.out))} is for a page. End it with .html.")
    if arguments.format and not arguments.figures:
        raise UserError("--format is for figures. Add --figures DIR.")
    runs = [arguments.run, *arguments.more_runs]
    inputs = Inputs.of_models(runs, arguments.overrides)
    for path in [
        arguments.out,
        *([arguments.figures / "numbers.json"] if arguments.figures else []),
    ]:
        inputs.refuse_replacing(path)
        check_writable(path)
    made = Report.of(
        *runs,
        overrides=arguments.overrides,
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


def compare(arguments: Namespace) -> None:
    if not arguments.more_runs:
        raise UserError("there is only one run. Name two or more, as in `sut compare RUN RUN`.")
    models = [
        (run, api.load(run, arguments.overrides)) for run in (arguments.run, *arguments.more_runs)
    ]
    found = comparison.compare(models, arguments.split, arguments.limit, arguments.reference, _say)
    if arguments.json:
        print(json.dumps(found, default=str))
    else:
        tables.print_comparison(found)


def study(arguments: Namespace) -> None:
    from sut.cli.study import study  # Matplotlib is slow to import.

    study(arguments)


def info(arguments: Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    lengths = row_lengths(config, arguments.source_length, arguments.target_length)
    planned = {}
    if arguments.devices or arguments.topology:  # First, because it must set up JAX's devices.
        planned["plan"] = plan(config, lengths, arguments.devices, arguments.topology)
    found = footprint(config, *lengths)
    if arguments.json:
        print(json.dumps(found | planned))
        return
    tables.print_footprint(found)
    if planned:
        tables.print_plan(planned["plan"])


def doctor(arguments: Namespace) -> None:
    config = load_config(arguments.config or usual_preset(), arguments.overrides)
    _say("compiling each check, which takes about a minute")
    found = diagnose(config.model)
    if arguments.json:
        print(json.dumps(found))
    else:
        tables.print_diagnosis(found)
    if not found["passed"]:
        advice = stand_in_for(found["kernels"])
        raise CheckFailedError(
            f"the {found['kernels']} kernels fail on this device. Set model.kernels={advice}."
        )


def score(arguments: Namespace) -> None:
    model = api.load(arguments.run, arguments.overrides)
    pairs = list(ParallelFiles([(arguments.sources, arguments.targets)]))
    sources, targets = [source for source, _ in pairs], [target for _, target in pairs]
    for value in model.score(sources, targets, (str(arguments.sources), str(arguments.targets))):
        print(json.dumps({"log_probability": value}) if arguments.json else f"{value:.6f}")


def export(arguments: Namespace) -> None:
    out = local_path(arguments.out) if arguments.format == "transformers" else arguments.out
    folder = _new_folder(out, arguments.run, arguments.overrides)
    model = api.load(arguments.run, arguments.overrides)
    if arguments.format == "transformers":
        write_transformers(model, folder.path)
    else:
        folder.write(model.config, model.task, model.weights, model.updates)
    report = {"folder": folder.location, "updates": model.updates}
    written = printable(f"exported {_origin(model)} to {folder.location}")
    print(json.dumps(report) if arguments.json else written)


def import_model(arguments: Namespace) -> None:
    from sut.conversion.importing import read_transformers  # The Hub's client is slow to import.

    folder = _new_folder(arguments.out)
    config, task, weights = read_transformers(arguments.model)
    folder.write(config, task, weights, updates=[0])
    parameters = sum(x.size for x in weights.values())
    report = {"folder": folder.location, "parameters": parameters, "layers": config.model.layers}
    written = (
        f"imported {arguments.model} to {folder.location}: "
        f"{parameters:,} parameters in {config.model.layers} layers"
    )
    print(json.dumps(report) if arguments.json else printable(written))


def fold(arguments: Namespace) -> None:
    folder = _new_folder(arguments.out, arguments.run, arguments.overrides)
    model = api.load(arguments.run, arguments.overrides)
    symbols = model.task.symbols
    config = folding.folded_config(model.config, symbols, arguments.blocks, arguments.rank)
    weights = folding.fold(model.weights, config, symbols, exact=arguments.rank is None)
    folder.write(config, model.task, weights, model.updates)
    loop, parameters = config.model, sum(x.size for x in weights.values())
    report = {"folder": folder.location, "blocks": loop.group, "steps": loop.steps}
    report |= {"rank": loop.adapter_rank, "parameters_before": model.parameters}
    written = (
        f"folded {loop.layers} layers to {folder.location}: {loop.group} blocks × {loop.steps} "
        f"steps at rank {loop.adapter_rank}, from {model.parameters:,} to {parameters:,} parameters"
    )
    print(json.dumps(report | {"parameters": parameters}) if arguments.json else printable(written))


def lm_eval(arguments: Namespace) -> None:
    if not find_spec("lm_eval"):
        raise UserError("`sut lm-eval` needs the harness. Install sut with its `lm-eval` extra.")
    from sut.inference.harness_tasks import load_tasks, run_harness

    tasks = load_tasks(arguments.tasks, arguments.include_path, arguments.num_fewshot)
    found = run_harness(api.load(arguments.run, arguments.overrides), tasks, arguments.limit)
    if arguments.json:
        print(json.dumps(found, default=float))
    else:
        print_benchmarks(found)


def prepare(arguments: Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    origin = config.train.init_from and Origin(config, config.train.init_from)
    config = origin.config if origin else config
    report = prepare_and_check(origin.task() if origin else make_task(config), config)
    print(json.dumps(report) if arguments.json else describe_data(report))


def theory(arguments: Namespace) -> None:
    from sut.cli import theory as theory_commands  # SciPy is slow to import.

    getattr(theory_commands, arguments.result)(arguments)


def _new_folder(
    out: Location, run: str | None = None, overrides: Sequence[str] = ()
) -> ExportFolder:
    """A folder that is taken is refused now, and not after a download or a conversion."""
    if run and not is_remote(out):
        Inputs.of_models([run], overrides).refuse_replacing(Path(out))
    folder = ExportFolder(out)
    if folder.path.is_file() or any(folder.path.glob("*")):
        raise UserError(f"{folder.location} already exists. Choose a new folder for --out.")
    return folder


def _score_splits(
    model: TrainedModel,
    names: Sequence[str],
    as_json: bool,
    limit: int | None = None,
    hypotheses: Path | None = None,
    references: Sequence[Location] = (),
) -> None:
    """`hypotheses` is a file for the outputs of the first split."""
    if hosts.is_leader():
        print(f"scoring {_origin(model)}", file=sys.stderr)
    found = model.evaluate(names, limit, references)
    splits = {name: evaluation.scores for name, evaluation in found.items()}
    try:
        _print_scores({"updates": model.updates, "splits": splits}, model.task, as_json)
    finally:  # Either result is worth having without the other.
        if hypotheses and any("\n" in x for x in found[names[0]].outputs):
            raise UserError(
                f"an output has a line break, so {hypotheses} cannot hold one on each line. "
                "Use `sut predict --json`."
            )
        if hypotheses:
            write_output(hypotheses, "".join(f"{x}\n" for x in found[names[0]].outputs).encode())


def _score_hypotheses(arguments: Namespace) -> None:
    """This needs no model, so a config can stand in for a run."""
    folder = open_folder(arguments.run)
    if folder.marker.exists():
        task = open_task(folder, folder.read_config(arguments.overrides))
    else:
        task = make_task(load_config(arguments.run, arguments.overrides))
    (split,) = choose_splits(task, arguments.split)
    inputs, references, _ = task.held_out(split)
    outputs = read_aligned(arguments.hypotheses, references, split, "hypothesis")
    more = read_references(arguments.reference, references, split)
    scores = {"examples": len(outputs), "seen_in_training": task.seen_in_training(inputs)}
    scores |= task.score_against(outputs, [references, *more])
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
