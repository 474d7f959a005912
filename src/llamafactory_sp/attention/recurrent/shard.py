"""Recurrences and convolutions along the samples of a micro-batch, for one rank's tokens.

A run's output depends on the state that its predecessor leaves, but no run waits for another, here or on another rank:

1. The runs start from a zero state, all at once. That also gives a summary of what each does to any state.
2. The summaries are chained along their trees, which gives the true first state of each run (see handover.py).
3. The output is linear in the first state, so the true one only adds a term.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.recurrent.affine import Decay, Summary
from llamafactory_sp.attention.recurrent.arrangement import cat_tokens, split_tokens
from llamafactory_sp.attention.recurrent.convolution import (
    ConvolutionInputs,
    ConvolutionKernel,
    plain_convolution,
    with_halos,
)
from llamafactory_sp.attention.recurrent.delta_rule import DeltaInputs, DeltaKernel, plain_delta_rule
from llamafactory_sp.attention.recurrent.halo import Halo
from llamafactory_sp.attention.recurrent.handover import Exchange, Handover
from llamafactory_sp.attention.recurrent.mamba2 import MambaInputs, MambaKernel, plain_mamba2, summary_of, with_states
from llamafactory_sp.attention.recurrent.roles import Role, SortedRuns
from llamafactory_sp.attention.recurrent.run_forest import cut_into_runs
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
        self._rank = rank
        self._size = plan.size
        self._exchange = exchange if plan.ring_length else _stay_on_this_rank
        self._kernels = kernels
        self._device = device
        self._forest = cut_into_runs(plan, rank)
        self._sorted = SortedRuns(self._forest, rank, device)
        self._all_runs = self._sorted.in_shard_order
        self._has_links = bool(self._sorted.batches)
        """Whether any run continues another."""
        self._halos: dict[int, Halo] = {}
        self._handovers: dict[int, Handover] = {}

    def convolve(self, parts: Sequence[Tensor], filters: Tensor, bias: Tensor | None, *, silu: bool) -> list[Tensor]:
        """Convolve the tokens' channels, which come in consecutive parts [T/P, C], such as queries, keys and values.

        A call for each part leaves each result contiguous, as the recurrences' kernels need it.
        """
        channels = [part.shape[1] for part in parts]
        biases: Sequence[Tensor | None] = [None] * len(parts) if bias is None else bias.split(channels)
        halos: Sequence[Tensor | None] = [None] * len(parts)
        reach = filters.shape[1] - 1
        if reach and self._has_links:
            parts, halos = self._halo(reach).fetch(parts, self._exchange)
        inputs_by_part = map(ConvolutionInputs, parts, filters.split(channels), biases, halos)
        return [self._kernels.convolution(inputs, self._all_runs, silu) for inputs in inputs_by_part]

    def shifted(self, tokens: Tensor, shifts: Sequence[int]) -> list[Tensor]:
        """For each shift, return the rows [T/P, C] that lie so far back in their samples, or zeros before the start."""
        if not shifts:
            return []
        reach = max(shifts)
        halo = None
        if self._has_links:
            (tokens,), (halo,) = self._halo(reach).fetch([tokens], self._exchange)
        spaced = with_halos(tokens, halo, self._all_runs, reach)
        return [spaced[reach - shift :].index_select(0, self._all_runs.spaced(reach).tokens) for shift in shifts]

    def mamba2(self, inputs: MambaInputs) -> Tensor:
        """Return the output [T/P, H, V] of Mamba-2's scan."""
        with torch.autocast(inputs.value.device.type, enabled=False):
            output = self._kernels.mamba2(inputs, self._all_runs)
            if not self._has_links:
                return output

            # Each of these lists begins with a tensor [runs, L, ...] for each batch.
            batches = self._sorted.batches
            arrangement = self._sorted.all_batches
            queries, keys, values, steps = map(arrangement.cut, (inputs.query, inputs.key, inputs.value, inputs.step))
            decays = [Decay.of(step * inputs.rate) for step in steps[: len(batches)]]
            summarised = [number for number, batch in enumerate(batches) if batch.role != Role.LAST]
            continuing = [number for number, batch in enumerate(batches) if batch.role != Role.FIRST]
            states = self._states_before([summary_of(keys[n], values[n], steps[n], decays[n]) for n in summarised])

            outputs = arrangement.cut(output)
            states_by_batch = states.split([len(batches[number].runs) for number in continuing])
            for number, own_states in zip(continuing, states_by_batch, strict=True):
                outputs[number] = with_states(outputs[number], own_states, queries[number], decays[number])
            return arrangement.join(outputs)

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        """Return the output [T/P, H, V] of the gated delta rule, whose decay may differ by channel.

        A summary doubles the kernel's work, so only inner runs compute one. The kernel itself gives the state that a
        first run leaves, and a last run is left until its state is known.
        """
        kernel = self._kernels.delta_rule
        runs = self._sorted.by_role
        lines = zip(*map(self._sorted.role_lines.cut, inputs), strict=True)
        inputs_of = {role: DeltaInputs(*tensors) for role, tensors in zip(runs, lines, strict=True)}
        summaries = []
        outputs: list[Tensor] = []
        with torch.autocast(inputs.value.device.type, enabled=False):
            if Role.INNER in runs:
                extended_output, summary = self._run_inner(inputs_of[Role.INNER])
                summaries.append(summary)
            if Role.FIRST in runs:
                output, summary = self._run_first(inputs_of[Role.FIRST])
                summaries.append(summary)
                outputs.append(output)
            if summaries:
                continuing = {role: len(runs[role].lengths) for role in (Role.INNER, Role.LAST) if role in runs}
                states = split_tokens(self._states_before(summaries), list(continuing.values()))
                states_of = dict(zip(continuing, states, strict=True))
            if Role.INNER in runs:
                outputs = self._read_out(extended_output, states_of[Role.INNER]) + outputs
            if Role.LAST in runs:
                output, _ = kernel(inputs_of[Role.LAST], runs[Role.LAST], states_of[Role.LAST])
                outputs.append(output)
            if Role.LONE in runs:
                outputs += kernel(inputs_of[Role.LONE], runs[Role.LONE], None)
        return self._sorted.inner_batches_and_lines.join(outputs)

    def _run_inner(self, inputs: DeltaInputs) -> tuple[Tensor, Summary]:
        """Return the inner runs' extended output [T, H, K + V], and their summaries.

        The state gets K more columns, which start as the identity and whose values are zero. They end as the run's
        transition, and their output is what each token reads of the run's first state. So one call of an ordinary
        kernel gives all that we need.
        """
        runs = self._sorted.by_role[Role.INNER]
        key_dim = inputs.key.shape[2]
        _, num_heads, value_dim = inputs.value.shape
        identity = torch.eye(key_dim, key_dim + value_dim, dtype=inputs.log_decay.dtype, device=inputs.key.device)
        initial = identity.repeat(len(runs.lengths), num_heads, 1, 1)  # [runs, H, K, K + V]
        extended = inputs._replace(value=functional.pad(inputs.value, (key_dim, 0)))
        output, final = self._kernels.delta_rule(extended, runs, initial)
        return output, Summary(*final.split([key_dim, value_dim], -1))

    def _run_first(self, inputs: DeltaInputs) -> tuple[Tensor, Summary]:
        """Return the first runs' output and summaries. No state comes before them, so any transition will do."""
        runs = self._sorted.by_role[Role.FIRST]
        key_dim = inputs.key.shape[2]
        _, num_heads, value_dim = inputs.value.shape
        zeros = inputs.log_decay.new_zeros((len(runs.lengths), num_heads, key_dim, value_dim))
        output, final = self._kernels.delta_rule(inputs, runs, zeros)
        return output, Summary(final.new_zeros((*final.shape[:3], key_dim)), final)

    def _read_out(self, extended_output: Tensor, states: Tensor) -> list[Tensor]:
        """Return the output [runs, L, H, V] of each batch of inner runs, given their first states [runs, H, K, V]."""
        num_runs, num_heads, _, value_dim = states.shape
        # With an identity below the state, one product reads the state and adds the output from a zero state.
        identity = torch.eye(value_dim, dtype=states.dtype, device=states.device).expand(num_runs, num_heads, -1, -1)
        readouts = torch.cat([states, identity], 2).to(extended_output.dtype)  # [runs, H, K + V, V]
        batches = self._sorted.inner_batches.cut(extended_output)
        outputs = []
        for batch, readout in zip(batches, readouts.split(list(map(len, batches))), strict=True):
            outputs.append((batch.transpose(1, 2) @ readout).transpose(1, 2))
        return outputs

    def _halo(self, reach: int) -> Halo:
        if reach not in self._halos:
            self._halos[reach] = Halo(self._forest, reach, rank=self._rank, size=self._size, device=self._device)
        return self._halos[reach]

    def _states_before(self, summaries: list[Summary]) -> Tensor:
        """Return the first states of the inner and the last runs, given the summaries of the inner and the first."""
        transitions, offsets = zip(*summaries, strict=True)
        summary = Summary(cat_tokens(list(transitions)), cat_tokens(list(offsets)))
        num_heads = summary.offset.shape[1]
        if num_heads not in self._handovers:
            self._handovers[num_heads] = Handover(
                self._forest,
                summarised=self._sorted.in_forest(Role.INNER, Role.FIRST),
                continuing=self._sorted.in_forest(Role.INNER, Role.LAST),
                rank=self._rank,
                size=self._size,
                num_heads=num_heads,
                device=self._device,
            )
        return self._handovers[num_heads].states_before(summary, self._exchange)


def _stay_on_this_rank(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Stand in for the all-to-all where nothing is split. The other ranks may then have nothing to exchange."""
    return rows
