"""What training asks of a task's data, so that `sut prepare` refuses what it would."""

from collections.abc import Mapping
from typing import Any, Literal

from sut.config import Config
from sut.data.batching import check_batch_size
from sut.data.examples import Examples
from sut.data.lengths import check_examples
from sut.errors import UserError, quote
from sut.system.printable import printable
from sut.tasks.interface import Task


def checked_examples(task: Task, config: Config, split: Literal["train", "valid"]) -> Examples:
    examples = task.examples(split)
    if not len(examples):
        raise UserError(f"the {split} split has no examples. Check the data settings.")
    check_examples(config.model, examples)
    return examples


def prepare_and_check(task: Task, config: Config) -> dict[str, Any]:
    report = task.prepare()
    check_batch_size(checked_examples(task, config, "train"), config.train)
    checked_examples(task, config, "valid")
    return report


def describe_data(report: Mapping[str, Any]) -> str:
    """What `Task.prepare` reported, in words."""
    if "tokens" in report:
        return (
            f"{report['tokens']:,} training tokens in {report['pairs']:,} blocks, of "
            f"{report['vocabulary']:,} kinds, at {printable(report['folder'])}"
        )
    if "dropped" not in report:
        return f"{report['pairs']:,} training pairs"
    reasons = ", ".join(f"{n:,} {why.replace('_', ' ')}" for why, n in report["dropped"].items())
    tables = "".join(f"read {printable(table)}\n" for table in report.get("tables", ()))
    labels = f"\n{len(x):,} labels: {quote(', '.join(x))}" if (x := report.get("labels")) else ""
    return (
        f"{tables}{report['kept']:,} of {report['pairs']:,} training pairs kept "
        f"(dropped: {reasons}), "
        f"in {report['vocabulary']:,} pieces, at {printable(report['folder'])}{labels}"
    )
