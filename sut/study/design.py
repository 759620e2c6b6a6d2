"""What a study's file says, and the runs that it comes to."""

import hashlib
import json
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import Field, PositiveInt, ValidationError, model_validator

from sut.config import Config, Section
from sut.config.data import DATA_FILE_KEYS
from sut.config.files import flatten, load_config
from sut.config.limits import Seed
from sut.config.yaml_nodes import as_text, read_yaml
from sut.errors import UserError, quote
from sut.storage.migrations.config_keys import original_key
from sut.study.contents import content_hashes
from sut.system.files import local_path

_PACKAGE = Path(__file__).parents[1]
# A wheel holds them inside the package, and a checkout beside their results.
STUDIES = next(
    x for x in (_PACKAGE / "studies", _PACKAGE.parent / "benchmarks/studies") if x.is_dir()
)
# Where data lies differs between machines, so a trial is known by what the files hold.
PLACES = tuple(f"data.{key}" for key in (*DATA_FILE_KEYS, "cache"))
TrainingMeasure = Literal["parameters", "training_minutes", "training_macs", "busiest_expert"]


class Design(Section):
    """Settings are `KEY=VALUE` words, with spaces between them."""

    title: str
    config: str
    settings: str = ""
    needs: list[str] = Field([])  # Keys that the command line must give.
    seeds: list[Seed] = Field([0], min_length=1)
    arms: dict[str, str] = Field(min_length=1)  # Settings for training.
    levels: dict[str, str] = Field({"": ""}, min_length=1)  # More of them: each arm takes each.
    tests: dict[str, str] = Field({})  # By arm, settings for scoring its trained model.
    splits: list[str] = Field(["valid"], min_length=1)
    limit: PositiveInt | None = None
    measures: list[str] = Field(["accuracy"], min_length=1)
    across: Literal["arms", "columns"] = "arms"  # What the plot's horizontal axis holds.

    @model_validator(mode="after")
    def _fits_a_table(self) -> Self:
        if len(self.levels) > 1 and len(self.splits) > 1:
            raise ValueError("a table's columns are its levels or its splits. Give one split")
        for name in self.tests.keys() - self.arms.keys():
            raise ValueError(f"{quote(name)} is under tests, but is no arm")
        return self


class Trial(NamedTuple):
    arm: str
    level: str
    config: Config
    tested: Config  # With the arm's settings for scoring.
    places: dict[str, str]  # The data that the arm or the level names, as written there.
    contents: list[str]  # Hashes of all that `config` reads.
    tested_contents: list[str]

    @property
    def changes(self) -> dict[str, object]:
        """Against the defaults, so that a new key with its default leaves a trial the same."""
        usual = flatten(Config())
        return {
            key: self.places.get(key, "given") if key in PLACES else value
            for key, value in flatten(self.config).items()
            if key not in usual or value != usual[key]
        }

    @property
    def identity(self) -> str:
        """Trials that train alike share one run, even between studies."""
        contents = {"contents": self.contents} if self.contents else {}
        changes = {original_key(key): value for key, value in self.changes.items()}
        return f"{self.config.data.task}-{short_hash(changes | contents)}"


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:10]


def locate(name: str) -> Path:
    known = sorted(path.stem for path in STUDIES.glob("*.yaml"))
    if name in known:
        return STUDIES / f"{name}.yaml"
    if not local_path(name).is_file():
        raise UserError(
            f"{quote(name)} is neither a study nor a file. "
            f"Give the path of a YAML file, or one of: {', '.join(known)}."
        )
    return local_path(name)


def read_design(path: Path) -> Design:
    root = read_yaml(path).root
    try:
        # Every value is read as text, so that an arm can be called `4` or `no`.
        return Design.model_validate(root and as_text(root))
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"])) or "the file"
        raise UserError(f"{path}: {key}: {fault['msg']}. See docs/training.md.") from error


def _beside(folder: Path, word: str) -> str:
    """Data that is not in the current folder may lie beside the study."""
    key, _, name = word.partition("=")
    is_beside = key in PLACES and not Path(name).exists() and (folder / name).exists()
    return f"{key}={folder / name}" if is_beside else word


def trials(design: Design, folder: Path, overrides: Sequence[str]) -> list[Trial]:
    """Seed by seed, so that a study cut short has every arm. `folder` holds the study's file."""
    for key in design.needs:
        if not any(word.startswith(f"{key}=") for word in overrides):
            raise UserError(f"this study needs {key}. Add {key}=... to the command.")
    base = folder / design.config if (folder / design.config).is_file() else design.config
    found = []
    for seed, (level, more), (arm, own) in product(
        design.seeds, design.levels.items(), design.arms.items()
    ):
        words = f"{design.settings} {own} {more}".split()
        settings = [*(_beside(folder, word) for word in words), *overrides]
        if any(word.startswith("train.seed=") for word in settings):
            raise UserError("a study sets train.seed itself. List the seeds in its `seeds`.")
        settings.append(f"train.seed={seed}")
        tested = load_config(base, [*settings, *design.tests.get(arm, "").split()])
        places = {k: v for k, _, v in (word.partition("=") for word in f"{own} {more}".split())}
        config = load_config(base, settings)
        contents = map(content_hashes, (config, tested))
        found.append(Trial(arm, level, config, tested, places, *contents))
    return found
