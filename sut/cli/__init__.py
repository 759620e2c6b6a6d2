"""The `sut` command line. JAX is imported only once the arguments have been accepted."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from sut.allocator import keep_freed_memory
from sut.cli.arguments import parse
from sut.storage.markers import find_marker, not_a_model
from sut.system.exit_status import run_command
from sut.system.garbage import collect_garbage_rarely
from sut.system.platforms import ignore_idle_gpu_plugin


def main(argv: Sequence[str] | None = None, study_results: Path = Path("results")) -> int:
    """`study_results` is where one of our own studies is written, unless `--out` says."""
    return run_command("sut", partial(_run, argv, study_results))


def _run(argv: Sequence[str] | None, study_results: Path) -> None:
    arguments = parse(argv)
    arguments.usual_out = study_results
    ignore_idle_gpu_plugin()
    keep_freed_memory()
    collect_garbage_rarely()
    _load_plugins(arguments.plugin)
    if arguments.function in ("presets", "config"):
        from sut.cli import settings

        getattr(settings, arguments.function)(arguments)
        return
    # Hosts must first meet, so that a mistake on one of them stops them all.
    if not (getattr(arguments, "cluster", None) or getattr(arguments, "coordinator", None)):
        _check_settings(arguments)
    from sut.cli import commands

    with commands.runtime(arguments):
        getattr(commands, arguments.function)(arguments)


def _load_plugins(names: Sequence[str]) -> None:
    from sut.config.plugins import load_plugin  # Too slow for --help.

    for name in names:
        load_plugin(name)


def _check_settings(arguments: argparse.Namespace) -> None:
    """A slip in a name or a key need not wait seconds for JAX."""
    from sut.config.files import check_config, check_overrides  # Too slow for --help.

    if arguments.function == "doctor" and arguments.config is None:
        check_overrides(arguments.overrides)
    elif "config" in arguments:
        check_config(arguments.config, arguments.overrides)
    elif getattr(arguments, "hypotheses", None) and not find_marker(arguments.run):
        check_config(arguments.run, arguments.overrides)
    elif "run" in arguments:
        for run in [arguments.run, *getattr(arguments, "more_runs", [])]:
            if not find_marker(run):
                raise not_a_model(run)
        check_overrides(arguments.overrides)
