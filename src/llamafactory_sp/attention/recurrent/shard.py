"""Recurrences and convolutions along the samples of a micro-batch, for one rank's tokens.

Every chunk first runs from a zero state. The output is linear in the state, so its true one only adds a term.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.recurrent.affine import Decay, Summary, read
from llamafactory_sp.attention.recurrent.convolution import ConvolutionKernel, plain_convolution
from llamafactory_sp.attention.recurrent.delta_rule import DeltaInputs, DeltaKernel, plain_delta_rule
from llamafactory_sp.attention.recurrent.halo import Halo
from llamafactory_sp.attention.recurrent.handover import Exchange, states_before
from llamafactory_sp.attention.recurrent.mamba2 import MambaInputs, MambaKernel, output_from, plain_mamba2, summary_of
from llamafactory_sp.attention.recurrent.runs import Runs
from llamafactory_sp.sharding.plan import Plan


class RecurrentKernels(NamedTuple):
    convolution: ConvolutionKernel = plain_convolution
    delta_rule: DeltaKernel = plain_delta_rule
    mamba2: MambaKernel = plain_mamba2


class ShardRecurrence:
    """All ranks of a group make the same calls. Tensors are [T/P, ...], and so are the results."""

    def __init__(
        self, plan: Plan, rank: int, exchange: Exchange, kernels: RecurrentKernels, device: torch.device
    ) -> None:
        assert not any(strand.chains[-1].depth for strand in plan.strands), "a state cannot branch"
        self._plan, self._rank, self._exchange, self._kernels = plan, rank, exchange, kernels
        chunks = [len(tokens) // 2 for tokens in plan.split_ranges for _ in range(2)]
        whole = [len(tokens) for tokens in plan.whole_ranges(rank)]
        self._chunks, self._whole, self._all = (Runs(lengths, device) for lengths in (chunks, whole, chunks + whole))
        self._halos: dict[int, Halo] = {}

    def convolve(self, tokens: Tensor, filters: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        def convolution(rows: Tensor) -> Tensor:
            return self._kernels.convolution(rows, filters, bias, silu)

        if not (reach := filters.shape[1] - 1):
            return convolution(tokens)
        if reach not in self._halos:
            self._halos[reach] = Halo(self._plan, self._rank, self._all, reach)
        return self._halos[reach].convolve(convolution, tokens, self._exchange)

    def mamba2(self, inputs: MambaInputs) -> Tensor:
        with torch.autocast(inputs.value.device.type, enabled=False):
            output = self._kernels.mamba2(inputs, self._all)
            if not self._plan.ring_length:
                return output
            queries, keys, values, steps = (self._by_split_sample(tensor) for tensor in inputs[:4])
            decays = [Decay.of(step * inputs.rate) for step in steps]
            summaries = map(summary_of, keys, values, steps, decays)
            states = self._states_before(Summary(*map(torch.cat, zip(*summaries, strict=True))))
            added = torch.cat([part.flatten(0, 1) for part in map(output_from, states, queries, decays)])
            return output + functional.pad(added, (0, 0, 0, 0, 0, len(output) - len(added)))

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        split, whole = zip(*(tensor.tensor_split([self._plan.ring_length]) for tensor in inputs), strict=True)
        with torch.autocast(inputs.value.device.type, enabled=False):
            outputs = list(self._split_delta_rule(DeltaInputs(*split))) if self._chunks.lengths else []
            if self._whole.lengths:
                outputs += self._kernels.delta_rule(DeltaInputs(*whole), self._whole, None)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _split_delta_rule(self, inputs: DeltaInputs) -> Iterator[Tensor]:
        """The state gets K more columns, which start as the identity and whose values are zero.

        They end as the chunk's transition, and their output is what each token reads of the chunk's first state.
        """
        key_width, (_, heads, value_width) = inputs.key.shape[2], inputs.value.shape
        identity = torch.eye(key_width, dtype=inputs.log_decay.dtype, device=inputs.key.device)
        initial = functional.pad(identity, (0, value_width)).repeat(len(self._chunks.lengths), heads, 1, 1)
        widened = inputs._replace(value=functional.pad(inputs.value, (key_width, 0)))
        output, final = self._kernels.delta_rule(widened, self._chunks, initial)
        states = self._states_before(Summary(*final.split([key_width, value_width], -1)))
        for sample, state in zip(self._by_split_sample(output), states, strict=True):
            reading, from_zero = sample.split([key_width, value_width], -1)
            yield (from_zero + read(reading, state)).flatten(0, 1)

    def _by_split_sample(self, tensor: Tensor) -> list[Tensor]:
        """Each [2, chunk, ...]."""
        lengths = [len(tokens) for tokens in self._plan.split_ranges]
        return [part.unflatten(0, (2, -1)) for part in tensor.split([*lengths, len(tensor) - sum(lengths)])[:-1]]

    def _states_before(self, summary: Summary) -> tuple[Tensor, ...]:
        """By split sample."""
        return states_before(summary, self._rank, self._plan.size, self._exchange).split(2)
