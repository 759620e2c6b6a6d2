"""The settings of the built-in parts. They are here so that a config can be read without JAX."""

from string import ascii_lowercase
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from sut.config.section import Section, option


class CopyGateSettings(Section):
    bias: float = option(-3.0, "The gate's initial logit.")
    hidden: PositiveInt | None = option(None, "Unset, `model.width`.", le=2**24)


class RotarySettings(Section):
    base: float = option(10_000.0, gt=1)


class GridSettings(Section):
    shape: tuple[PositiveInt, ...] = option(
        (9, 9), "The size of each axis. Tokens fill the last first.", min_length=1
    )


class LearnedStepsSettings(Section):
    size: PositiveInt = option(32, "Step embeddings. Later steps share the last.", le=2**16)


class UniformDepthSettings(Section):
    least: PositiveInt = option(1, "Minimum steps.", le=2**16)
    most: PositiveInt | None = option(None, "Maximum steps. Unset, `model.steps`.", le=2**16)


class PoissonDepthSettings(Section):
    mean: float = option(4.0, "Mean steps after the first.", gt=0, le=2**16)
    sigma: float = option(0.5, "Standard deviation of the log rate.", ge=0, le=4)


class PonderNetSettings(Section):
    prior: float = option(0.2, "The prior's halting probability per step.", gt=0, lt=1)


class SiameseSettings(Section):
    hidden: PositiveInt = option(256, "Units of the layer that joins them.", le=2**24)


class CrossedPairsSettings(Section):
    weight: NonNegativeFloat = option(3.0)
    partners: PositiveInt = option(16, "New pairs per formula.", le=1024)


class CorrectnessSettings(Section):
    weight: NonNegativeFloat = option(0.5)


class WeightsAndBiasesSettings(Section):
    project: str | None = option(None, "Unset, `WANDB_PROJECT` or `sut`.")
    entity: str | None = option(None)
    name: str | None = option(None)
    mode: Literal["online", "offline"] | None = option(None, "Unset, W&B decides.")


class LookupSettings(Section):
    functions: PositiveInt = option(9, "At most 26.", le=len(ascii_lowercase))
    valid_length: int | None = option(
        None, "Validate on sizes past `data.length`, up to this.", le=1000
    )


class CfqSettings(Section):
    commas: bool = option(True, "Whether the model writes commas in the lists of a grouped query.")


class ScanSettings(Section):
    cutoff: PositiveInt | None = option(
        None, "Train on at most this many actions, and validate on the rest."
    )


class SudokuSettings(Section):
    extra_givens: NonNegativeInt = option(
        0, "In training, each puzzle has up to this many blanks filled in.", le=81
    )


# By kind and name.
BUILT_IN_SETTINGS: dict[tuple[str, str], type[Section]] = {
    ("gate", "copy-gate"): CopyGateSettings,
    ("position scheme", "rotary"): RotarySettings,
    ("position scheme", "grid"): GridSettings,
    ("step embedding", "learned"): LearnedStepsSettings,
    ("depth sampler", "uniform"): UniformDepthSettings,
    ("depth sampler", "poisson"): PoissonDepthSettings,
    ("halting rule", "ponder"): PonderNetSettings,
    ("pair encoder", "siamese"): SiameseSettings,
    ("extra loss", "crossed-pairs"): CrossedPairsSettings,
    ("extra loss", "correctness"): CorrectnessSettings,
    ("tracker", "wandb"): WeightsAndBiasesSettings,
    ("task", "cfq"): CfqSettings,
    ("task", "lookup"): LookupSettings,
    ("task", "scan"): ScanSettings,
    ("task", "sudoku"): SudokuSettings,
}
