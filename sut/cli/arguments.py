"""The arguments of each command."""

import argparse
import os
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

from sut import __version__
from sut.cli.theory_arguments import add_theory_commands
from sut.defaults import FIGURE_FORMATS, REPORT_EXAMPLES, REPORT_LIMIT, SHIPPED_MODELS, THRESHOLDS
from sut.errors import UserError
from sut.system.files import local_path, location


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    arguments, rest = parser.parse_known_args(argv)
    # argparse leaves behind the settings that follow an option.
    if unknown := [word for word in rest if word.startswith("-")]:
        parser.error(f"unknown option {unknown[0]!r}")
    if rest and arguments.function in ("theory", "presets", "import_model"):
        parser.error(f"unexpected {rest[0]!r}")
    arguments.overrides = [*arguments.overrides, *rest]
    if arguments.function == "predict" and any("=" not in word for word in arguments.overrides):
        parser.error("predict reads its inputs from stdin, as in: echo INPUT | sut predict RUN")
    if arguments.function == "doctor" and "=" in (arguments.config or ""):
        arguments.config, arguments.overrides = None, [arguments.config, *arguments.overrides]
    if arguments.function in (
        "report",
        "compare",
    ):  # The folders of a grid search have names like lr=0.1.
        words = arguments.overrides
        arguments.more_runs = [word for word in words if "=" not in word or os.path.isdir(word)]  # noqa: PTH112
        arguments.overrides = [word for word in words if word not in arguments.more_runs]
    whereabouts = [getattr(arguments, name, None) for name in ("coordinator", "hosts", "host_id")]
    if whereabouts.count(None) not in (0, 3):
        parser.error("--coordinator, --hosts and --host-id go together")
    if None not in whereabouts and arguments.host_id >= arguments.hosts:
        parser.error(f"--host-id counts from 0, and must be below --hosts {arguments.hosts}")
    return arguments


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sut", description="Train and study the Sparse Universal Transformer.")
    parser.add_argument("--version", action="version", version=f"sut {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    subjects = {
        "config": "a preset, such as logic-quick or logic, or the path of a YAML file",
        "run": f"a folder that `sut train` or `sut export` wrote, or {' or '.join(SHIPPED_MODELS)}",
        "study": "the name of one of ours, such as logic-models, or the path of a YAML file",
    }

    def add(
        name: str, function: str, subject: str, summary: str, *files: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(function=function)
        optional = "?" if name == "doctor" else None
        command.add_argument(
            subject, nargs=optional, metavar=subject.upper(), help=subjects[subject]
        )
        for file in files:
            command.add_argument(
                file, metavar=file.upper(), type=local_path, help="a file, one to a line"
            )
        command.add_argument(
            "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="config settings"
        )
        _add_shared_options(command)
        return command

    train = add(
        "train", "train", "config", "Train, or resume training, then print the test scores."
    )
    train.add_argument(
        "--out", type=location, metavar="RUN", help="the run's folder (default: runs/CONFIG)"
    )
    evaluate = add(
        "eval", "evaluate", "run", "Print each split's score, with depth, MACs and time."
    )
    _add_data_options(evaluate, "all")
    _add_references(evaluate)
    hypotheses = evaluate.add_mutually_exclusive_group()
    hypotheses.add_argument(
        "--write-hypotheses",
        type=local_path,
        metavar="FILE",
        help="write the outputs for one --split",
    )
    hypotheses.add_argument(
        "--hypotheses",
        type=local_path,
        metavar="FILE",
        help="score these outputs for one --split instead; RUN can then be a CONFIG",
    )
    for command in (train, evaluate):
        _add_cluster_options(command)
    predict = add(
        "predict", "predict", "run", "Answer each line of stdin. A logic input is lhs TAB rhs."
    )
    predict.add_argument("--depths", action="store_true", help="shade each token by its depth")
    predict.add_argument("--stream", action="store_true", help="print each answer as it is made")
    _add_sweep_options(
        add("sweep", "sweep", "run", "Print quality, MACs and time across halting thresholds.")
    )
    _add_report_options(
        add("report", "report", "run", "Write a page of halting maps, trade-offs and experts.")
    )
    compare = add(
        "compare", "compare", "run", "Print several runs' scores, costs and differing settings."
    )
    compare.epilog = "Name them all: sut compare RUN RUN... Each is tested against the first."
    _add_data_options(compare, "valid")
    _add_references(compare)
    _add_study_options(
        add("study", "study", "study", "Train and score a grid of configs and seeds.")
    )
    add("score", "score", "run", "Print the log-probability of each target.", "sources", "targets")
    export = add("export", "export", "run", "Write the weights, config and vocabulary alone.")
    export.add_argument(
        "--format",
        choices=("sut", "transformers"),
        default="sut",
        help="transformers writes a dense model as a Llama, with any loop unrolled (default: sut)",
    )
    summary = "Write a Llama or a Mistral, with its tokenizer, as an export."
    imported = commands.add_parser("import", help=summary, description=summary)
    imported.set_defaults(function="import_model", overrides=[])
    imported.add_argument(
        "model", metavar="MODEL", help="a folder of safetensors, or a name on the Hugging Face Hub"
    )
    _add_shared_options(imported)
    fold = add("fold", "fold", "run", "Tie an untied model's layers into a loop, with adapters.")
    _add_fold_options(fold)
    for command in (export, imported, fold):
        command.add_argument(
            "--out", required=True, type=location, metavar="DIR", help="a new folder"
        )
    _add_harness_options(
        add("lm-eval", "lm_eval", "run", "Score a language model with EleutherAI's harness.")
    )
    add("prepare", "prepare", "config", "Only read the data, train the vocabulary and tokenise.")
    info = add(
        "info", "info", "config", "Print parameters, MACs and memory, without data or weights."
    )
    for side in ("source", "target"):
        info.add_argument(
            f"--{side}-length",
            type=_count,
            metavar="N",
            help="in tokens (default: 10, or one block of running text)",
        )
    hardware = info.add_mutually_exclusive_group()
    hardware.add_argument(
        "--devices", type=_count, metavar="N", help="compile the training step for N CPU devices"
    )
    hardware.add_argument(
        "--topology",
        metavar="NAME",
        help="or for GPUs or TPUs: a100, l40s, h100, h200, b200, h100-8, v5e-8, v5p:2x4x4",
    )
    add("config", "config", "config", "Print the config, with every key.")
    presets = commands.add_parser("presets", help="List the presets.")
    presets.set_defaults(function="presets", overrides=[])
    _add_shared_options(presets)
    add("doctor", "doctor", "config", "Check this device's kernels against the reference.")
    summary = "Run the companion results: sparse patterns, logarithmic depth and n-gram models."
    add_theory_commands(
        commands.add_parser("theory", help=summary, description=summary), _count, _add_plugin_option
    )
    return parser


def _add_shared_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print results as JSON")
    _add_plugin_option(command)


def _add_plugin_option(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="MODULE_OR_FILE",
        help="import this first, for the parts that it registers; can be repeated",
    )


def _add_data_options(
    command: argparse.ArgumentParser, splits: str, limit: int | None = None
) -> None:
    command.add_argument(
        "--split",
        action="append",
        default=[],
        metavar="NAME",
        help=f"use this split; can be repeated (default: {splits})",
    )
    command.add_argument(
        "--limit",
        type=_count,
        default=limit,
        metavar="N",
        help=f"take at most N evenly spaced examples of each split (default: {limit or 'all'})",
    )


def _add_references(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--reference",
        action="append",
        default=[],
        type=location,
        metavar="FILE",
        help="for one --split, a further right answer on each line; can be repeated",
    )


def _add_study_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--out",
        type=local_path,
        metavar="DIR",
        help="for the results (default: beside your file, or `results`)",
    )
    command.add_argument(
        "--runs",
        type=local_path,
        default="runs/studies",
        metavar="DIR",
        help="(default: runs/studies)",
    )
    command.add_argument(
        "--jobs",
        type=_count,
        default=1,
        metavar="N",
        help="train this many at once, sharing out the cores and GPUs (default: 1)",
    )


def _add_thresholds(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--thresholds",
        type=_numbers,
        default=THRESHOLDS,
        metavar="A,B,...",
        help="1 is always added (default: 0.1 to 0.9 in tenths, 0.99, 0.999)",
    )


def _add_sweep_options(command: argparse.ArgumentParser) -> None:
    _add_data_options(command, "valid")
    _add_thresholds(command)
    goal = command.add_argument_group(
        "choosing a threshold", "The choice is made on valid. Each --split is then run at it."
    ).add_mutually_exclusive_group()
    goal.add_argument(
        "--max-loss",
        type=float,
        metavar="POINTS",
        help="the cheapest that loses at most this much accuracy (in percent) or BLEU",
    )
    goal.add_argument(
        "--budget",
        type=float,
        metavar="SHARE",
        help="the best that needs at most this share of the MACs of threshold 1, such as 0.6",
    )


def _add_report_options(command: argparse.ArgumentParser) -> None:
    command.epilog = "To compare several runs, name them all: sut report RUN RUN..."
    command.add_argument(
        "--out",
        type=local_path,
        default="report.html",
        metavar="FILE",
        help="(default: report.html)",
    )
    command.add_argument(
        "--figures", type=local_path, metavar="DIR", help="also write each figure, and numbers.json"
    )
    command.add_argument(
        "--format",
        action="append",
        choices=FIGURE_FORMATS,
        help="of --figures; can be repeated (default: pdf)",
    )
    command.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="TEXT",
        help="also map this input of your own; can be repeated",
    )
    command.add_argument(
        "--examples",
        type=_count,
        default=REPORT_EXAMPLES,
        metavar="N",
        help=f"the most that the page lets you browse (default: {REPORT_EXAMPLES})",
    )
    _add_data_options(command, "all; the first gives the trade-off", REPORT_LIMIT)
    _add_thresholds(command)


def _add_fold_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--blocks",
        required=True,
        type=_count,
        metavar="N",
        help="shared blocks in the loop; N must divide the number of layers",
    )
    command.add_argument(
        "--rank",
        required=True,
        type=_rank,
        metavar="R",
        help="of each step's adapters; `full` is exact, and 0 leaves them out",
    )


def _add_harness_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--tasks", required=True, type=_names, metavar="A,B,...", help="tasks or groups of them"
    )
    command.add_argument(
        "--include-path", type=local_path, metavar="DIR", help="a folder of your own task files"
    )
    command.add_argument(
        "--limit", type=_count, metavar="N", help="take the first N examples of each task"
    )
    command.add_argument(
        "--num-fewshot",
        type=partial(_count, least=0),
        metavar="N",
        help="solved examples before each (default: the task's)",
    )


def _add_cluster_options(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group(
        "several hosts",
        "Start the command once on each host, and it takes all of that host's devices. With "
        "Slurm, that is `srun --ntasks-per-node=1`, and several tasks share out a node's GPUs. "
        "A TPU slice of several hosts needs --cluster tpu.",
    )
    find = group.add_mutually_exclusive_group()
    find.add_argument("--cluster", choices=("slurm", "tpu"), help="ask this for the other hosts")
    find.add_argument("--coordinator", type=_address, metavar="HOST:PORT", help="on host 0")
    group.add_argument("--hosts", type=_count, metavar="N", help="with --coordinator")
    group.add_argument(
        "--host-id", type=partial(_count, least=0), metavar="I", help="with --coordinator, from 0"
    )
    group.add_argument(
        "--host-timeout",
        type=_count,
        default=60,
        metavar="SECONDS",
        help="give up a host that is silent for this long (default: 60)",
    )


def _count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or not least <= int(text) <= 100_000:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to 100000")
    return int(text)


def _rank(text: str) -> int | None:
    if text != "full" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor `full`")
    return None if text == "full" else int(text)


def _names(text: str) -> list[str]:
    if not (names := [name.strip() for name in text.split(",") if name.strip()]):
        raise argparse.ArgumentTypeError(f"{text!r} is not names, as in piqa,arc_easy")
    return list(dict.fromkeys(names))


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not numbers, as in 0.5,0.9") from None


def _address(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, as in node0:8476")
    return text
