"""The benchmark times like for like. How fast anything is, is not tested here."""

import jax
import numpy as np

from benchmarks import experts
from benchmarks.timing import Case, time_cases


def test_the_sparse_layer_and_its_baseline_compute_the_same():
    cases = experts.cases(tokens=8, dtype="float32")
    ours, baseline = (
        jax.jit(cases[n].function)(*cases[n].arguments) for n in ("sparse", "ragged_dot")
    )
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(baseline), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3)


def test_each_case_gets_ordered_quartiles():
    times = time_cases({"sine": Case(jax.numpy.sin, (np.ones(9),))}, repeats=3)["sine"]
    assert 0 < times["q1_ms"] <= times["median_ms"] <= times["q3_ms"]
