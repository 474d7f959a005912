"""All ranks of a job, and the small collectives on the host with which they agree."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from llamafactory_sp.distributed.mesh import CpGroup, group_from_mesh
from llamafactory_sp.errors import RankError, UserError, refuse

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class World:
    """Every rank of the job. The default is one process on its own. All ranks call each method together."""

    size: int = 1
    rank: int = 0
    local_rank: int = 0
    uses_gpu: bool = False
    timeout: timedelta | None = None
    control: dist.ProcessGroup | None = None
    """A gloo group for counts, errors and flags, which NCCL could carry only through the GPU."""
    _formed_groups: dict[object, CpGroup] = field(default_factory=dict, compare=False, repr=False)

    @property
    def device(self) -> torch.device:
        if self.uses_gpu:
            return torch.device("cuda", self.local_rank)
        return torch.device("cpu")

    def gather(self, value: T) -> list[T]:
        """Return the value of each rank, in the order of the ranks."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def collect(self, value: T) -> list[T]:
        """Return the value of each rank on the first rank, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self.control)
        return values

    def broadcast(self, value: T | None) -> T:
        """Return the first rank's value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0, group=self.control)
        return cast(T, values[0])

    def scatter(self, values: list[T]) -> T:
        """Return this rank's entry of the first rank's list. The other ranks pass an empty list."""
        if self.size == 1:
            return values[0]
        received: list[Any] = [None]
        dist.scatter_object_list(received, values or None, src=0, group=self.control)
        return received[0]

    def spread(self, value: T | None, ranks: range) -> T:
        """Return the value of the first of some ranks. Only they call this, and each passes it on to a few others."""
        values = [value]
        index = ranks.index(self.rank)
        # In each round, the ranks that have the value send it to as many that lack it.
        num_having = 1
        while num_having < len(ranks):
            if index < num_having and index + num_having < len(ranks):
                dist.send_object_list(values, dst=ranks[index + num_having], group=self.control)
            elif num_having <= index < 2 * num_having:
                dist.recv_object_list(values, src=ranks[index - num_having], group=self.control)
            num_having *= 2
        return cast(T, values[0])

    def sum(self, *values: float) -> list[float]:
        """Return the sum of each value over the ranks."""
        return self.add_up(torch.tensor(values, dtype=torch.float64)).tolist()

    def max(self, *values: float) -> list[float]:
        """Return the largest of each value over the ranks."""
        largest = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(largest, dist.ReduceOp.MAX, group=self.control)
        return largest.tolist()

    def add_up(self, on_cpu: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over the ranks in place, and return it."""
        if self.size > 1:
            dist.all_reduce(on_cpu, group=self.control)
        return on_cpu

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for every rank to finish the block. A UserError on any of them is raised on all of them."""
        own_message = ""
        try:
            yield
        except RankError:
            raise
        except UserError as error:
            own_message = str(error)
        distinct_messages = dict.fromkeys(self.gather(own_message))
        refuse(message for message in distinct_messages if message)

    def barrier(self) -> None:
        self.sum(0)

    def form_groups(self, size: int, ulysses_size: int = 1) -> CpGroup:
        """Divide the ranks into context-parallel groups of `size`, and return this rank's."""
        assert self.size % size == 0
        assert size % ulysses_size == 0
        if size == 1:
            return CpGroup(dp_rank=self.rank, dp_size=self.size)
        # A policy and its reference share their groups, since each NCCL communicator takes GPU memory.
        key = (size, ulysses_size, self.device)
        if key not in self._formed_groups:
            self._formed_groups[key] = group_from_mesh(size, ulysses_size, self.device, self.timeout)
        return self._formed_groups[key]


def gloo_group(timeout: timedelta | None) -> dist.ProcessGroup:
    """Form a new gloo group of all ranks."""
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))
