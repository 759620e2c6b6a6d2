"""The settings of the built-in parts, apart from them so that a config can be read without JAX."""

from string import ascii_lowercase
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from sut.config.section import Section


class CopyGateSettings(Section):
    bias: float = -3.0
    hidden: int | None = Field(None, gt=0, le=2**24)  # Unset, the model's width.


class RotarySettings(Section):
    base: float = Field(10_000.0, gt=1)


class LearnedStepsSettings(Section):
    size: int = Field(32, gt=0, le=2**16)


class UniformDepthSettings(Section):
    least: int = Field(1, gt=0, le=2**16)
    most: int | None = Field(None, gt=0, le=2**16)


class PoissonDepthSettings(Section):
    mean: float = Field(4.0, gt=0, le=2**16)
    sigma: float = Field(0.5, ge=0, le=4)


class PonderNetSettings(Section):
    prior: float = Field(0.2, gt=0, lt=1)  # The prior's chance of halting at each step.


class SiameseSettings(Section):
    hidden: int = Field(256, gt=0, le=2**24)


class CrossedPairsSettings(Section):
    weight: NonNegativeFloat = 3.0
    partners: int = Field(16, gt=0, le=1024)


class WeightsAndBiasesSettings(Section):
    project: str | None = None  # Unset, WANDB_PROJECT or else "sut".
    entity: str | None = None
    name: str | None = None
    mode: Literal["online", "offline"] | None = None  # Unset, W&B's own settings decide.


class LookupSettings(Section):
    functions: int = Field(9, gt=0, le=len(ascii_lowercase))
    valid_length: int | None = Field(None, le=1000)


class ScanSettings(Section):
    # Train on at most this many actions, and validate on the rest of `train.tsv`.
    cutoff: PositiveInt | None = None


# By kind and name.
BUILT_IN_SETTINGS: dict[tuple[str, str], type[Section]] = {
    ("gate", "copy-gate"): CopyGateSettings,
    ("position scheme", "rotary"): RotarySettings,
    ("step embedding", "learned"): LearnedStepsSettings,
    ("depth sampler", "uniform"): UniformDepthSettings,
    ("depth sampler", "poisson"): PoissonDepthSettings,
    ("halting rule", "ponder"): PonderNetSettings,
    ("pair encoder", "siamese"): SiameseSettings,
    ("extra loss", "crossed-pairs"): CrossedPairsSettings,
    ("tracker", "wandb"): WeightsAndBiasesSettings,
    ("task", "lookup"): LookupSettings,
    ("task", "scan"): ScanSettings,
}
