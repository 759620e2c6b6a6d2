"""Config keys that stored runs spell in an older way."""

KEYS = {"model.opening": "model.prelude", "model.closing": "model.coda"}
