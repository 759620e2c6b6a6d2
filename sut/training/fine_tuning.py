"""Starting a new run from the weights and vocabulary of a trained model, as far as they fit."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from sut.config import Config, ModelConfig
from sut.config.files import differences
from sut.config.keys import spell_value
from sut.data.pretrained_vocabulary import SETTINGS_FILE
from sut.data.tokenizers import TOKENIZER_KEYS
from sut.data.vocabulary import read_stored
from sut.errors import UserError, quote
from sut.model.weights import abstract_model
from sut.storage.changes import forbidden_changes
from sut.storage.folder import ModelFolder
from sut.storage.markers import find_marker
from sut.storage.migrations.provenance import inherited_from
from sut.storage.models import open_folder
from sut.storage.stored_task import inherit_task, open_task
from sut.system.remote import exists
from sut.tasks import Task, make_task
from sut.tasks.labels import LabellingTask
from sut.tasks.text_task import TextTask
from sut.training.step import TrainStep
from sut.training.train_state import TrainState
from sut.training.transfer import Transfer

EARLY_SHARE = 0.01  # How much of a token's stick a new halting head gives to all the early steps.
_OPTIONAL_PARTS = ("injection", "step_embedding", "gate")  # Each may be added, but not replaced.


class _SpecialTokens(BaseModel):
    bos_token: str
    eos_token: str


class Origin:
    """The model that `train.init_from` names. It refuses a config that does not fit it."""

    def __init__(self, config: Config, name: str) -> None:
        self.name, self.folder = name, open_folder(name)
        self._trained = trained = self.folder.trained_config()
        self.config = with_selection_biases_of(trained, _with_tokenizer_of(trained, config))
        vocabulary = "vocabulary" in config.data.model_fields_set and config.data.vocabulary
        # An export keeps only the name of its vocabulary's file, so that may be nowhere.
        is_named = vocabulary and (vocabulary != trained.data.vocabulary or exists(vocabulary))
        self._names_vocabulary = bool(is_named) and _reads_text(config)
        self._refuse_other_keys()
        if self._names_vocabulary:
            self.config = self._with_special_tokens()
        chose_bias = config.model.halting_bias != trained.model.halting_bias
        if _has_head(config.model) and not _has_head(trained.model) and not chose_bias:
            self.config = _changed(self.config, "model", halting_bias=_late_halting(config.model))

    def task(self) -> Task:
        """With the origin's vocabulary and labels, and any that the new run adds."""
        return self._start[0]

    def starting_state(self, step: TrainStep) -> tuple[TrainState, list[str]]:
        """With notes that say what was loaded."""
        transfer = self._start[1]
        shapes = step.partitioner.placed(transfer.old)
        weights, updates = self.folder.read_weights(shapes, self._trained.eval)
        when = f", at update {', '.join(map(str, updates))}" if updates else ""
        files = () if self._with_other_tokens else self.task().stored_files
        stored = ", ".join(x for x in files if (self.folder.path / x).exists())
        stored = stored and f" and {stored}"
        loaded = (
            f"loaded {transfer.amount()} parameters{stored} from {self.name}{when}. "
            "The optimiser and the schedule start afresh"
        )
        notes = [loaded, *transfer.details(), *self._changes()]
        return step.initial_state(transfer, weights), notes

    @cached_property
    def _start(self) -> tuple[Task, Transfer]:
        own = self._with_other_tokens
        task = own or inherit_task(self.folder, self.config)
        old = self._old_task or task
        classes = task.start_from(old) if isinstance(task, LabellingTask) else None
        tokens = self._tokens_kept(old, own) if own else None
        old_model = abstract_model(self._trained.model, old.symbols)
        new_model = abstract_model(self.config.model, task.symbols)
        try:
            return task, Transfer(old_model, new_model, tokens, classes)
        except UserError as error:
            raise self._misfit(f"{error}. Start") from error

    @cached_property
    def _with_other_tokens(self) -> Task | None:
        """The task, if `data.vocabulary` is not simply the origin's."""
        if not self._names_vocabulary:
            return None
        tasks: Any = (self._old_task, task := make_task(self.config))
        task.read_provenance = lambda: inherited_from(self.folder, self.config)
        return task if len({x.vocabulary.as_trained for x in tasks}) > 1 else None

    @cached_property
    def _old_task(self) -> Task | None:
        """Only needed where the tokens or the layout can differ. Others may need their data."""
        is_alike = self._trained.model.layout == self.config.model.layout
        if is_alike and not _reads_text(self._trained):
            return None
        return open_task(self.folder, self._trained)

    def _refuse_other_keys(self) -> None:
        trained, config = self._trained, self.config
        free = [f"model.{x}" for x in _OPTIONAL_PARTS if getattr(trained.model, x) == "none"]
        free += [f"data.{key}" for key in ("start_token", "end_token", "padded_vocabulary_size")]
        if self._names_vocabulary:
            free += [f"data.{key}" for key in TOKENIZER_KEYS]
        if trained.data.task != config.data.task and _reads_text(trained) and _reads_text(config):
            free += ["data.task", *["data.block_size"] * (not config.data.block_size)]
        changes = forbidden_changes("fine_tune", trained, config)
        changes = {key: values for key, values in changes.items() if key not in free}
        if changes:
            key, (old, new) = next(iter(changes.items()))
            settings = " ".join(f"{name}={spell_value(x)}" for name, (x, _) in changes.items())
            raise self._misfit(f"its {key} is {old}, not {new}. Set {settings}, or start")

    def _with_special_tokens(self) -> Config:
        """A tokenizer.json does not say which tokens start and end a text, but the origin does."""
        data, stored = self.config.data, self.folder.path / SETTINGS_FILE
        folder, _, file = (data.vocabulary or "").rpartition("/")
        is_alone = file.lower().endswith(".json") and not exists(f"{folder}/{SETTINGS_FILE}")
        if not (is_alone and stored.exists()):
            return self.config
        old = read_stored(_SpecialTokens, stored)
        start, end = data.start_token or old.bos_token, data.end_token or old.eos_token
        return _changed(self.config, "data", start_token=start, end_token=end)

    def _tokens_kept(self, old: Any, new: Any) -> int | None:
        """How many the origin has, if the new vocabulary has others too."""
        sizes = len(old.vocabulary), len(new.vocabulary)
        theirs, ours = old.spell(range(sizes[0])), new.spell(range(min(sizes)))
        for number, token in enumerate(theirs):
            if ours[number : number + 1] != [token]:
                raise UserError(
                    f"train.init_from={self.name} does not fit: its token {number} is "
                    f"{quote(token)}, and is not in data.vocabulary={self.config.data.vocabulary}. "
                    "Only add tokens at the end, or set data.vocabulary=null to keep its own."
                )
        return sizes[0] if sizes[0] < sizes[1] else None

    def _changes(self) -> Iterator[str]:
        found = differences(self._trained, self.config).items()
        model = [f"{key}={spell_value(new)}" for key, (_, new) in found if key.startswith("model.")]
        if model:
            yield f"  changed: {' '.join(model)}"

    def _misfit(self, fault: str) -> UserError:
        return UserError(
            f"train.init_from={self.name} does not fit: {fault} from its own config, "
            f"{self.folder.location}/config.yaml."
        )


def starting_task(config: Config) -> Task:
    """For sizing a run. The config of one that has begun may name an origin that is gone."""
    name = config.train.init_from
    return Origin(config, name).task() if name and find_marker(name) else make_task(config)


def as_it_began(run: ModelFolder, config: Config) -> Config:
    """For resuming a fine-tune: with what `Origin` filled in, which may since be gone."""
    began = run.trained_config()
    config = _with_tokenizer_of(began, config)
    if began.model.halting_bias != _late_halting(began.model):
        return config
    return _changed(config, "model", halting_bias=began.model.halting_bias)


def with_selection_biases_of(trained: Config, config: Config) -> Config:
    """Routers have learnt with their biases, so these stay when `loss.balance` changes."""
    for name in ("attention", "feed_forward"):
        old, new = getattr(trained.model, name), getattr(config.model, name)
        if old.selection_bias and "selection_bias" not in new.model_fields_set:
            kept = new.model_copy(update={"selection_bias": True})
            config = _changed(config, "model", **{name: kept})
    return config


def _with_tokenizer_of(trained: Config, config: Config) -> Config:
    """The vocabulary comes with the weights, so its keys do too, unless the user has set them."""
    data, known = config.data, config.data.part("task").data_keys
    chosen = {key for key in data.model_fields_set if getattr(data, key) is not None}
    chosen |= data.model_fields_set & {"padded_vocabulary_size"}
    chosen |= set() if data.block_size else {"add_start_token"}  # It is for running text.
    keys = [key for key in TOKENIZER_KEYS if key in known and key not in chosen]
    if trained.data.task != data.task and not _reads_text(trained):
        return config
    return _changed(config, "data", **{key: getattr(trained.data, key) for key in keys})


def _late_halting(config: ModelConfig) -> float:
    """The bias with which a new head leaves the model's answers nearly as they were."""
    return round(math.log(EARLY_SHARE / max(config.steps - 1, 1)), 2)


def _has_head(config: ModelConfig) -> bool:
    return config.halting and config.part("halting_rule").has_head


def _reads_text(config: Config) -> bool:
    """Such tasks can share a vocabulary."""
    return issubclass(config.data.part("task"), TextTask)


def _changed(config: Config, section: str, **keys: object) -> Config:
    return config.model_copy(update={section: getattr(config, section).model_copy(update=keys)})
