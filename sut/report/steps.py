"""For a tagger of grids: how its answers and its scores grow with the steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sut.inference.by_steps import CutShort
from sut.inference.splits import Split
from sut.inference.tracing import Trace
from sut.inference.trained import TrainedModel

_STAGES = (0.25, 0.5, 0.75, 1.0)  # A grid is drawn at these shares of the steps that it took.


def step_by_step(
    model: TrainedModel, splits: Sequence[Split], drawn: Sequence[Trace]
) -> dict[str, Any] | None:
    """None unless the task has a board, and the model a loop."""
    config, task, board = model.config.model, model.task, model.task.describe().board
    if not (board and config.tied and config.layout == "tagger"):
        return None
    cut_short = CutShort(model)
    rungs = (n << power for power in range(config.steps.bit_length()) for n in (1, 3))
    ladder = sorted({min(n, config.steps) for n in rungs} | {config.steps})

    def score(split: Split, steps: int) -> float:
        outputs = list(map(task.decode, cut_short(split.ids, steps)))
        return task.score(outputs, split.references)[task.metric]

    def stages(trace: Trace) -> dict[str, Any]:
        stack, ids = trace.first_stack, model.encode([trace.input])
        givens = [None if token == board.blank else token for token in stack.tokens]
        steps = np.unique(np.ceil(np.multiply(_STAGES, stack.depths.max()))).astype(int).tolist()
        return {
            "givens": givens,
            "depths": stack.depths.tolist(),
            "steps": steps,
            "answers": [[task.decode([x]) for x in cut_short(ids, n)[0]] for n in steps],
        }

    return {
        "steps": ladder,
        "scores": {split.name: [score(split, steps) for steps in ladder] for split in splits},
        "columns": board.columns,
        "box": board.box,
        "grids": list(map(stages, drawn)),
    }
