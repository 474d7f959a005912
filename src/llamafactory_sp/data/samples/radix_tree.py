"""Finding the starts that runs of tokens have in common."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from llamafactory_sp.sharding.forest import Forest


@dataclass(eq=False)
class Node:
    """A run of tokens. When it is cut in two it keeps its later part, so it always stands for the same path's end."""

    table: np.ndarray
    parent: "Node | None" = None
    children: dict[int, "Node"] = field(default_factory=dict)


class Flattened(NamedTuple):
    forest: Forest
    table: np.ndarray
    """It has a column for each of the forest's tokens."""
    segment_of: dict[Node, int]


class RadixTree:
    """Tokens come as the columns of a table. Its first row is compared, and the others are carried along."""

    def __init__(self, rows: int, *, shares: bool = True) -> None:
        self._root = Node(np.empty((rows, 0), np.int64))
        self._shares = shares

    def add(self, table: np.ndarray, after: Node | None = None) -> Node:
        """Continue the path that ends with `after`, or start a new one, and return its end."""
        node = after or self._root
        while table.size:
            # Without sharing, every path gets a key that no sibling has.
            key = int(table[0, 0]) if self._shares else len(node.children)
            child = node.children.get(key)
            if child is None:
                if table.base is not None:  # a view of a short tail would keep the whole of a long path alive
                    table = table.copy()
                node.children[key] = Node(table, node)
                return node.children[key]
            common = common_length(child.table[0], table[0])
            if common < child.table.shape[1]:
                node.children[key] = _cut_off_start(child, common)
            node = node.children[key]
            table = table[:, common:]
        return node

    def flattened(self) -> Flattened:
        """Lay the nodes end to end: depth first, with siblings in the order in which they came."""
        segment_of: dict[Node, int] = {}
        pending = list(reversed(self._root.children.values()))
        while pending:
            node = pending.pop()
            segment_of[node] = len(segment_of)
            pending += reversed(node.children.values())
        parents = [segment_of.get(node.parent or self._root) for node in segment_of]
        table = np.concatenate([node.table for node in (self._root, *segment_of)], axis=1)
        return Flattened(Forest([node.table.shape[1] for node in segment_of], parents), table, segment_of)


def _cut_off_start(node: Node, length: int) -> Node:
    """Move the node's first tokens into a new parent, and return that."""
    start = Node(node.table[:, :length], node.parent, {int(node.table[0, length]): node})
    node.table = node.table[:, length:]
    node.parent = start
    return start


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return how many first tokens the two have in common."""
    length = min(len(first), len(second))
    if length == 0:
        return 0
    differs = first[:length] != second[:length]
    first_difference = int(differs.argmax())
    return first_difference if differs[first_difference] else length
