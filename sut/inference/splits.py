"""Reading and encoding the inputs that a model is to answer."""

from collections.abc import Sequence
from typing import NamedTuple

from sut.config import ModelConfig
from sut.data.corpus import read_aligned
from sut.data.lengths import check_length
from sut.errors import LineError, UserError
from sut.system.files import Location
from sut.system.remote import local_copy
from sut.system.text import encode_lines
from sut.tasks import Task, choose_splits
from sut.tasks.codec import Codec
from sut.tasks.interface import HeldOut


class Split(NamedTuple):
    """The examples taken from a held-out split, read and encoded once."""

    name: str
    size: int  # The number of examples in the whole split.
    inputs: list[str]
    references: list[str]
    ids: list[list[int]]  # A blank input has none.
    more_references: Sequence[list[str]] = ()
    seen_in_training: int | None = None


def encode_inputs(
    codec: Codec, config: ModelConfig, lines: Sequence[str], origin: str = "", first_line: int = 1
) -> list[list[int]]:
    def encode(line: str) -> list[int]:
        ids = codec.encode_input(line) if line.strip() or (line and codec.block_size) else []
        check_length(config, len(ids))
        return ids

    return encode_lines(encode, lines, origin, first_line)


def read_splits(
    task: Task,
    config: ModelConfig,
    names: Sequence[str],
    limit: int | None,
    reference_files: Sequence[Location],
) -> dict[str, Split]:
    """At most `limit` examples of each split, evenly spaced."""
    check_limit(limit)
    if reference_files and (len(names) != 1 or task.scored_by_likelihood):
        raise UserError("further references are for one split with answers. Name it with --split.")
    return {
        name: _read_split(task, config, name, limit, reference_files)
        for name in choose_splits(task, names)
    }


def check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise UserError(f"a limit of {limit} leaves no examples. Give 1 or more.")


def read_references(
    files: Sequence[Location], references: Sequence[str], split: str
) -> list[list[str]]:
    """Each file has a further right answer for each of the split's `references`."""
    return [read_aligned(local_copy(file), references, split, "reference") for file in files]


def _read_split(
    task: Task,
    config: ModelConfig,
    name: str,
    limit: int | None,
    reference_files: Sequence[Location],
) -> Split:
    inputs, references, origin = task.held_out(name)
    others, size = read_references(reference_files, references, name), len(inputs)
    count = min(size, limit or size)
    kept = [number * size // count for number in range(count)]
    ids = _encoded(task, config, name, HeldOut(inputs, references, origin), kept)
    inputs, references, *others = ([x[n] for n in kept] for x in (inputs, references, *others))
    return Split(name, size, inputs, references, ids, others, task.seen_in_training(inputs))


def _encoded(
    task: Task, config: ModelConfig, name: str, held_out: HeldOut, kept: Sequence[int]
) -> list[list[int]]:
    if (blocks := task.held_out_ids(name)) is not None:
        check_length(config, int(blocks.lengths.max(initial=0)))
        return [[task.symbols.start, *blocks[place].tolist()] for place in kept]
    # The other inputs are blanked and not dropped, so that an error names the right line.
    taken = set(kept)
    blanked = [line if place in taken else "" for place, line in enumerate(held_out.inputs)]
    try:
        ids = encode_inputs(task, config, blanked, held_out.origin)
    except LineError as error:
        raise task.located(name, error) from None
    return [ids[place] for place in kept]
