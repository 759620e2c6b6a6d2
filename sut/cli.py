"""The `sut` command line. JAX is imported only once the arguments have been accepted."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from sut import __version__
from sut.allocator import keep_freed_memory
from sut.defaults import FIGURE_FORMATS, REPORT_EXAMPLES, REPORT_LIMIT, THRESHOLDS
from sut.errors import DivergedError, StoppedError, UserError
from sut.theory.arguments import add_theory_commands

SIGNAL_STATUS = 128  # Shells report a signal as this plus its number.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parse(argv)
        keep_freed_memory()
        from sut import commands

        with commands.runtime(arguments):
            getattr(commands, arguments.function)(arguments)
    except UserError as error:
        return _report(f"error: {error}", 2)
    except DivergedError as error:
        return _report(f"error: {error}", 1)
    except StoppedError as error:
        return _report(str(error), SIGNAL_STATUS + error.signal)
    except KeyboardInterrupt:
        return _report("interrupted", SIGNAL_STATUS + signal.SIGINT)
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def _report(message: str, status: int) -> int:
    print(f"sut: {message}", file=sys.stderr)
    return status


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _build_parser()
    arguments, rest = parser.parse_known_args(argv)
    # argparse leaves behind the settings that follow an option.
    if unknown := [word for word in rest if word.startswith("-")]:
        parser.error(f"unknown option {unknown[0]!r}")
    if rest and arguments.function == "theory":
        parser.error(f"unexpected {rest[0]!r}")
    arguments.overrides = [*arguments.overrides, *rest]
    whereabouts = [getattr(arguments, name, None) for name in ("coordinator", "hosts", "host_id")]
    if whereabouts.count(None) not in (0, 3):
        parser.error("--coordinator, --hosts and --host-id go together")
    if None not in whereabouts and arguments.host_id >= arguments.hosts:
        parser.error(f"--host-id counts from 0, and must be below --hosts {arguments.hosts}")
    return arguments


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sut", description="Train and study the Sparse Universal Transformer.")
    parser.add_argument("--version", action="version", version=f"sut {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    subjects = {
        "config": "a preset, such as logic-quick or logic, or the path of a YAML file",
        "run": "a folder that `sut train` or `sut export` wrote, or logic-pretrained",
    }

    def add(
        name: str, function: str, subject: str, summary: str, *files: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(function=function)
        command.add_argument(subject, metavar=subject.upper(), help=subjects[subject])
        for file in files:
            command.add_argument(
                file, metavar=file.upper(), type=Path, help="a file, one to a line"
            )
        command.add_argument(
            "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="config settings"
        )
        command.add_argument("--json", action="store_true", help="print results as JSON")
        return command

    train = add(
        "train", "train", "config", "Train, or resume training, then print the test scores."
    )
    train.add_argument("--out", metavar="RUN", help="the run's folder (default: runs/CONFIG)")
    evaluate = add(
        "eval", "evaluate", "run", "Print each split's score, with depth, MACs and time."
    )
    _add_data_options(evaluate, "all")
    hypotheses = evaluate.add_mutually_exclusive_group()
    hypotheses.add_argument(
        "--write-hypotheses", type=Path, metavar="FILE", help="write the outputs for one --split"
    )
    hypotheses.add_argument(
        "--hypotheses",
        type=Path,
        metavar="FILE",
        help="score these outputs for one --split instead; RUN can then be a CONFIG",
    )
    for command in (train, evaluate):
        _add_cluster_options(command)
    predict = add(
        "predict", "predict", "run", "Answer each line of stdin. A logic input is lhs TAB rhs."
    )
    predict.add_argument("--depths", action="store_true", help="shade each token by its depth")
    _add_sweep_options(
        add("sweep", "sweep", "run", "Print quality, MACs and time across halting thresholds.")
    )
    _add_report_options(
        add("report", "report", "run", "Write a page of halting maps, trade-offs and experts.")
    )
    add("score", "score", "run", "Print the log-probability of each target.", "sources", "targets")
    export = add("export", "export", "run", "Write the weights, config and vocabulary alone.")
    export.add_argument("--out", required=True, metavar="DIR", help="a new folder")
    add("prepare", "prepare", "config", "Only read the data, train the vocabulary and tokenise.")
    info = add(
        "info", "info", "config", "Print parameters, MACs and memory, without data or weights."
    )
    for side in ("source", "target"):
        info.add_argument(
            f"--{side}-length",
            type=_count,
            default=10,
            metavar="N",
            help="in tokens (default: 10)",
        )
    hardware = info.add_mutually_exclusive_group()
    hardware.add_argument(
        "--devices", type=_count, metavar="N", help="compile the training step for N CPU devices"
    )
    hardware.add_argument(
        "--topology", metavar="TPU", help="or for a TPU slice, such as v5e-8 or v5p:2x4x4"
    )
    summary = "Run the companion results: sparse patterns, logarithmic depth and n-gram models."
    add_theory_commands(commands.add_parser("theory", help=summary, description=summary), _count)
    return parser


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
        "--out", type=Path, default="report.html", metavar="FILE", help="(default: report.html)"
    )
    command.add_argument(
        "--figures", type=Path, metavar="DIR", help="also write each figure, and numbers.json"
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


def _add_cluster_options(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("several hosts", "Start the command once on each.")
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
