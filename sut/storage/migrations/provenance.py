"""The provenance of a model that was stored without one, as 4830d77 and 93aace8 stored them.

They held rows out by position, took a table's first two columns unless others were named, and
made each run of white space in a cell one space. Their training inputs are found again in the
files, if those can be shown to be unchanged.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import cast

from sut.config import Config, DataConfig
from sut.data.cache import cache_root
from sut.data.corpus import find_files
from sut.data.digests import digest
from sut.data.documents import as_lines, read_documents
from sut.data.passages import Passages
from sut.data.provenance import NOTES_FILE, Keys, Layout, Notes, Provenance, checksum, text_keys
from sut.data.table_files import has_records
from sut.errors import UserError
from sut.storage.export_folder import ExportFolder
from sut.storage.folder import ModelFolder
from sut.storage.models import open_folder
from sut.system.text import composed, read_lines
from sut.tasks import Task, make_task
from sut.tasks.logic.task import VALIDATE_ONE_IN, LogicTask
from sut.tasks.seq2seq import Seq2SeqTask
from sut.tasks.text_task import TextTask

_OLD = Provenance(
    Notes(
        layout=Layout(by_position=True),
        keeps_spacing=False,
        has_all_keys=False,
        takes_raw_text=True,
    )
)


def provenance_of(folder: ModelFolder, config: Config) -> Provenance:
    """`config` may say where the data has moved to."""
    if (folder.path / NOTES_FILE).exists():
        return Provenance.read(folder.path)
    trained = folder.trained_config()
    data = trained.data
    if not (data.train or data.path) or not issubclass(data.part("task"), TextTask | LogicTask):
        return _OLD
    lost = None
    for task in _readings(folder, trained, config):
        with suppress(UserError):
            found = task.provenance_after(None)
            # Any row of a file that has changed may have been trained on. Under another name,
            # it is other data, such as that for fine-tuning.
            if _file_names(task.config) & _file_names(data):
                lost = lost or found.adding(task.example_keys)
            if _was_trained_on(folder, task):
                return _with_origin(_pinned(found, task), task, trained, folder)
    return (lost or _OLD).noting(positions=None, held_out_text=None, is_split_lost=True, files={})


def inherited_from(folder: ModelFolder, config: Config) -> Provenance:
    """A model that read JSON as plain text has seen the documents on the lines that it had."""
    found, data = provenance_of(folder, config), config.data
    if found.notes.takes_raw_text and data.task == "language" and data.train:
        for path in filter(has_records, find_files("train", data.train)):
            lines = enumerate(read_lines(path), start=1) if path.suffix != ".parquet" else ()
            seen = {n for n, line in lines if found.has(_keys(line, data)).any()}
            documents = (x for n, x in read_documents(path, data.text_field) if n in seen)
            found = found.adding(_keys("".join(map(as_lines, documents)), data))
    return found.inherited()


def _keys(text: str, data: DataConfig) -> Keys:
    return Passages.of([composed(text)]).keys if data.block_size else text_keys(text.split("\n"))


def _file_names(data: DataConfig) -> set[str]:
    return {Path(name).name for name in data.part("task").data_files(data)}


def _readings(
    folder: ModelFolder, trained: Config, config: Config
) -> Iterator[TextTask | LogicTask]:
    """Each way in which the model may have had its data. A header was guessed by other rules."""
    moved = {
        key: x
        for key in ("train", "path")
        if getattr(trained.data, key) and (x := getattr(config.data, key))
    }
    places = [{"cache": config.data.cache} | paths for paths in ({}, moved)]
    for data in dict.fromkeys(trained.data.model_copy(update=x) for x in places):
        is_table = issubclass(data.part("task"), Seq2SeqTask)
        for header in (None, False, True) if is_table and data.header is None else (None,):
            task = make_task(trained.model_copy(update={"data": data}), folder.path)
            assert isinstance(task, TextTask | LogicTask)
            fraction = task.valid_fraction if isinstance(task, TextTask) else 1 / VALIDATE_ONE_IN
            task.provenance = _OLD.noting(
                layout=Layout(header=header, by_position=True),
                positions=(fraction, None) if fraction else None,
            )
            yield task


def _was_trained_on(folder: ModelFolder, task: Task) -> bool:
    if not isinstance(folder, ExportFolder):
        from sut.storage.run_folder import RunFolder  # Orbax is slow to import.

        progress = cast(RunFolder, folder).checkpoints.latest()
        fingerprint = task.examples("train").fingerprint()
        return bool(progress and progress.data_fingerprint.startswith(fingerprint))
    if not isinstance(task, TextTask):
        return False
    # An export has no fingerprint, but its prepared data names the files that its vocabulary had.
    fraction, vocabulary = task.valid_fraction, task.vocabulary
    split: dict[str, object]
    if task.block_size:
        model, split = vocabulary.model, {"share": [0, 1 - (fraction or 0)]}
    else:
        model, split = vocabulary.as_trained, {"valid_fraction": fraction}
    expected = {"vocabulary": hashlib.sha256(model).hexdigest(), **split}
    expected |= {"held_out": None, "layout": None}  # Only later formats have these.
    prepared = set()
    for path in cache_root(task.config).glob("tokens-*/manifest.json"):
        with suppress(OSError, ValueError):
            inputs = json.loads(path.read_bytes())
            if all(inputs.get(name) == value for name, value in expected.items()):
                prepared.add(tuple(inputs["files"]))
    return prepared == {tuple(map(digest, task.read("train").files))}


def _pinned(found: Provenance, task: TextTask | LogicTask) -> Provenance:
    """Its split by position holds for these rows in this order, and for no others."""
    positions = found.notes.positions
    return found.noting(
        positions=positions and (positions[0], checksum(task.example_keys)), has_all_keys=True
    )


def _with_origin(
    found: Provenance, task: TextTask | LogicTask, trained: Config, folder: ModelFolder
) -> Provenance:
    """A fine-tuned model has also seen what its origin saw."""
    if not (name := trained.train.init_from):
        return found
    try:
        source = open_folder(name)
        if source.location == folder.location:  # It has since taken the place of its origin.
            return found.noting(has_all_keys=False)
        origin = provenance_of(source, trained)
    except UserError:
        return found.noting(has_all_keys=False)
    leaks = (origin.has(task.example_keys) & ~found.has(task.example_keys)).any()
    positions = None if leaks else found.notes.positions
    found = found.noting(held_out_text=None) if leaks else found
    return found.adding(origin.keys).noting(
        positions=positions, has_all_keys=origin.notes.has_all_keys
    )
