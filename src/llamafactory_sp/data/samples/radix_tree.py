"""Finding the starts that runs of tokens have in common."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from llamafactory_sp.sharding.forest import Forest


@dataclass(eq=False)
class Node:
    """It keeps its end when it is cut in two, so it can stand for the path that ends with it."""

    table: np.ndarray
    parent: "Node | None" = None
    children: dict[int, "Node"] = field(default_factory=dict)


class Flattened(NamedTuple):
    forest: Forest
    table: np.ndarray
    """A column for each of the forest's tokens."""
    segment_of: dict[Node, int]


class RadixTree:
    """Tokens come as the columns of a table. Its first row is compared, and the others are carried along."""

    def __init__(self, rows: int, *, shares: bool = True) -> None:
        self._root, self._shares = Node(np.empty((rows, 0), np.int64)), shares

    def add(self, table: np.ndarray, after: Node | None = None) -> Node:
        """Continues the path that ends with `after`, and returns the new end."""
        node = after or self._root
        while table.size:
            key = int(table[0, 0]) if self._shares else len(node.children)
            if (child := node.children.get(key)) is None:
                # A view of a short tail would keep the whole of a long path alive.
                node.children[key] = child = Node(table if table.base is None else table.copy(), node)
                return child
            common = common_length(child.table[0], table[0])
            if common < child.table.shape[1]:
                node.children[key] = upper = Node(child.table[:, :common], node, {int(child.table[0, common]): child})
                child.table, child.parent = child.table[:, common:], upper
            node, table = node.children[key], table[:, common:]
        return node

    def flattened(self) -> Flattened:
        """Depth first, with siblings in the order in which they came."""
        segment_of: dict[Node, int] = {}
        pending = list(reversed(self._root.children.values()))
        while pending:
            node = pending.pop()
            segment_of[node] = len(segment_of)
            pending += reversed(node.children.values())
        parents = [segment_of.get(node.parent or self._root) for node in segment_of]
        table = np.concatenate([node.table for node in (self._root, *segment_of)], axis=1)
        return Flattened(Forest([node.table.shape[1] for node in segment_of], parents), table, segment_of)


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return place if differs[place := int(differs.argmax())] else length
