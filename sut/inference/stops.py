"""Stop strings: an automaton that ends an answer on the device, and cutting its text after."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt8

# After these, a state is the start of a stop string that the text so far ends in.
EMPTY, BEFORE_SPACE, STOPPED = range(3)  # Before a space that will be no part of the output.
_STATES = (16, 64, 256)  # Few sizes, so that other strings seldom need another program.


def automaton(stops: Sequence[str], tokens: Sequence[bytes]) -> UInt8[np.ndarray, "states tokens"]:
    """The state after each token, given the UTF-8 that each stands for."""
    by_byte, lengths = _by_byte([x.encode() for x in stops]), np.array(list(map(len, tokens)))
    text, starts = np.frombuffer(b"".join(tokens), np.uint8), lengths.cumsum() - lengths
    states = np.arange(len(by_byte), dtype=np.uint8)[:, None].repeat(len(tokens), 1)
    for place in range(lengths.max()):
        longer = np.flatnonzero(lengths > place)
        states[:, longer] = by_byte[states[:, longer], text[starts[longer] + place]]
    size = next(size for size in _STATES if size >= len(states))
    return np.pad(states, ((0, size - len(states)), (0, 0)))


def before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.find(x) for x in stops if x in text), default=len(text))]


def before_possible_stop(text: str, stops: Sequence[str]) -> str:
    """Of a text that goes on, the part that no stop string can take away."""
    starts = (x[:size] for x in stops for size in range(1, len(x)))
    held = max((len(x) for x in starts if text.endswith(x)), default=0)
    return before_stop(text, stops)[: len(text) - held]


def _by_byte(stops: Sequence[bytes]) -> UInt8[np.ndarray, "states 256"]:
    starts = sorted({x[:size] for x in stops for size in range(1, len(x))})
    numbers = {b"": EMPTY} | {x: n for n, x in enumerate(starts, STOPPED + 1)}
    table = np.full((STOPPED + 1 + len(starts), 256), EMPTY, np.uint8)
    for start, number in numbers.items():
        for byte in set(b"".join(stops)):
            text = start + bytes([byte])
            longest = next(text[n:] for n in range(len(text) + 1) if text[n:] in numbers)
            table[number, byte] = STOPPED if text.endswith(tuple(stops)) else numbers[longest]
    table[STOPPED], table[BEFORE_SPACE] = STOPPED, table[EMPTY]
    table[BEFORE_SPACE, ord(" ")] = EMPTY
    return table
