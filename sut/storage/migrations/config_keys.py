"""The config keys that 4830d77 stored under other names.

A run's `config.yaml` can be given as any other config, so `sut.config` imports this file. It must
therefore import nothing itself.
"""

_NEW_NAMES = {"model.opening": "model.prelude", "model.closing": "model.coda"}
_OLD_NAMES = {new: old for old, new in _NEW_NAMES.items()}


def current_key(key: str) -> str:
    return _NEW_NAMES.get(key, key)


def original_key(key: str) -> str:
    """Stored studies know a trial by a hash of its keys under these names."""
    return _OLD_NAMES.get(key, key)
