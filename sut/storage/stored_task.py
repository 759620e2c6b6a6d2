"""The task of a stored model, with what the model remembers of its data."""

from sut.config import Config
from sut.storage.folder import ModelFolder
from sut.storage.migrations.provenance import inherited_from, provenance_of
from sut.tasks import Task, make_task


def open_task(folder: ModelFolder, config: Config) -> Task:
    """For scoring the model, or for resuming it."""
    task = make_task(config, folder.path)
    task.read_provenance = lambda: provenance_of(folder, config)
    given = {key for key, value in config.data if value}
    if "valid" in given:  # Nothing is then held out of the training file.
        given.add("train")
    task.withheld = {key: x for key, x in folder.withheld_files().items() if key not in given}
    return task


def inherit_task(folder: ModelFolder, config: Config) -> Task:
    """For fine-tuning it."""
    task = make_task(config, folder.path)
    task.read_provenance = lambda: inherited_from(folder, config)
    task.is_inherited = True
    return task
