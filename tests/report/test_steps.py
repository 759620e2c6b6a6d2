"""The figures of a grid, step by step."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import sut
from sut import report
from sut.report.steps import step_by_step
from tests.reports import export_untrained

SMALL = (
    "model.width=8 model.steps=3 model.dtype=float32 model.attention.heads=1 "
    "model.attention.head_dim=8 model.feed_forward.hidden=8 model.threshold=0.5 "
    "eval.batch_tokens=512"
)


@pytest.mark.slow
def test_each_stage_is_the_answer_of_a_model_with_that_many_steps(tmp_path, puzzles):
    paths = [f"data.path={puzzles}", f"data.cache={tmp_path / 'cache'}"]
    folder = export_untrained(tmp_path / "model", "sudoku", *SMALL.split(), *paths)
    model = sut.load(folder)
    split = model.read_splits(["hard"])["hard"]
    (trace,) = model.trace(split.inputs[:1])
    found = step_by_step(model, [split._replace(references=model.predict(split.inputs))], [trace])

    (grid,) = found["grids"]
    assert found["steps"] == [1, 2, 3]
    first = grid["steps"][0]
    assert first < grid["steps"][-1] == 3
    assert "".join(grid["answers"][0]) == model.generate(split.inputs[:1], steps=first)[0]
    assert "".join(grid["answers"][0]) != "".join(grid["answers"][-1]) == trace.output
    assert found["scores"]["hard"][0] < found["scores"]["hard"][-1] == 1

    ax = Figure().subplots()
    shaded = report.plot_grid(ax, {"by_steps": found}, stage=0).get_array()
    is_blank = np.array(list(split.inputs[0])) == "."
    has_halted = trace.first_stack.depths <= first
    np.testing.assert_array_equal(~shaded.mask.ravel(), is_blank & has_halted)
    assert len(ax.texts) == 81
