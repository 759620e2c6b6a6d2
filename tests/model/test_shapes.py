import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_arrays_have_the_shapes_that_their_annotations_give():
    command = [sys.executable, "-m", "tests.shapes"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
