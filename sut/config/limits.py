"""Limits that several keys share."""

from typing import Annotated

from pydantic import Field

# The upper limits of sizes are beyond any machine. They are there to prevent an overflow.
MAX_INT32 = 2**31 - 1
MAX_LENGTH = 32_768  # Tokens in a sequence.
MAX_NEW_TOKENS = 2**16
MAX_STOP_BYTES = 250  # In all stop strings. Their automaton has a state for each.
MAX_UNTIED_STEPS = 2**10  # Each is a module of its own.

Rate = Annotated[float, Field(ge=0, lt=1)]
Length = Annotated[int, Field(ge=2, le=MAX_LENGTH)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
