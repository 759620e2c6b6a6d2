"""Telling which files a model had, without telling where they are."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from sut.config import Config, DataConfig
from sut.config.data import DATA_FILE_KEYS, DATA_FOLDER_KEYS
from sut.data.corpus import plain_or_gzipped
from sut.data.digests import digest
from sut.data.provenance import DataFile
from sut.errors import UserError


def identify_files(
    data: DataConfig, known: Mapping[Path, str] | None = None
) -> dict[str, list[DataFile]]:
    """By data key. If none of a key's files can be read, only its names are given."""
    found = {}
    for key in DATA_FILE_KEYS:
        if paths := getattr(data, key):
            alone = data.model_copy(update={x: None for x in DATA_FILE_KEYS if x != key})
            files = dict.fromkeys(
                _identified(x, known or {}) for x in data.part("task").data_files(alone)
            )
            names = paths.split(",") if key == "train" else [paths]
            found[key] = [x for x in files if x] or [
                DataFile(name=_name(x), sha256=None) for x in names
            ]
    return found


def without_paths(config: Config) -> Config:
    """Data is left unset, or a file of the same name elsewhere would be taken for it.

    A model needs neither its own vocabulary's file nor its origin, so those keep their names.
    """
    vocabulary, origin = config.data.vocabulary, config.train.init_from
    data = dict.fromkeys((*DATA_FILE_KEYS, *DATA_FOLDER_KEYS)) | {
        "vocabulary": vocabulary and _name(vocabulary)
    }
    if config.data.train:  # The data set that it stood in for must not come back.
        data["dataset"] = None
    return config.model_copy(
        update={
            "data": config.data.model_copy(update=data),
            "train": config.train.model_copy(update={"init_from": origin and _name(origin)}),
        }
    )


def _identified(name: str, known: Mapping[Path, str]) -> DataFile | None:
    try:
        path = plain_or_gzipped(name)
        return DataFile(name=path.name, sha256=known.get(path) or digest(path))
    except (OSError, UserError):
        return None


def _name(path: str) -> str:
    return PurePosixPath(path).name
