"""YAML as nodes, which know their line and leave it to a schema what `1e-3` or `no` is."""

from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from sut.errors import LineError, UserError, quote
from sut.system.text import read_text

MAX_DEPTH = 32
MAX_REPEATED = 1_000_000  # Characters that the aliases of one document may stand for.
_MERGE = "tag:yaml.org,2002:merge"


class Document(NamedTuple):
    root: yaml.Node | None  # None for an empty file.
    aliased: set[yaml.Node]  # The nodes that an alias, such as `*name`, repeats.


def read_yaml(path: Path) -> Document:
    """Each `<<:` is replaced by the keys that it stands for."""
    return parse_yaml(read_text(path), str(path))


def parse_yaml(text: str, origin: str) -> Document:
    try:
        composer = _Composer(text, origin)
        return Document(composer.get_single_node(), composer.aliased)
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # The last two: `"\UFFFFFFFF"`.
        mark = getattr(error, "problem_mark", None)
        place = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", None) or "it holds a character that is not allowed"
        raise UserError(f"{place}: this is not valid YAML: {problem}. Correct it.") from error


def as_text(node: yaml.Node) -> Any:
    """Dictionaries and lists, with a string for each single value."""
    return yaml.constructor.BaseConstructor().construct_document(node)


class _Composer(yaml.SafeLoader):
    """Limits nesting and aliases, with which a small file could exhaust the stack or memory."""

    def __init__(self, text: str, origin: str) -> None:
        super().__init__(text)
        self.origin, self.depth, self.repeated = origin, 0, 0
        self.sizes: dict[yaml.Node, tuple[int, int]] = {}
        self.aliased: set[yaml.Node] = set()

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event = self.peek_event()
        self._check_depth(event, 1)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        if node and isinstance(event, yaml.AliasEvent):
            if node.end_mark is None:
                raise self._fault(event, f"{quote(f'*{event.anchor}')} holds itself. Remove it.")
            self.aliased.add(node)
            characters, levels = self._size(node)
            self._check_depth(event, levels)
            self.repeated += characters
            if self.repeated > MAX_REPEATED:
                fault = f"the aliases up to here repeat over {MAX_REPEATED:,} characters."
                raise self._fault(event, f"{fault} Use fewer aliases within aliases.")
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Merges each `<<:`. Only keys that the user wrote twice are then in the mapping twice."""
        node = super().compose_mapping_node(anchor)
        for name, _ in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise self._fault(name, "a key must be a single word. Correct it.")
        own = [(name, value) for name, value in node.value if name.tag != _MERGE]
        self.flatten_mapping(node)
        taken = {name.value for name, _ in own}
        merged = {name.value: (name, x) for name, x in node.value if name.value not in taken}
        node.value = [*merged.values(), *own]
        return node

    def _size(self, node: yaml.Node) -> tuple[int, int]:
        """The characters and the depth of a node, if each alias were written out."""
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 1, 1
        if node not in self.sizes:
            children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            characters, levels = zip((0, 0), *map(self._size, children), strict=True)
            self.sizes[node] = sum(characters) + 1, max(levels) + 1
        return self.sizes[node]

    def _check_depth(self, place: Any, levels: int) -> None:
        if self.depth + levels > MAX_DEPTH:
            raise self._fault(place, f"this is nested over {MAX_DEPTH} deep. Flatten it.")

    def _fault(self, place: Any, fault: str) -> LineError:
        return LineError(self.origin, place.start_mark.line + 1, fault)
