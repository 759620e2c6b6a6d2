"""Loading the tasks of EleutherAI's harness, and scoring a model on them."""

import os
import random
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval import evaluate
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager

from sut.errors import UserError, first_line, quote
from sut.inference.harness import HarnessModel
from sut.inference.trained import TrainedModel

_RESAMPLES = 1000  # For the standard error of a perplexity. The harness's 100,000 take minutes.


def load_tasks(names: Sequence[str], include_path: Path | None, shots: int | None) -> Any:
    """With their data, and seeded as the harness's own command seeds them."""
    manager = _manager_of(names, include_path)
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        with redirect_stdout(sys.stderr):
            loaded = manager.load(list(names))
    except Exception as error:  # It runs templates and readers, which can raise anything.
        raise UserError(
            f"the harness cannot load {', '.join(names)} ({first_line(error)}). Check the task's "
            "YAML file and its data. Relative paths start from the current folder."
        ) from error
    for name, task in loaded["tasks"].items():
        if task.config.unsafe_code:
            raise UserError(f"{name} would run the code that the model writes. Leave it out.")
        own = task.config.num_fewshot  # A task that says 0 cannot take any.
        task.set_config("num_fewshot", (own or 0) if shots is None or own == 0 else shots)
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    return loaded


def run_harness(model: TrainedModel, tasks: Any, limit: int | None) -> dict[str, Any]:
    back_end = HarnessModel(model)
    os.environ["DISABLE_MULTIPROC"] = "1"  # Its bootstrap would fork, which JAX's threads forbid.
    with redirect_stdout(sys.stderr):
        found = evaluate(
            back_end, tasks, limit=limit, bootstrap_iters=_RESAMPLES, log_samples=False
        )
    kept = {key: found[key] for key in ("results", "versions", "n-shot", "n-samples")}
    return kept | {"mean_depth": back_end.mean_depth}


def _manager_of(names: Sequence[str], include_path: Path | None) -> TaskManager:
    if include_path and not include_path.is_dir():
        raise UserError(
            f"--include-path {quote(str(include_path))} is no folder. Give the one that holds "
            "your tasks' YAML files."
        )
    manager = TaskManager(include_path=include_path, include_defaults=False)
    if not set(names) <= set(manager.all_subtasks):  # Listing the harness's own takes seconds.
        manager = TaskManager(include_path=include_path)
    for name in (name for name in names if name not in manager.all_tasks):
        near = "".join(f" Did you mean {x}?" for x in get_close_matches(name, manager.all_tasks, 1))
        raise UserError(
            f"the harness has no task {quote(name)}.{near} For your own, give --include-path."
        )
    return manager
