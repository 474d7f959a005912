"""Recurrences and convolutions along the samples of a micro-batch, for one rank's tokens.

A chunk's output depends on the state that the chunk before it leaves, but no rank waits for another to compute:

1. Every chunk runs from a zero state, all at once. That also gives a summary of what it does to any state.
2. The ranks exchange the summaries, and get the true first state of each chunk (see handover.py).
3. The output is linear in the first state, so the true one only adds a term.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.recurrent.affine import Decay, Summary
from llamafactory_sp.attention.recurrent.convolution import (
    ConvolutionInputs,
    ConvolutionKernel,
    plain_convolution,
    with_halos,
)
from llamafactory_sp.attention.recurrent.delta_rule import DeltaInputs, DeltaKernel, plain_delta_rule
from llamafactory_sp.attention.recurrent.halo import Halo
from llamafactory_sp.attention.recurrent.handover import Exchange, states_before
from llamafactory_sp.attention.recurrent.mamba2 import MambaInputs, MambaKernel, plain_mamba2, summary_of, with_states
from llamafactory_sp.attention.recurrent.runs import Runs
from llamafactory_sp.sharding.plan import ShardingPlan


class RecurrentKernels(NamedTuple):
    """The kernels that a run has chosen. The defaults are plain torch."""

    convolution: ConvolutionKernel = plain_convolution
    delta_rule: DeltaKernel = plain_delta_rule
    mamba2: MambaKernel = plain_mamba2


class ShardRecurrence:
    """The recurrent operations of one micro-batch, on one rank.

    All ranks of a group make the same calls. Arguments and results are local: [T/P, ...].
    """

    def __init__(
        self, plan: ShardingPlan, rank: int, exchange: Exchange, kernels: RecurrentKernels, device: torch.device
    ) -> None:
        assert not any(strand.chains[-1].depth for strand in plan.strands), "a state cannot branch"
        self._plan = plan
        self._rank = rank
        self._exchange = exchange
        self._kernels = kernels
        chunk_lengths = []
        for tokens in plan.split_ranges:
            chunk_lengths += [len(tokens) // 2] * 2  # the early chunk and the late one
        whole_lengths = [len(tokens) for tokens in plan.whole_ranges(rank)]
        self._chunk_runs = Runs(chunk_lengths, device)
        self._whole_runs = Runs(whole_lengths, device)
        self._all_runs = Runs(chunk_lengths + whole_lengths, device)
        self._halos: dict[int, Halo] = {}

    def convolve(self, parts: Sequence[Tensor], filters: Tensor, bias: Tensor | None, *, silu: bool) -> list[Tensor]:
        """Convolve the tokens' channels, which come in consecutive parts [T/P, C], such as queries, keys and values.

        A call for each part leaves each result contiguous, as the recurrences' kernels need it.
        """
        channels = [part.shape[1] for part in parts]
        biases: Sequence[Tensor | None] = [None] * len(parts) if bias is None else bias.split(channels)
        halos: Sequence[Tensor | None] = [None] * len(parts)
        reach = filters.shape[1] - 1
        if reach and self._plan.ring_length:
            parts, halos = self._halo(reach).fetch(parts, self._exchange)
        inputs_by_part = map(ConvolutionInputs, parts, filters.split(channels), biases, halos)
        return [self._kernels.convolution(inputs, self._all_runs, silu) for inputs in inputs_by_part]

    def shifted(self, tokens: Tensor, shifts: Sequence[int]) -> list[Tensor]:
        """For each shift, return the rows [T/P, C] that lie so far back in their samples, or zeros before the start."""
        if not shifts:
            return []
        reach = max(shifts)
        halo = None
        if self._plan.ring_length:
            (tokens,), (halo,) = self._halo(reach).fetch([tokens], self._exchange)
        spaced = with_halos(tokens, halo, self._all_runs, reach)
        return [spaced[reach - shift :].index_select(0, self._all_runs.spaced(reach).tokens) for shift in shifts]

    def mamba2(self, inputs: MambaInputs) -> Tensor:
        """Return the output [T/P, H, V] of Mamba-2's scan."""
        with torch.autocast(inputs.value.device.type, enabled=False):
            output = self._kernels.mamba2(inputs, self._all_runs)
            if not self._plan.ring_length:
                return output

            # Each of these lists has a tensor [2, chunk, ...] for each split sample.
            queries, _ = self._split_and_whole(inputs.query)
            keys, _ = self._split_and_whole(inputs.key)
            values, _ = self._split_and_whole(inputs.value)
            steps, _ = self._split_and_whole(inputs.step)
            decays = [Decay.of(step * inputs.rate) for step in steps]
            states = self._states_before(_concatenated(map(summary_of, keys, values, steps, decays)))

            outputs_from_zero, whole_outputs = self._split_and_whole(output)
            corrected = map(with_states, outputs_from_zero, states.split(2), queries, decays)
            split_outputs = [sample.flatten(0, 1) for sample in corrected]
            return cat_tokens([*split_outputs, *whole_outputs])

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        """Return the output [T/P, H, V] of the gated delta rule, whose decay may differ by channel."""
        # The inputs fall into the chunks' tokens and the whole samples' tokens, and either may be missing.
        lengths = [sum(runs.lengths) for runs in (self._chunk_runs, self._whole_runs) if runs.lengths]
        pieces_by_tensor = [split_tokens(tensor, lengths) for tensor in inputs]
        pieces = [DeltaInputs(*tensors) for tensors in zip(*pieces_by_tensor, strict=True)]
        outputs: list[Tensor] = []
        with torch.autocast(inputs.value.device.type, enabled=False):
            if self._chunk_runs.lengths:
                outputs += self._delta_rule_of_chunks(pieces[0])
            if self._whole_runs.lengths:
                outputs += self._kernels.delta_rule(pieces[-1], self._whole_runs, None)
        return cat_tokens(outputs)

    def _delta_rule_of_chunks(self, inputs: DeltaInputs) -> list[Tensor]:
        """Return each chunk's output.

        The state gets K more columns, which start as the identity and whose values are zero. They end as the chunk's
        transition, and their output is what each token reads of the chunk's first state. So one call of an ordinary
        kernel gives all that we need.
        """
        key_dim = inputs.key.shape[2]
        _, num_heads, value_dim = inputs.value.shape
        num_chunks = len(self._chunk_runs.lengths)
        identity = torch.eye(key_dim + value_dim, dtype=inputs.log_decay.dtype, device=inputs.key.device)
        initial = identity[:key_dim].repeat(num_chunks, num_heads, 1, 1)  # [chunks, H, K, K + V]
        extended = inputs._replace(value=functional.pad(inputs.value, (key_dim, 0)))
        output, final = self._kernels.delta_rule(extended, self._chunk_runs, initial)  # [ring_length, H, K + V]

        transition, offset = final.split([key_dim, value_dim], -1)
        states = self._states_before(Summary(transition, offset))  # [chunks, H, K, V]

        # With an identity below the state, one product reads the state and adds the output from a zero state.
        value_identity = identity[key_dim:, key_dim:].expand(num_chunks, num_heads, -1, -1)
        readouts = torch.cat([states, value_identity], 2).to(output.dtype)  # [chunks, H, K + V, V]
        outputs = []
        for chunk, readout in zip(output.split(self._chunk_runs.lengths), readouts.unbind(), strict=True):
            outputs.append(torch.bmm(chunk.transpose(0, 1), readout).transpose(0, 1))  # [chunk, H, V]
        return outputs

    def _split_and_whole(self, tensor: Tensor) -> tuple[list[Tensor], Sequence[Tensor]]:
        """Return each split sample as [2, chunk, ...], and the whole samples as one piece, if there are any."""
        lengths = [len(tokens) for tokens in self._plan.split_ranges]
        num_split = len(lengths)
        if self._whole_runs.lengths:
            lengths.append(sum(self._whole_runs.lengths))
        pieces = split_tokens(tensor, lengths)
        split_samples = [piece.unflatten(0, (2, -1)) for piece in pieces[:num_split]]
        return split_samples, pieces[num_split:]

    def _halo(self, reach: int) -> Halo:
        if reach not in self._halos:
            self._halos[reach] = Halo(self._plan, self._rank, self._all_runs, reach)
        return self._halos[reach]

    def _states_before(self, summary: Summary) -> Tensor:
        return states_before(summary, self._rank, self._plan.size, self._exchange)


def _concatenated(summaries: Iterable[Summary]) -> Summary:
    transitions, offsets = zip(*summaries, strict=True)
    return Summary(torch.cat(transitions), torch.cat(offsets))


def split_tokens(tokens: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    """Split like torch, but leave a single piece alone, since the backward pass of a split copies the gradient."""
    return [tokens] if len(lengths) == 1 else tokens.split(lengths)


def cat_tokens(pieces: list[Tensor]) -> Tensor:
    """Concatenate like torch, but without copying a single piece."""
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
