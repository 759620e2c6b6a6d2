"""From a config and a run folder to a trainer, with each of its parts."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from sut.config import Config
from sut.data.batching import TrainingBatches
from sut.data.shards import folder_and_pattern
from sut.errors import UserError, quote
from sut.inference.likelihood import Scorer
from sut.inference.trained import TrainedModel
from sut.model.weights import abstract_model
from sut.parallel import Partitioner, hosts
from sut.storage.checkpoints import Progress
from sut.storage.data_files import identify_files
from sut.storage.run_folder import RunFolder
from sut.storage.stored_task import open_task
from sut.tasks import make_task
from sut.tasks.data_checks import checked_examples, describe_data
from sut.training import extension, resumption
from sut.training.callbacks import Callback
from sut.training.capacity import require_memory
from sut.training.display import Display
from sut.training.fine_tuning import Origin, as_it_began, with_selection_biases_of
from sut.training.independence import check_independence
from sut.training.loop import Trainer
from sut.training.prefetcher import Prefetcher
from sut.training.speed import Speedometer
from sut.training.step import TrainStep
from sut.training.validation import Validator, check_best_metric


@contextmanager
def claimed_trainer(
    config: Config, run: RunFolder, callbacks: Sequence[Callback] = ()
) -> Iterator[Trainer]:
    """The only trainer in the folder. On several hosts, each enters this."""
    hosts.require_joined()
    with hosts.all_or_none():
        partitioner = Partitioner(config)
        _refuse_a_folder_of_data(config, run)
    with ExitStack() as held:
        with hosts.leader_first():
            if hosts.is_leader():
                held.enter_context(run.claim(config.data.part("task").stored_files))
            else:
                run.download()
            trainer = held.enter_context(closing(_assemble(config, run, partitioner, callbacks)))
        yield trainer


def _refuse_a_folder_of_data(config: Config, run: RunFolder) -> None:
    """A run is told from data by its folder, so it needs one of its own."""
    data = config.data
    for name in filter(None, [*(data.train or "").split(","), data.valid, data.test]):
        if (search := folder_and_pattern(name)) and search[0].resolve() == run.path.resolve():
            raise UserError(
                f"--out {run.location} is where {quote(name)} looks for data, and the run's files "
                "would be taken for some. Choose another --out, such as a folder inside it."
            )


def _assemble(
    config: Config, run: RunFolder, partitioner: Partitioner, callbacks: Sequence[Callback]
) -> Trainer:
    """Nothing is written until the config and data are accepted."""
    display = Display(config.train.updates, quiet=not hosts.is_leader())
    saved, origin, notes, delay = run.checkpoints.latest(), None, [], 0.0
    if saved:
        config = as_it_began(run, config) if config.train.init_from else config
        config = with_selection_biases_of(run.trained_config(), config)
        resumption.check_same_run(run, config)
    else:
        resumption.check_nothing_was_saved(run)
        if config.train.init_from:
            origin = Origin(config, config.train.init_from)
            config = origin.config
    if not hosts.is_leader():
        resumption.check_same_as_leader(run, config)

    display.note(f"preparing data for {run.location}")
    task = open_task(run, config) if saved else origin.task() if origin else make_task(config)
    check_best_metric(config, task)
    check_independence(config)
    require_memory(TrainStep(config, task.symbols, partitioner))
    for line in describe_data(task.prepare()).split("\n"):
        display.note(line)
    batches = TrainingBatches(checked_examples(task, config, "train"), config.train)
    valid = checked_examples(task, config, "valid").thinned(config.train.validation_examples)
    # Scores on other validation data could not be ranked against those of the kept checkpoints.
    fingerprint = batches.examples.fingerprint() + valid.fingerprint()
    progress = saved or Progress(fingerprint)
    resumption.check_same_data(run, progress, fingerprint)
    config = _in_updates(config, batches.per_epoch)
    if saved:
        changes = resumption.changes(run, config, saved)
        progress = extension.before_the_decay(run, config, saved) or saved
        delay, warming = extension.warmup_delay(run, config, progress.update)
        notes = changes + resumption.forget_missing_best(run, progress) + warming
    kinds = config.train.parts("trackers").items() if hosts.is_leader() else ()
    trackers = {name: kind(config, run.path, progress.update) for name, kind in kinds}

    if not saved:
        files = identify_files(config.data, task.known_digests())
        task.provenance = task.provenance_after(batches.examples).noting(files=files)

    step = TrainStep(config, task.symbols, partitioner, task.losses(), delay)
    prefetcher = Prefetcher(step, task.augment, batches, Speedometer(partitioner))
    scorer = Scorer(
        abstract_model(config.model, task.symbols), partitioner, config.eval.batch_tokens
    )
    validator = Validator(TrainedModel(config, task, {}, []), scorer, valid, config.train)
    if hosts.is_leader():
        if saved and progress is not saved:
            notes.append(extension.go_back(run, saved, progress))
        else:
            notes += resumption.settle_old_metrics(run, progress.update)
        run.write_config(config, **{"warmup_delay": delay} if delay else {})
        if not saved:
            task.store(run.path)
        task.provenance.store(run.path)
        run.upload()
    for note in notes:
        display.note(note)
    display.updates, display.shows_accuracy = config.train.updates, "accuracy" in task.metrics
    return Trainer(
        config, run, progress, prefetcher, validator, display, trackers, callbacks, origin
    )


def _in_updates(config: Config, per_epoch: int) -> Config:
    if config.train.epochs is None:
        return config
    updates = math.ceil(round(config.train.epochs * per_epoch, 6))
    if updates >= 2**31:
        raise UserError(f"train.epochs={config.train.epochs:g} is {updates:,} updates. Lower it.")
    return config.model_copy(
        update={"train": config.train.model_copy(update={"updates": updates or 1})}
    )
