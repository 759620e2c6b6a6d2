"""Starting a new run from the weights and vocabulary of a trained model."""

from pathlib import Path

from sut.config import Config
from sut.data.tokenizers import TOKENIZER_KEYS
from sut.errors import UserError
from sut.model.weights import Weights
from sut.storage.changes import forbidden_changes
from sut.storage.folder import ModelFolder
from sut.storage.models import open_folder
from sut.storage.stored_task import inherit_task
from sut.tasks import Task


class Origin:
    """The model that `train.init_from` names. It refuses a config that does not fit it."""

    def __init__(self, config: Config, name: str) -> None:
        self.name, self.folder = name, open_folder(name)
        self._trained = trained = self.folder.trained_config()
        self.config = with_tokenizer_of(self.folder, config)
        changes = forbidden_changes("fine_tune", trained, self.config)
        # An export keeps only the name of its vocabulary's file.
        if len({Path(x.data.vocabulary or "").name for x in (trained, self.config)}) == 1:
            changes.pop("data.vocabulary", None)
        for key, (old, new) in changes.items():
            raise UserError(
                f"train.init_from={name} does not fit: its {key} is {old}, not {new}. Set "
                f"{key}={'null' if old is None else old}, or start from its own config, "
                f"{self.folder.location}/config.yaml."
            )

    def task(self) -> Task:
        return inherit_task(self.folder, self.config)

    def read_weights(self, shapes: Weights) -> tuple[Weights, str]:
        """Returns the weights, and a note that says what was loaded."""
        weights, updates = self.folder.read_weights(shapes, self._trained.eval)
        parameters = sum(x.size for x in weights.values())
        files = self._trained.data.part("task").stored_files
        stored = "".join(f" and {x}" for x in files if (self.folder.path / x).exists())
        return weights, (
            f"loaded all {parameters:,} parameters{stored} from {self.name}, at update "
            f"{', '.join(map(str, updates))}. The optimiser and the schedule start afresh"
        )


def with_tokenizer_of(folder: ModelFolder, config: Config) -> Config:
    """The vocabulary comes with the weights, so its keys do too, unless the user has set them."""
    trained, chosen = folder.trained_config().data, config.data.model_fields_set
    keys = {key: getattr(trained, key) for key in TOKENIZER_KEYS if key not in chosen}
    if trained.task != config.data.task:
        return config
    return config.model_copy(update={"data": config.data.model_copy(update=keys)})
