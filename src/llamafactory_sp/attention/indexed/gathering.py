"""Builds a rank's table from the shards of its peers, and returns the table's gradient to them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llamafactory_sp.devices.upload import upload
from llamafactory_sp.distributed.peers import Peers
from llamafactory_sp.sharding.key_table import KeyTable


class TableExchange:
    """The transfers of one micro-batch. They go part by part, from the widest down, as the rings do."""

    def __init__(self, layout: KeyTable, peers_by_part: Sequence[Peers], device: torch.device) -> None:
        self._layout = layout
        orders = [upload(torch.from_numpy(section.gathered_order), device) for section in layout.sections]
        self._parts = list(zip(layout.sections, peers_by_part, orders, strict=True))
        self._is_local = not any(section.split_tokens for section in layout.sections)

    def gather(self, shard: Tensor) -> Tensor:
        """Return the table: [T/P, ...] -> [N, ...]."""
        if self._is_local:
            return shard.contiguous()
        table = shard.new_empty(self._layout.num_rows, *shard.shape[1:])
        for section, peers, order in self._parts:
            if section.split_tokens:
                by_rank = peers.all_gather(_run(shard, section.split_tokens))
                torch.index_select(by_rank.flatten(0, 1), 0, order, out=_run(table, section.split_rows))
            _run(table, section.whole_rows).copy_(_run(shard, section.whole_tokens))
        return table

    def reduce_scatter(self, grad_table: Tensor) -> Tensor:
        """Return the gradient of this rank's tokens, summed over all tables that hold them: [N, ...] -> [T/P, ...]."""
        if self._is_local:
            return grad_table
        pieces = []
        for section, peers, order in self._parts:
            if section.split_tokens:
                in_order = _run(grad_table, section.split_rows)
                by_rank = torch.empty_like(in_order).index_copy_(0, order, in_order)
                pieces.append(peers.reduce_scatter(by_rank.unflatten(0, (peers.size, -1))))
            pieces.append(_run(grad_table, section.whole_rows))
        return torch.cat(pieces)


def _run(tensor: Tensor, run: range) -> Tensor:
    return tensor[run.start : run.stop]
