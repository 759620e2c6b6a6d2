"""The version ranges. `.ci/lowest` runs the tests at their lower ends."""

import itertools
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
LOCKED = [line for line in (ROOT / "requirements.lock").read_text().splitlines() if line[0] != "#"]
# For each JAX, the releases of Flax that could be imported with it when tried.
NEWER_FLAX = ["0.12.10", "0.12.11", "0.12.12"]
WORKING = {
    "0.10.2": ["0.12.8"],
    "0.11.1": ["0.12.9", *NEWER_FLAX],
    "0.11.2": NEWER_FLAX,
    "0.12.0": NEWER_FLAX,
    "0.12.1": NEWER_FLAX,
    "0.12.2": [],
}
PYTHONS = pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])


def ranges(lines, python):
    environment = {"python_version": python, "python_full_version": f"{python}.0"}
    requirements = map(Requirement, lines)
    return {
        r.name: r.specifier for r in requirements if not r.marker or r.marker.evaluate(environment)
    }


@PYTHONS
def test_every_allowed_flax_works_with_every_allowed_jax(python):
    allowed = ranges(DEPENDENCIES, python)
    jaxes = list(allowed["jax"].filter(WORKING))
    assert ("0.10.2" if python == "3.11" else "0.11.2") in jaxes
    flaxes = allowed["flax"].filter(["0.12.7", "0.12.8", "0.12.9", *NEWER_FLAX])
    for jax, flax in itertools.product(jaxes, flaxes):
        assert flax in WORKING[jax], (jax, flax)


@PYTHONS
def test_the_lock_is_within_the_ranges(python):
    locked = ranges(LOCKED, python)
    for name, allowed in ranges(DEPENDENCIES, python).items():
        (pin,) = locked[name]
        assert pin.version in allowed, name
