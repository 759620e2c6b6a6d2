"""`sut study`: run a grid of training runs, going on from where it stopped."""

import json
import sys
from argparse import Namespace

from sut.errors import UserError, quote
from sut.storage.inputs import Inputs, data_files
from sut.study.design import STUDIES, locate, read_design, trials
from sut.study.runner import run_study
from sut.study.summary import grids, is_known, plot, table
from sut.study.workers import Workers
from sut.system.files import check_writable, write_output
from sut.system.printable import printable
from sut.tasks import choose_splits, make_task


def study(arguments: Namespace) -> None:
    path = locate(arguments.study)
    design = read_design(path)
    out = arguments.out or (arguments.usual_out if path.parent == STUDIES else path.parent)
    wanted = trials(design, path.parent, arguments.overrides)
    numbers, page, picture = (out / f"{path.stem}.{suffix}" for suffix in ("json", "md", "png"))
    data = {config.data for trial in wanted for config in (trial.config, trial.tested)}
    read = [
        path,
        path.parent / design.config,
        *(file for each in data for file in data_files(each)),
    ]
    for output in (numbers, page, picture):
        Inputs(read).refuse_replacing(output)
        check_writable(output)
    for trial in wanted:  # A mistake must show now, and not after hours of training.
        task = make_task(trial.tested)
        choose_splits(task, design.splits)
        for measure in (x for x in design.measures if not is_known(x, task)):
            raise UserError(
                f"{path}: measures: {quote(measure)} is not known. See docs/training.md."
            )
    rows = run_study(
        design, wanted, numbers, arguments.runs, Workers(arguments.jobs, arguments.plugin)
    )
    found = list(grids(design, rows))
    tables = "\n".join(map(table, found))
    write_output(page, tables.encode())
    write_output(picture, plot(design, found))
    print(json.dumps(rows, default=str) if arguments.json else tables)
    print(printable(f"wrote {out / path.stem}.json, .md and .png"), file=sys.stderr)
