"""Recurrences and convolutions along the samples of a micro-batch, for one rank's tokens.

Every chunk first runs from a zero state. The output is linear in the state, so its true one only adds a term.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.recurrent.affine import Decay, Summary
from llamafactory_sp.attention.recurrent.convolution import ConvolutionInputs, ConvolutionKernel, plain_convolution
from llamafactory_sp.attention.recurrent.delta_rule import DeltaInputs, DeltaKernel, plain_delta_rule
from llamafactory_sp.attention.recurrent.halo import Halo
from llamafactory_sp.attention.recurrent.handover import Exchange, states_before
from llamafactory_sp.attention.recurrent.mamba2 import MambaInputs, MambaKernel, plain_mamba2, summary_of, with_states
from llamafactory_sp.attention.recurrent.runs import Runs
from llamafactory_sp.sharding.plan import ShardingPlan


class RecurrentKernels(NamedTuple):
    convolution: ConvolutionKernel = plain_convolution
    delta_rule: DeltaKernel = plain_delta_rule
    mamba2: MambaKernel = plain_mamba2


class ShardRecurrence:
    """All ranks of a group make the same calls. Tensors are [T/P, ...], and so are the results."""

    def __init__(
        self, plan: ShardingPlan, rank: int, exchange: Exchange, kernels: RecurrentKernels, device: torch.device
    ) -> None:
        assert not any(strand.chains[-1].depth for strand in plan.strands), "a state cannot branch"
        self._plan = plan
        self._rank = rank
        self._exchange = exchange
        self._kernels = kernels
        chunks = [len(tokens) // 2 for tokens in plan.split_ranges for _ in range(2)]
        whole = [len(tokens) for tokens in plan.whole_ranges(rank)]
        self._chunks = Runs(chunks, device)
        self._whole = Runs(whole, device)
        self._all = Runs(chunks + whole, device)
        self._halos: dict[int, Halo] = {}

    def convolve(self, parts: Sequence[Tensor], filters: Tensor, bias: Tensor | None, *, silu: bool) -> list[Tensor]:
        """Convolve the tokens' channels, which come in consecutive parts, such as queries, keys and values.

        A call for each part leaves each result contiguous, as the recurrences' kernels need it.
        """
        widths = [part.shape[1] for part in parts]
        biases: Sequence[Tensor | None] = [None] * len(parts) if bias is None else bias.split(widths)
        halos: Sequence[Tensor | None] = [None] * len(parts)
        reach = filters.shape[1] - 1
        if reach and self._plan.ring_length:
            if reach not in self._halos:
                self._halos[reach] = Halo(self._plan, self._rank, self._all, reach)
            parts, halos = self._halos[reach].fetch(parts, self._exchange)
        calls = map(ConvolutionInputs, parts, filters.split(widths), biases, halos)
        return [self._kernels.convolution(inputs, self._all, silu) for inputs in calls]

    def mamba2(self, inputs: MambaInputs) -> Tensor:
        with torch.autocast(inputs.value.device.type, enabled=False):
            output = self._kernels.mamba2(inputs, self._all)
            if not self._plan.ring_length:
                return output
            queries, keys, values, steps = (self._by_split_sample(tensor)[0] for tensor in inputs[:4])
            decays = [Decay.of(step * inputs.rate) for step in steps]
            summaries = map(summary_of, keys, values, steps, decays)
            states = self._states_before(Summary(*map(torch.cat, zip(*summaries, strict=True))))
            from_zero, whole = self._by_split_sample(output)
            split = map(with_states, from_zero, states.split(2), queries, decays)
            return _joined([*(sample.flatten(0, 1) for sample in split), *whole])

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        lengths = [sum(runs.lengths) for runs in (self._chunks, self._whole) if runs.lengths]
        pieces = [DeltaInputs(*piece) for piece in zip(*(_cut(tensor, lengths) for tensor in inputs), strict=True)]
        with torch.autocast(inputs.value.device.type, enabled=False):
            outputs = self._split_delta_rule(pieces[0]) if self._chunks.lengths else []
            if self._whole.lengths:
                outputs += self._kernels.delta_rule(pieces[-1], self._whole, None)
        return _joined(outputs)

    def _split_delta_rule(self, inputs: DeltaInputs) -> list[Tensor]:
        """Return each chunk's output.

        The state gets K more columns, which start as the identity and whose values are zero. They end as the chunk's
        transition, and their output is what each token reads of the chunk's first state.
        """
        key_width = inputs.key.shape[2]
        _, heads, value_width = inputs.value.shape
        chunks = len(self._chunks.lengths)
        identity = torch.eye(key_width + value_width, dtype=inputs.log_decay.dtype, device=inputs.key.device)
        initial = identity[:key_width].repeat(chunks, heads, 1, 1)
        widened = inputs._replace(value=functional.pad(inputs.value, (key_width, 0)))
        output, final = self._kernels.delta_rule(widened, self._chunks, initial)  # [T, H, K + V]
        states = self._states_before(Summary(*final.split([key_width, value_width], -1)))
        # With an identity below the state, one product reads the state and adds the output from a zero state.
        passing_on = identity[key_width:, key_width:].expand(chunks, heads, -1, -1)
        readers = torch.cat([states, passing_on], 2).to(output.dtype)  # [chunks, H, K + V, V]
        pairs = zip(output.split(self._chunks.lengths), readers.unbind(), strict=True)
        return [torch.bmm(chunk.transpose(0, 1), reader).transpose(0, 1) for chunk, reader in pairs]

    def _by_split_sample(self, tensor: Tensor) -> tuple[list[Tensor], Sequence[Tensor]]:
        """Return each split sample as [2, chunk, ...], and the whole samples as one piece, if there are any."""
        lengths = [len(tokens) for tokens in self._plan.split_ranges]
        rest = [sum(self._whole.lengths)] if self._whole.lengths else []
        pieces = _cut(tensor, lengths + rest)
        return [piece.unflatten(0, (2, -1)) for piece in pieces[: len(lengths)]], pieces[len(lengths) :]

    def _states_before(self, summary: Summary) -> Tensor:
        return states_before(summary, self._rank, self._plan.size, self._exchange)


def _cut(tokens: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    """The backward pass of a split copies the gradient, even if there is one piece."""
    return [tokens] if len(lengths) == 1 else tokens.split(lengths)


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
