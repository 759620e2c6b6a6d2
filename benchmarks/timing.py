"""Timing several programs side by side."""

import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

SHORTEST_SAMPLE_SECONDS = 0.02
MIN_ROUNDS = 3
Times = dict[str, dict[str, float]]


class Case(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    # As in training, the first argument is donated, and the first result takes its place.
    carries: bool = False


class Compiled(NamedTuple):
    program: jax.stages.Compiled
    seconds: float


class Timer:
    """Compiles each function once for each shape of its arguments."""

    def __init__(self, repeats: int) -> None:
        self.repeats, self.fewest = repeats, min(repeats, MIN_ROUNDS)
        self.times: Times = {}  # Of every case so far.
        self._samples: dict[str, list[float]] = {}
        self._programs: dict[Any, Compiled] = {}

    def compiled(self, case: Case) -> Compiled:
        leaves, structure = jax.tree.flatten(case.arguments)
        key = (case.function, structure, tuple(map(jax.typeof, leaves)))
        if key not in self._programs:
            start = time.perf_counter()
            function = jax.jit(case.function, donate_argnums=0 if case.carries else ())
            program = function.lower(*case.arguments).compile()
            self._programs[key] = Compiled(program, time.perf_counter() - start)
        return self._programs[key]

    def call(self, case: Case) -> Any:
        first, *rest = case.arguments
        first = jax.tree.map(jnp.copy, first) if case.carries else first
        return self.compiled(case).program(first, *rest)

    def seconds(self, case: Case, calls: int) -> float:
        """Of each of so many calls in a row."""
        program, (first, *rest) = self.compiled(case).program, case.arguments
        if case.carries:  # A GPU records its graph of kernels anew for the arrays of a new run.
            first = jax.block_until_ready(program(self.call(case)[0], *rest))[0]
        start = time.perf_counter()
        for _ in range(calls):
            result = program(first, *rest)
            first = result[0] if case.carries else first
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    def trial(self, case: Case) -> float:
        """The seconds of a call, after a first one if setting up could have been much of that."""
        seconds = self.seconds(case, 1)
        return seconds if seconds > 2 else self.seconds(case, 1)

    def compare(self, cases: Mapping[str, Case], seconds: float) -> None:
        """Each round runs every case once, so that a busy machine slows them all alike."""
        print(f"timing {', '.join(cases)}", file=sys.stderr)
        runs = {}
        for name, case in cases.items():
            # Short programs run in bursts, to time them and not the wait for them.
            calls = max(1, int(SHORTEST_SAMPLE_SECONDS / self.trial(case)))
            runs[name] = (case, calls)
        self.record(lambda: {name: self.seconds(*run) for name, run in runs.items()}, seconds)
        for name, case in cases.items():
            program, compile_seconds = self.compiled(case)
            memory = peak_bytes(program) / 1e6
            self.times[name] |= {"compile_seconds": compile_seconds, "peak_memory_mb": memory}

    def record(self, one_round: Callable[[], dict[str, float]], seconds: float) -> None:
        """`repeats` rounds, or fewer, down to three, if they take over `seconds`."""
        rounds: list[dict[str, float]] = []
        deadline = time.perf_counter() + seconds
        while len(rounds) < (self.repeats if time.perf_counter() < deadline else self.fewest):
            rounds.append(one_round())
        for name in rounds[0]:
            self._samples[name] = samples = [found[name] for found in rounds]
            q1, median, q3 = (1e3 * np.percentile(samples, [25, 50, 75])).tolist()
            self.times[name] = {
                "median_ms": median,
                "q1_ms": q1,
                "q3_ms": q3,
                "rounds": len(rounds),
            }

    def ratio(self, name: str, other: str) -> float:
        """Of two cases' times: the median of their ratio in each round."""
        return float(np.median(np.divide(self._samples[name], self._samples[other])))


def peak_bytes(program: jax.stages.Compiled) -> int:
    """The compiler's own plan: arguments, results and scratch space."""
    usage: Any = program.memory_analysis()
    results = usage.output_size_in_bytes - usage.alias_size_in_bytes
    return usage.argument_size_in_bytes + results + usage.temp_size_in_bytes
