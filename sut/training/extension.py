"""Raising `train.updates` once the learning rate has decayed, without making it jump."""

from itertools import count

from sut.config import Config
from sut.storage.checkpoints import Progress
from sut.storage.run_folder import RunFolder
from sut.training.optimizer import decay_start, share_of_peak


def before_the_decay(run: RunFolder, config: Config, saved: Progress) -> Progress | None:
    """Where a `wsd` run goes on from, if it is extended after its decay has begun."""
    trained = run.trained_config()
    old, new = (decay_start(x.optimizer, x.train.updates) for x in (trained, config))
    is_extended = config.train.updates > trained.train.updates
    if is_extended and old and new and old < saved.update and old <= new:
        return run.checkpoints.progress(old) if old in run.checkpoints.updates() else None
    return None


def go_back(run: RunFolder, saved: Progress, earlier: Progress) -> str:
    """The run as it stands is first copied to one of its own. Returns a note that says so."""
    names = (f"{run.location}/at-{saved.update}" + f"-{n}" * (n > 1) for n in count(1))
    copy = next(x for x in map(RunFolder, names) if not x.marker.exists())
    run.copy_to(copy, {saved.update, *saved.best_updates})
    run.checkpoints.delete_after(earlier.update)
    return (
        f"going back to update {earlier.update}, from before the learning rate decayed. "
        f"The run as it was at update {saved.update} is kept in {copy.location}"
    )


def warmup_delay(run: RunFolder, config: Config, done: int) -> tuple[float, list[str]]:
    """Where the new schedule lies far above the old, the rate warms up again. With any note."""
    trained, warmup = run.trained_config(), max(config.optimizer.warmup, 1)
    delay = min(run.warmup_delay(), done)  # Later checkpoints may have been moved away.
    last = float(share_of_peak(trained.optimizer, trained.train.updates, done - 1, delay))
    first = float(share_of_peak(config.optimizer, config.train.updates, done, delay))
    if done == config.train.updates or first <= last + 1 / warmup + 1e-6:
        return delay, []
    return done - last * warmup, [
        f"the learning rate stood at {last:.1%} of its peak, and warms up again from there. "
        "A run with optimizer.schedule=wsd can be extended without that"
    ]
