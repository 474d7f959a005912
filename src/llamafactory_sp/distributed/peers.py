"""Transfers among some ranks of a process group, which need no communicator of their own.

A balanced step forms other rings for every micro-batch. Each NCCL communicator takes GPU memory, and every rank has to
join in forming it. So such rings use sends and receives on one communicator that spans the job.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from llamafactory_sp.distributed.stopwatch import waiting_for_others

Wait = Callable[[], None]
"""Waits for a transfer. Its tensors may be used again afterwards."""

# Older releases of torch have only the second names. NCCL would make a flat copy for the forms that take a list.
_all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass(frozen=True)
class Peers:
    """Ranks that work on the same samples, as one of them sees them. All of them call each method together."""

    ranks: range
    """Their ranks in the job."""
    rank: int
    """The index of this rank among them."""
    process_group: dist.ProcessGroup | None
    """A process group that holds them, and maybe others. A rank on its own needs none."""

    @classmethod
    def of(cls, process_group: dist.ProcessGroup) -> Self:
        """Return all ranks of a process group, which must be consecutive in the job."""
        first_rank = dist.get_global_rank(process_group, 0)
        return cls(range(first_rank, first_rank + process_group.size()), process_group.rank(), process_group)

    @property
    def size(self) -> int:
        return len(self.ranks)

    def shift(self, outgoing: Tensor, incoming: Tensor, hop: int) -> Wait:
        """Start sending `outgoing` to the peer `hop` ahead, and receiving `incoming` from as far behind."""
        ahead = (self.rank + hop) % self.size
        behind = (self.rank - hop) % self.size
        return self._start(sends={ahead: outgoing}, receives={behind: incoming})

    def all_to_all(self, outgoing: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Return the rows that arrive. `sent` counts the rows for each peer, and `received` those from each."""
        outgoing = outgoing.contiguous()
        incoming = outgoing.new_empty((sum(received), *outgoing.shape[1:]))
        if self.fill_their_process_group():
            with waiting_for_others():
                dist.all_to_all_single(incoming, outgoing, received, sent, group=self.process_group)
            return incoming
        sends = dict(enumerate(outgoing.split(sent)))
        receives = dict(enumerate(incoming.split(received)))
        receives.pop(self.rank).copy_(sends.pop(self.rank))
        wait = self._start(sends, receives)
        wait()
        return incoming

    def all_gather(self, own: Tensor) -> Tensor:
        """Return the tensors of all peers, which have one shape: [...] -> [peers, ...]."""
        if self.size == 1:
            return own[None]
        own = own.contiguous()
        by_peer = own.new_empty(self.size, *own.shape)
        if self.fill_their_process_group():
            with waiting_for_others():
                _all_gather_single(by_peer.view(-1), own.view(-1), group=self.process_group)
            return by_peer
        receives = dict(enumerate(by_peer.unbind()))
        receives.pop(self.rank).copy_(own)
        wait = self._start(dict.fromkeys(receives, own), receives)
        wait()
        return by_peer

    def reduce_scatter(self, by_peer: Tensor) -> Tensor:
        """Return the sum of what all peers hold for this rank: [peers, ...] -> [...]."""
        if self.size == 1:
            return by_peer[0]
        if self.fill_their_process_group():
            total = by_peer.new_empty(by_peer.shape[1:])
            with waiting_for_others():
                _reduce_scatter_single(total.view(-1), by_peer.reshape(-1), group=self.process_group)
            return total
        one_each = [1] * self.size
        return self.all_to_all(by_peer, one_each, one_each).sum(0)

    def add_up(self, values: Tensor) -> None:
        """Sum a small tensor over the peers, in place. All of them get the same bits."""
        if self.size == 1 or not values.numel():
            return
        if self.fill_their_process_group():
            with waiting_for_others():
                dist.all_reduce(values, group=self.process_group)
            return
        one_each = [1] * self.size
        by_peer = self.all_to_all(values.expand(self.size, *values.shape), one_each, one_each)
        torch.sum(by_peer, dim=0, out=values)

    def fill_their_process_group(self) -> bool:
        """Return whether the process group holds no other rank, so that its collectives can serve."""
        return self.process_group is not None and dist.get_world_size(self.process_group) == self.size

    def _start(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> Wait:
        """Start the transfers to and from some peers, which are the keys. Empty tensors do not travel."""
        transfers = []
        for operation, tensors in ((dist.isend, sends), (dist.irecv, receives)):
            for peer, tensor in tensors.items():
                if tensor.numel():
                    transfers.append(dist.P2POp(operation, tensor, self.ranks[peer], self.process_group))
        # NCCL can deadlock on a separate send and receive. It ignores tags, and matches transfers by their order.
        requests = dist.batch_isend_irecv(transfers) if transfers else []

        def wait() -> None:
            with waiting_for_others():
                for request in requests:
                    request.wait()

        return wait
