"""Which keys differ from those that a model was trained with, but may not. The schema decides."""

from typing import Any

from sut.config import Config, registry
from sut.config.files import differences
from sut.config.keys import choosing_keys, look_up
from sut.config.section import Condition, Permission, Use
from sut.model.halting.loop import has_weights


def forbidden_changes(
    use: Use, trained: Config, new: Config, is_export: bool = False
) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each such key."""
    return {
        key: values
        for key, values in differences(trained, new).items()
        if not may_change(key, use, trained, new, is_export)
    }


def may_change(key: str, use: Use, trained: Config, new: Config, is_export: bool = False) -> bool:
    # A task can give a shared key a meaning that the weights depend on. A resume checks the data.
    if use != "resume" and key in (f"data.{x}" for x in trained.data.part("task").settled_keys):
        return False
    match permission(key, use):
        case Condition.TIED:
            return trained.model.tied and not trained.model.adapter_rank
        case Condition.WEIGHTLESS_RULE:
            return new.model.halting and not has_weights(new.model)
        case Condition.RUNNING_TEXT:
            return bool(trained.data.block_size and new.data.block_size)
        case Condition.NOT_EXPORTED:
            return not is_export
        case allowed:
            return allowed is True


def permission(key: str, use: Use) -> Permission:
    """A part's settings follow their section, except those of a task and of a halting rule."""
    known = look_up(key)
    assert known
    if known.part and "data.task" in choosing_keys(known.part):
        _, task, setting = key.split(".", 2)
        return setting in registry.find("task", task).free_settings
    if known.part and "model.halting_rule" in choosing_keys(known.part):
        return permission("model.halting_rule", use)
    return known.may_change.get(use, False)
