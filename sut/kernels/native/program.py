"""Programs for the interpreter in `rows.cc`: their instructions, and where values are kept."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

LINE, CONSTANT_FLOATS = 16, 64
NUMBERS_IN_A_BLOCK, MAX_ROWS = 1536, 48  # So that a few values fit in the first-level cache.
ZEROS, ANYTHING = -1, -2  # What a result has at dead rows, if not an input's rows.

# Operands are a, b and c, and the sizes within one row are n, m and l:
#   IOTA: 0 to n − 1.           WEIGHT, LOAD: n numbers of an input, for all rows or by row.
#   MATRIX: an input as [n, m], which holds its transpose if l is 1.
#   PRODUCT: a [n] @ matrix b.  SUM, SUM_OUTER: a [n], or a ⊗ b [n, m], added up over rows.
#   REPEAT: [n, l] to [n, m, l], and REDUCE_ the reverse.
#   SLICE: [n, m] of a [n, l].  PLACE: b [n, l], with a [n, m] written into it.
#   TOP_K: of a [n, m], the l largest and their places, as [n, 2 l].
_NAMES = """
    CONSTANT IOTA WEIGHT MATRIX LOAD STORE SUM SUM_OUTER PRODUCT
    REPEAT REDUCE_SUM REDUCE_MAX REDUCE_MIN SLICE PLACE TOP_K
    COPY ADD SUB MUL DIV MUL_ADD MAX MIN EQ NE LT LE SELECT
    INT_ADD INT_SUB INT_MUL INT_EQ INT_LT UINT_LT AND OR XOR SHIFT_LEFT SHIFT_RIGHT
    XOR_SHIFT FROM_INT TO_INT EXP TANH LOGISTIC ERF SQRT LOG LOG1P EXPM1 SIN COS
"""
OPS = {name: code for code, name in enumerate(_NAMES.split())}


class Kind(IntEnum):
    CONSTANT = 0  # One number, in every place.
    SHARED = 1  # The same for every row, so it is worked out once.
    BY_ROW = 2


class Instruction(NamedTuple):
    op: str
    operands: tuple[int, ...]  # The numbers of earlier instructions.
    sizes: tuple[int, ...]
    numbers: int  # In each row of its value.
    # A constant's bits, an input's or result's number, or where a slice begins.
    argument: int = 0
    dead_rows: int = ANYTHING


class Builder:
    """A value is the number of the instruction that gives it. None is worked out twice."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.kinds: list[Kind] = []
        self._known: dict[Instruction, int] = {}

    def add(self, instruction: Instruction) -> int:
        if instruction not in self._known:
            self._known[instruction] = len(self.instructions)
            self.instructions.append(instruction)
            given = [Kind.BY_ROW] if instruction.op in ("LOAD", *_EFFECTS) else []
            kind = max([Kind.SHARED, *given, *(self.kinds[x] for x in instruction.operands)])
            self.kinds.append(Kind.CONSTANT if instruction.op == "CONSTANT" else kind)
        return self._known[instruction]

    def constant(self, number: float, dtype: type = np.float32) -> int:
        bits = int(np.asarray(number, dtype).view(np.int32))
        return self.add(Instruction("CONSTANT", (), (), 0, bits))

    def each(self, op: str, numbers: int, *operands: int) -> int:
        return self.add(Instruction(op, operands, (numbers,), numbers))

    def full(self, value: int, numbers: int) -> int:
        """Only elementwise operations take a constant as it is."""
        return self.each("COPY", numbers, value) if self.kinds[value] == Kind.CONSTANT else value

    def encode(self, per_token: int) -> Int32[np.ndarray, " words"]:
        """The header and the instructions, as `rows.cc` reads them."""
        instructions = self._fused()
        order = sorted(_needed(instructions), key=lambda i: self._stage(instructions[i], i))
        by_row = [instructions[i].numbers for i in order if self.kinds[i] == Kind.BY_ROW]
        block = _block_rows(max(by_row, default=1), any(x.op == "MATRIX" for x in instructions))
        places, floats = self._allocate(instructions, order, block)
        counts = Counter(self.kinds[i] for i in order)
        setup = counts[Kind.CONSTANT] + counts[Kind.SHARED]
        words = [block, per_token, counts[Kind.CONSTANT] * CONSTANT_FLOATS, floats, setup]
        for i in order:
            words += _words(instructions[i], places.get(i, 0), places)
        return np.array(words, np.int32)

    def _stage(self, instruction: Instruction, number: int) -> tuple[Kind, bool]:
        """Stores come last, since a result may share its memory with an input."""
        return self.kinds[number], instruction.op == "STORE"

    def _fused(self) -> list[Instruction]:
        """Some operations become part of the next, if nothing else needs their result."""
        instructions = list(self.instructions)
        uses = Counter(x for i in _needed(instructions) for x in instructions[i].operands)
        for i, (op, operands, *_) in enumerate(self.instructions):
            for first, second in (operands, operands[::-1]) if len(operands) == 2 else ():
                inner = instructions[first]
                both = _FUSED.get((inner.op, op))
                if both and uses[first] == 1 and self.kinds[first] == self.kinds[i]:
                    fused = (*inner.operands, second)
                    instructions[i] = instructions[i]._replace(op=both, operands=fused)
        return instructions

    def _allocate(
        self, instructions: Sequence[Instruction], order: Sequence[int], block: int
    ) -> tuple[dict[int, int], int]:
        """A row's value takes the place of one that is no longer needed, if there is one."""
        last_use = {x: i for i in order for x in instructions[i].operands}
        places: dict[int, int] = {}
        free: dict[int, list[int]] = defaultdict(list)
        end = 0

        def release(i: int) -> None:
            for x in set(instructions[i].operands):
                if last_use[x] == i and self.kinds[x] == Kind.BY_ROW:
                    free[_floats(instructions[x], block)].append(places[x])

        for i in order:
            op, size = instructions[i].op, _floats(instructions[i], block)
            if op in _ELEMENTWISE:
                release(i)
            if op not in _EFFECTS:
                places[i], end = (free[size].pop(), end) if free[size] else (end, end + size)
            if op not in _ELEMENTWISE:
                release(i)
        return places, end


_ELEMENTWISE = {name for name, code in OPS.items() if code >= OPS["COPY"]}
_FUSED = {("MUL", "ADD"): "MUL_ADD", ("SHIFT_RIGHT", "XOR"): "XOR_SHIFT"}
_EFFECTS = ("STORE", "SUM", "SUM_OUTER")


def _needed(instructions: Sequence[Instruction]) -> list[int]:
    needed = {i for i, x in enumerate(instructions) if x.op in _EFFECTS}
    for i in reversed(range(len(instructions))):
        if i in needed:
            needed.update(instructions[i].operands)
    return sorted(needed)


def _block_rows(widest: int, multiplies: bool) -> int:
    """Products work on six rows at a time."""
    rows = min(MAX_ROWS, max(1, NUMBERS_IN_A_BLOCK // max(widest, 1)))
    return max(12, rows - rows % 6) if multiplies else rows


def _floats(instruction: Instruction, block: int) -> int:
    """In whole lines, with one to spare."""
    if instruction.op == "CONSTANT":
        return CONSTANT_FLOATS
    if instruction.op == "MATRIX":
        return instruction.sizes[0] * -(-instruction.sizes[1] // LINE) * LINE + LINE
    return -(-block * instruction.numbers // LINE) * LINE + LINE


def _words(instruction: Instruction, place: int, places: dict[int, int]) -> list[int]:
    op, operands, sizes, _, argument, dead_rows = instruction
    given = [places[x] for x in operands]
    a, b, c = [*given, *given[:1] * 2, 0, 0, 0][:3]  # An operand that is not used is still valid.
    if op in _EFFECTS:
        place, b = argument, dead_rows if op == "STORE" else b
    elif op in ("SLICE", "PLACE"):
        c = argument
    elif not operands:
        a = argument
    return [OPS[op], place, a, b, c, *[*sizes, 0, 0, 0][:3]]
