"""What a task's class says of the config, before any task is made."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

from sut.config import Config, DataConfig
from sut.config.registry import Part
from sut.data.shards import shards
from sut.system.files import is_remote


class DataKeys(Part):
    """The side of a task that configs are checked against."""

    layouts: ClassVar[Sequence[str]] = ("encoder-decoder", "decoder", "classifier", "tagger")
    data_keys: ClassVar[Sequence[str]] = ()  # The shared `data` keys that the task reads.
    # Keys that the schema lets change on a trained model, but this task's weights depend on.
    settled_keys: ClassVar[Sequence[str]] = ()
    free_settings: ClassVar[Sequence[str]] = ()  # The task's own `Settings` that a run may change.
    split_names: ClassVar[Sequence[str]] = ()  # The values that `data.split` can take.
    has_separator: ClassVar[bool] = False  # Whether inputs have two parts, with a token between.
    has_hints: ClassVar[bool] = False  # Whether `loss.hint_weight` adds a loss.

    @classmethod
    def check(cls, config: Config) -> None:
        data, keys = config.data, ["max_length", *cls.data_keys]
        for key, field in DataConfig.model_fields.items():
            if key not in ("task", *keys) and (value := getattr(data, key)) != field.default:
                own = [f"{data.task}.{name}" for name in cls.Settings.model_fields]
                raise ValueError(
                    f"data.{key}={value} means nothing to {data.task}. "
                    f"Its data keys are: {', '.join(keys + own)}"
                )
        if cls.split_names and data.split not in (None, *cls.split_names):
            raise ValueError(
                f"data.split={data.split} is not a split of {data.task}. "
                f"Choose from {', '.join(cls.split_names)}"
            )
        if config.model.layout not in cls.layouts:
            raise ValueError(
                f"model.layout={config.model.layout} cannot do {data.task}. "
                f"Use {' or '.join(cls.layouts)}"
            )
        if config.model.segment_embedding and not cls.has_separator:
            raise ValueError(
                f"model.segment_embedding=true needs inputs in two parts, which {data.task} does "
                "not have. Set it to false"
            )
        if config.loss.hint_weight and not cls.has_hints:
            raise ValueError(f"loss.hint_weight needs hints, and {data.task} has none. Set it to 0")

    @classmethod
    def data_files(cls, data: DataConfig) -> Iterator[str]:
        """The files of every split, which no output may replace."""
        named = [*(data.train or "").split(","), data.valid, data.test, data.path]
        for name in named:
            if name and name != data.path and not is_remote(name) and (files := shards(name)):
                yield from map(str, files)
            elif name and not Path(name).is_dir():
                yield name
