"""Run a grid of training runs, going on from where it stopped. See `docs/studies.md`."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.study.design import locate, read_design, trials
from benchmarks.study.running import run_study
from benchmarks.study.summary import grids, plot, table
from sut.cli import SIGNAL_STATUS
from sut.compile_cache import keep_compiled_programs
from sut.errors import DivergedError, StoppedError, UserError


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks study", description=__doc__)
    parser.add_argument("name", metavar="NAME", help="in benchmarks/studies, or a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every arm")
    parser.add_argument("--json", action="store_true", help="print the numbers as JSON")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for the results (default: beside the study)"
    )
    parser.add_argument(
        "--runs", type=Path, default="runs/studies", metavar="DIR", help="(default: runs/studies)"
    )
    arguments = parser.parse_intermixed_args(argv)
    try:
        _run(arguments)
    except (UserError, OSError) as error:
        parser.exit(2, f"benchmarks: error: {error}\n")
    except DivergedError as error:
        parser.exit(1, f"benchmarks: error: {error}\n")
    except StoppedError as error:
        parser.exit(SIGNAL_STATUS + error.signal, f"benchmarks: {error}\n")


def _run(arguments: argparse.Namespace) -> None:
    path = locate(arguments.name)
    design, out = read_design(path), arguments.out or path.parent
    wanted = trials(design, path.parent, arguments.overrides)
    out.mkdir(parents=True, exist_ok=True)
    keep_compiled_programs()
    rows = run_study(design, wanted, out / f"{path.stem}.json", arguments.runs)
    found = list(grids(design, rows))
    tables = "\n".join(map(table, found))
    (out / f"{path.stem}.md").write_text(tables, encoding="utf-8")
    plot(design, found, out / f"{path.stem}.png")
    print(json.dumps(rows) if arguments.json else tables)
    print(f"wrote {out / path.stem}.json, .md and .png", file=sys.stderr)
