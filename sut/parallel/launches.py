"""What one run of a compiled GPU program launches, waits for and moves, read from its HLO."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

# These only name memory that exists already, or wait for work that is counted where it starts.
_FREE = re.compile(
    "parameter|constant|tuple|get-tuple-element|bitcast|after-all|opt-barrier|.*-done"
)
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) \([^\n]*\{\n(.*?)^\}", re.S | re.M)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+[0-9]+)\[([0-9,]*)\]")


class Counts(NamedTuple):
    kernel_launches: int = 0
    host_decisions: int = 0  # The host waits for the device, to choose a branch or end a loop.
    bytes_written: int = 0
    bytes_read: int = 0


class Instruction(NamedTuple):
    bytes: int
    operation: str
    operands: list[str]
    attributes: str

    def attribute(self, name: str) -> str:
        found = re.search(rf"\b{name}=(\{{[^}}]*\}}|%?[\w.-]+)", self.attributes)
        return found[1] if found else ""


Computation = dict[str, Instruction]


def count_launches(hlo: str, turns: int) -> Counts:
    """With every kernel at its full size, and the busier side of each conditional.

    A loop whose length is decided at run time is taken to have so many `turns`.
    """
    found = _COMPUTATION.findall(hlo)
    computations = {name: _parse(text) for _, name, text in found}

    def called(instruction: Instruction, *attributes: str) -> list[Computation]:
        names = " ".join(map(instruction.attribute, attributes))
        return [computations[name] for name in re.findall(r"[\w.-]+", names)]

    def parts(body: Computation) -> Iterator[Counts]:
        for instruction in body.values():
            match instruction.operation:
                case "while":
                    known = re.search(r'known_trip_count":\{"n":"(\d+)', instruction.attributes)
                    yield Counts(host_decisions=0 if known else turns)
                    once = total(*called(instruction, "body"))
                    yield Counts(*(n * (int(known[1]) if known else turns) for n in once))
                case "conditional":
                    sides = ("branch_computations", "true_computation", "false_computation")
                    yield Counts(host_decisions=1)
                    yield max(map(total, called(instruction, *sides)))
                case "call" | "async-start":
                    yield total(*called(instruction, "to_apply", "calls"))
                case operation if not _FREE.fullmatch(operation):
                    yield _launch(instruction, body, *called(instruction, "calls"))

    def total(body: Computation) -> Counts:
        return Counts(*map(sum, zip(*parts(body), strict=True)))

    return total(next(computations[name] for entry, name, _ in found if entry))


def _parse(text: str) -> Computation:
    body = {}
    for found in filter(None, map(_INSTRUCTION.match, text.splitlines())):
        sizes = [_bytes(*array) for array in _ARRAY.findall(found[2])]
        for number, size in enumerate(sizes):  # An operand may be one member of a tuple.
            body[f"{found[1]}#{number}"] = Instruction(size, "get-tuple-element", [], "")
        operands = re.findall(r"%([\w.-]+(?:#\d+)?)", found[4])
        body[found[1]] = Instruction(sum(sizes), found[3], operands, found[5])
    return body


def _bytes(kind: str, sizes: str) -> int:
    return math.prod(map(int, filter(None, sizes.split(",")))) * _item_bytes(kind)


def _item_bytes(kind: str) -> int:
    return 1 if kind == "pred" else max(1, int(re.sub("[a-z]", "", kind)) // 8)


def _launch(
    instruction: Instruction, body: Computation, fused: Computation | None = None
) -> Counts:
    """It reads its operands and writes its results once, but only the slices that it names."""
    written = [*fused.values()][-1].bytes if fused else instruction.bytes
    read = sum(body[name].bytes for name in set(instruction.operands))
    for inner in (fused or {"": instruction}).values():
        sizes = [(fused or body)[name].bytes for name in inner.operands]
        if inner.operation == "dynamic-update-slice":
            written, read = written - sizes[0] + sizes[1], read - sizes[0]
        elif inner.operation == "dynamic-slice":
            read -= sizes[0] - inner.bytes
    return Counts(1, 0, max(written, 0), max(read, 0))
