"""Multiplying each row by its expert's matrix, with or without a LoRA adapter, as one autograd function.

T counts tokens, k the experts that each token picks, and E the experts. A row is one pick of one token.
An adapter is two more grouped products on the same rows, so it is never merged into the experts' matrices.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from llamafactory_sp.attention.kernels.interface import accumulator_dtype
from llamafactory_sp.devices.compiling import compiled
from llamafactory_sp.models.expert_stacks import whole_shape
from llamafactory_sp.models.fused.matching import Context
from llamafactory_sp.models.memory.kept_products import keepable, placeholder_for
from llamafactory_sp.models.packed_stacks import PackedStack, values_of

_RANK_MULTIPLE = 8
"""A grouped product needs widths that are multiples of 16 bytes."""


class Routing(NamedTuple):
    """The rows in the order of their experts."""

    order: Tensor  # [T x k], each row's place among the picks as they lie token by token
    places: Tensor  # [T, k], each pick's row
    experts: Tensor  # [T x k], each row's expert
    ends: Tensor  # [E], where each expert's rows end

    @classmethod
    def of(cls, picks: Tensor, num_experts: int) -> Self:
        experts, order = picks.flatten().sort(stable=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        ends = torch.searchsorted(experts, torch.arange(num_experts, device=order.device), right=True, out_int32=True)
        return cls(order, places.view(picks.shape), experts, ends)

    def spread(self, tokens: Tensor) -> Tensor:
        """Copy each token to its rows: [T, width] -> [T x k, width]."""
        return tokens.index_select(0, self.order // self.places.shape[1])

    def add_up(self, rows: Tensor, *, is_fused: bool = True) -> Tensor:
        """Add up each token's rows: [T x k, width] -> [T, width]. Only the fused form needs a compiler."""
        if is_fused:
            return _add_up_rows(self.places, rows)
        return rows[self.places].sum(1, dtype=rows.dtype)

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        """Return [rows, m] x [E, m, n] -> [rows, n], or each expert's [m, rows] x [rows, n] -> [E, m, n]."""
        return functional.grouped_mm(left, right, offs=self.ends)


class LowRank(NamedTuple):
    """An adapter on a stack. Expert e adds scale x B[e] A[e] dropout(x) to its result."""

    lora_a: Tensor  # [E, rank, inputs]
    lora_b: Tensor  # [E, outputs, rank]
    scale: float
    dropout: Callable[[Tensor], Tensor]

    def transposed(self) -> Self:
        """Return the adapter whose update is the transpose of this one's."""
        return self._replace(lora_a=self.lora_b.mT, lora_b=self.lora_a.mT)

    def operands(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return scale x A and B as a grouped product takes them. They are copies, since ZeRO misaligns weights."""
        lora_a = (self.scale * self.lora_a).to(dtype).contiguous()
        lora_b = self.lora_b.to(dtype, memory_format=torch.contiguous_format, copy=True)
        padding = -lora_a.shape[1] % _RANK_MULTIPLE
        if padding:
            return functional.pad(lora_a, (0, 0, 0, padding)), functional.pad(lora_b, (0, padding))
        return lora_a, lora_b


class Stack(NamedTuple):
    """One of the experts' two projections."""

    weight: Tensor
    is_transposed: bool = False
    """Whether the weight is [E, inputs, outputs]. Otherwise it is [E, outputs, inputs], like a linear layer's."""
    bias: Tensor | None = None
    adapter: LowRank | None = None


class _Form(NamedTuple):
    """Which of the two products this is. The first takes tokens and gives rows, and the second does the reverse."""

    is_first: bool
    is_transposed: bool
    is_fused: bool

    def matrices(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the weight as [E, inputs, outputs]."""
        values = values_of(weight).to(dtype)
        return values if self.is_transposed else values.mT

    def rows_of_input(self, x: Tensor, routing: Routing) -> Tensor:
        return routing.spread(x) if self.is_first else x

    def input_of_rows(self, rows: Tensor, routing: Routing) -> Tensor:
        return routing.add_up(rows, is_fused=self.is_fused) if self.is_first else rows

    def rows_of_output(self, output: Tensor, routing: Routing) -> Tensor:
        return output.contiguous() if self.is_first else routing.spread(output)

    def output_of_rows(self, rows: Tensor, routing: Routing) -> Tensor:
        return rows if self.is_first else routing.add_up(rows, is_fused=self.is_fused)


def grouped_product(x: Tensor, stack: Stack, routing: Routing, *, is_first: bool, is_fused: bool) -> Tensor:
    """Multiply by the stack and its adapter, without its bias. The first product takes tokens, and the second rows."""
    form = _Form(is_first, stack.is_transposed, is_fused)
    rows = cache(lambda: form.rows_of_input(x, routing))  # a kept result needs none
    dropped = None
    lora_a = None
    lora_b = None
    low_rank = None

    def project_down(dropped: Tensor, lora_a: Tensor) -> Tensor:
        return routing.multiply(rows() if dropped is x else form.rows_of_input(dropped, routing), lora_a.mT)

    def multiply() -> Tensor:
        output = form.output_of_rows(routing.multiply(rows(), form.matrices(stack.weight, x.dtype)), routing)
        rows.cache_clear()
        if low_rank is not None and lora_b is not None:
            output += form.output_of_rows(routing.multiply(low_rank, lora_b.mT), routing)
        return output

    if stack.adapter:
        dropped = stack.adapter.dropout(x)
        lora_a, lora_b = stack.adapter.operands(x.dtype)
        # The low-rank result is tiny, and computing it again would read all of the rows.
        low_rank = keepable(partial(project_down, dropped, lora_a), depth=torch.inf)
    placeholder = _GroupedProduct.apply(x, stack.weight, dropped, lora_a, lora_b, low_rank, form, *routing)
    depth = x.shape[1] if is_first else x.shape[1] * routing.places.shape[1]
    return keepable(multiply, depth, placeholder)


class _GroupedProduct(torch.autograd.Function):
    """The graph of `grouped_product`, without its values. `dropped` is the adapter's input."""

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        weight: Tensor,
        dropped: Tensor | None,
        lora_a: Tensor | None,
        lora_b: Tensor | None,
        low_rank: Tensor | None,
        form: _Form,
        *routing: Tensor,
    ) -> Tensor:
        is_packed = isinstance(weight, PackedStack)
        ctx.packed = weight if is_packed else None  # a checkpoint would give back its bare codes
        saved_x = x if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(saved_x, None if is_packed else weight, dropped, lora_a, lora_b, low_rank, *routing)
        ctx.form = form
        places = Routing(*routing).places
        length = places.numel() if form.is_first else len(places)
        width = whole_shape(weight)[2 if form.is_transposed else 1]
        return placeholder_for((length, width), x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, dropped, lora_a, lora_b, low_rank, *indices = ctx.saved_tensors
        if ctx.packed is not None:
            weight = ctx.packed
        wants_x, wants_weight, wants_dropped, wants_a, wants_b, *_ = ctx.needs_input_grad
        form: _Form = ctx.form
        routing = Routing(*indices)
        grad_x = None
        grad_weight = None
        grad_dropped = None
        grad_a = None
        grad_b = None

        grad_rows = form.rows_of_output(grad, routing)
        if wants_x:
            grad_x = form.input_of_rows(routing.multiply(grad_rows, form.matrices(weight, grad.dtype).mT), routing)
        if wants_weight and form.is_transposed:
            grad_weight = routing.multiply(form.rows_of_input(x, routing).T, grad_rows)
        elif wants_weight:
            grad_weight = routing.multiply(grad_rows.T, form.rows_of_input(x, routing))

        if lora_a is not None:
            grad_low_rank = routing.multiply(grad_rows, lora_b)
            if wants_b:
                grad_b = routing.multiply(grad_rows.T, low_rank)
            del grad_rows
            if wants_a:
                grad_a = routing.multiply(grad_low_rank.T, form.rows_of_input(dropped, routing))
            if wants_dropped:
                grad_dropped = form.input_of_rows(routing.multiply(grad_low_rank, lora_a), routing)
        grad_routing = [None] * len(routing)
        return grad_x, grad_weight, grad_dropped, grad_a, grad_b, None, None, *grad_routing


@compiled
def _add_up_rows(places: Tensor, rows: Tensor) -> Tensor:
    """Each token gathers its rows, where a scatter would add in 16 bits and in no fixed order."""
    total = rows[places[:, 0]].to(accumulator_dtype(rows.dtype))
    for pick in range(1, places.shape[1]):
        total = total + rows[places[:, pick]]
    return total.to(rows.dtype)
