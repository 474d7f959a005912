"""The Triton programs of `softcap.py`: flash attention's forward pass, and its backward pass in two parts.

The grid is tiles x heads x blocks. A program owns one tile of queries or of keys, and loops over the tiles of the other
side. It alone writes those rows, so there are no atomics and the results are deterministic.

Tensors are contiguous: [T, heads, head_dim], or [T, heads] for the statistics. A name that ends in `_at` holds offsets
within a block, and one that ends in `_index` holds flat indices into a tensor. Products take 16-bit operands, and every
sum is float32.
"""

# mypy: ignore-errors

import triton
import triton.language as tl

_MASK_ARGUMENTS = ("behind", "ahead")  # they are not specialised on, so one compilation serves every mask


@triton.jit
def _block_bounds(cu_seqlens):
    """Return the first token of this program's block, and its count of tokens."""
    start = tl.load(cu_seqlens + tl.program_id(2))
    stop = tl.load(cu_seqlens + tl.program_id(2) + 1)
    return start, stop - start


@triton.jit
def _own_queries(num_heads: tl.constexpr, num_kv_heads: tl.constexpr, tile_queries: tl.constexpr):
    """Return the first query, the head and the KV head of a program that owns a tile of queries."""
    # The last queries of a causal block have the most work, so they start first.
    first_query = (tl.num_programs(0) - 1 - tl.program_id(0)) * tile_queries
    head = tl.program_id(1)
    return first_query, head, head // (num_heads // num_kv_heads)


@triton.jit
def _tile_index(start, token_at, count, head, heads: tl.constexpr, head_dim: tl.constexpr, tile_dim: tl.constexpr):
    """Return the indices [tokens, tile_dim] of one head of some tokens of a block, and which of them exist."""
    columns = tl.arange(0, tile_dim)
    index = ((start + token_at) * heads + head)[:, None] * head_dim + columns[None, :]
    exists = (token_at < count)[:, None] & (columns < head_dim)[None, :]
    return index, exists


@triton.jit
def _load_pair(
    first, second, start, token_at, count, head, heads: tl.constexpr, head_dim: tl.constexpr, tile_dim: tl.constexpr
):
    """Return the same tile of two tensors, such as keys and values. It is zero where the block has no element."""
    index, exists = _tile_index(start, token_at, count, head, heads, head_dim, tile_dim)
    return tl.load(first + index, exists, 0.0), tl.load(second + index, exists, 0.0)


@triton.jit
def _visible_range(first, tile: tl.constexpr, before, after, count):
    """Return the start and the stop of the other side's tokens that a tile meets, from `before` it to `after` it."""
    return tl.maximum(first - before, 0), tl.minimum(first + tile + after, count)


@triton.jit
def _is_visible(query_at, key_at, key_count, behind, ahead):
    return (key_at < key_count) & (key_at - query_at <= ahead) & (query_at - key_at <= behind)


@triton.jit
def _tanh_of_scores(products, scale, softcap):
    """Return tanh(products x scale / softcap), written as a sigmoid. The scores are this times the softcap."""
    return 2 * tl.sigmoid(products * (2 * scale / softcap)) - 1


@triton.jit
def _weights(tanh, is_visible, lses, softcap):
    """Return the softmax weights of a tile, from the log-sum-exp over all keys."""
    return tl.exp(tl.where(is_visible, softcap * tanh - lses, float("-inf")))


@triton.jit
def _grad_scores(weights, grad_weights, expected, tanh):
    """Return the gradient of the scaled products: back through the softmax, and then through the tanh."""
    return weights * (grad_weights - expected) * (1 - tanh * tanh)


@triton.jit(do_not_specialize=_MASK_ARGUMENTS)
def softcap_attention_forward(
    query, key, value, output, lse,
    cu_seqlens_q, cu_seqlens_k, behind, ahead, scale, softcap,
    num_heads: tl.constexpr, num_kv_heads: tl.constexpr, head_dim: tl.constexpr,
    tile_dim: tl.constexpr, tile_queries: tl.constexpr, tile_keys: tl.constexpr,
):  # fmt: skip
    """Write `output` and `lse` for a tile of queries, with an online softmax over the tiles of keys."""
    query_start, query_count = _block_bounds(cu_seqlens_q)
    key_start, key_count = _block_bounds(cu_seqlens_k)
    first_query, head, kv_head = _own_queries(num_heads, num_kv_heads, tile_queries)
    if first_query >= query_count:
        return
    query_at = first_query + tl.arange(0, tile_queries)
    query_index, is_query = _tile_index(query_start, query_at, query_count, head, num_heads, head_dim, tile_dim)
    queries = tl.load(query + query_index, is_query, 0.0)

    # No score is lower. Minus infinity would give NaN for a query whose window misses the first tile.
    max_score = tl.zeros([tile_queries], tl.float32) - softcap
    weight_sum = tl.zeros([tile_queries], tl.float32)
    output_sum = tl.zeros([tile_queries, tile_dim], tl.float32)
    visible_start, visible_stop = _visible_range(first_query, tile_queries, behind, ahead, key_count)
    for first_key in range(visible_start, visible_stop, tile_keys):
        key_at = first_key + tl.arange(0, tile_keys)
        keys, values = _load_pair(key, value, key_start, key_at, key_count, kv_head, num_kv_heads, head_dim, tile_dim)
        scores = softcap * _tanh_of_scores(tl.dot(queries, tl.trans(keys)), scale, softcap)
        is_visible = _is_visible(query_at[:, None], key_at[None, :], key_count, behind, ahead)
        scores = tl.where(is_visible, scores, float("-inf"))
        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp(scores - new_max_score[:, None])
        rescale = tl.exp(max_score - new_max_score)
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        output_sum = tl.dot(weights.to(values.dtype), values, output_sum * rescale[:, None])
        max_score = new_max_score

    tl.store(output + query_index, (output_sum / weight_sum[:, None]).to(queries.dtype), is_query)
    row_index = (query_start + query_at) * num_heads + head
    tl.store(lse + row_index, max_score + tl.log(weight_sum), query_at < query_count)


@triton.jit(do_not_specialize=_MASK_ARGUMENTS)
def softcap_attention_query_gradient(
    query, key, value, output, lse, dout, expected_grad, grad_query,
    cu_seqlens_q, cu_seqlens_k, behind, ahead, scale, softcap,
    num_heads: tl.constexpr, num_kv_heads: tl.constexpr, head_dim: tl.constexpr,
    tile_dim: tl.constexpr, tile_queries: tl.constexpr, tile_keys: tl.constexpr,
):  # fmt: skip
    """Write `grad_query` for a tile of queries, and `expected_grad`: the weighted mean of their weights' gradients."""
    query_start, query_count = _block_bounds(cu_seqlens_q)
    key_start, key_count = _block_bounds(cu_seqlens_k)
    first_query, head, kv_head = _own_queries(num_heads, num_kv_heads, tile_queries)
    if first_query >= query_count:
        return
    query_at = first_query + tl.arange(0, tile_queries)
    query_index, is_query = _tile_index(query_start, query_at, query_count, head, num_heads, head_dim, tile_dim)
    queries = tl.load(query + query_index, is_query, 0.0)
    douts = tl.load(dout + query_index, is_query, 0.0)
    row_index = (query_start + query_at) * num_heads + head
    lses = tl.load(lse + row_index, query_at < query_count, float("inf"))
    expected = tl.sum(douts.to(tl.float32) * tl.load(output + query_index, is_query, 0.0).to(tl.float32), 1)
    tl.store(expected_grad + row_index, expected, query_at < query_count)

    query_sum = tl.zeros([tile_queries, tile_dim], tl.float32)
    visible_start, visible_stop = _visible_range(first_query, tile_queries, behind, ahead, key_count)
    for first_key in range(visible_start, visible_stop, tile_keys):
        key_at = first_key + tl.arange(0, tile_keys)
        keys, values = _load_pair(key, value, key_start, key_at, key_count, kv_head, num_kv_heads, head_dim, tile_dim)
        tanh = _tanh_of_scores(tl.dot(queries, tl.trans(keys)), scale, softcap)
        is_visible = _is_visible(query_at[:, None], key_at[None, :], key_count, behind, ahead)
        weights = _weights(tanh, is_visible, lses[:, None], softcap)
        grad_scores = _grad_scores(weights, tl.dot(douts, tl.trans(values)), expected[:, None], tanh)
        query_sum = tl.dot(grad_scores.to(keys.dtype), keys, query_sum)

    tl.store(grad_query + query_index, (query_sum * scale).to(queries.dtype), is_query)


@triton.jit(do_not_specialize=_MASK_ARGUMENTS)
def softcap_attention_key_gradients(
    query, key, value, lse, dout, expected_grad, grad_key, grad_value,
    cu_seqlens_q, cu_seqlens_k, behind, ahead, scale, softcap,
    num_heads: tl.constexpr, num_kv_heads: tl.constexpr, head_dim: tl.constexpr,
    tile_dim: tl.constexpr, tile_queries: tl.constexpr, tile_keys: tl.constexpr,
):  # fmt: skip
    """Write `grad_key` and `grad_value` for a tile of keys, summed over all query heads that share the KV head.

    Here the scores are transposed: [keys, queries].
    """
    query_start, query_count = _block_bounds(cu_seqlens_q)
    key_start, key_count = _block_bounds(cu_seqlens_k)
    first_key = tl.program_id(0) * tile_keys
    if first_key >= key_count:
        return
    kv_head = tl.program_id(1)
    key_at = first_key + tl.arange(0, tile_keys)
    key_index, is_key = _tile_index(key_start, key_at, key_count, kv_head, num_kv_heads, head_dim, tile_dim)
    keys = tl.load(key + key_index, is_key, 0.0)
    values = tl.load(value + key_index, is_key, 0.0)

    key_sum = tl.zeros([tile_keys, tile_dim], tl.float32)
    value_sum = tl.zeros([tile_keys, tile_dim], tl.float32)
    visible_start, visible_stop = _visible_range(first_key, tile_keys, ahead, behind, query_count)
    for head_in_group in range(num_heads // num_kv_heads):
        head = kv_head * (num_heads // num_kv_heads) + head_in_group
        for first_query in range(visible_start, visible_stop, tile_queries):
            query_at = first_query + tl.arange(0, tile_queries)
            queries, douts = _load_pair(
                query, dout, query_start, query_at, query_count, head, num_heads, head_dim, tile_dim
            )
            row_index = (query_start + query_at) * num_heads + head
            lses = tl.load(lse + row_index, query_at < query_count, float("inf"))  # so a missing query has no weight
            expected = tl.load(expected_grad + row_index, query_at < query_count, 0.0)
            tanh = _tanh_of_scores(tl.dot(keys, tl.trans(queries)), scale, softcap)
            is_visible = _is_visible(query_at[None, :], key_at[:, None], key_count, behind, ahead)
            weights = _weights(tanh, is_visible, lses[None, :], softcap)
            value_sum = tl.dot(weights.to(douts.dtype), douts, value_sum)
            grad_scores = _grad_scores(weights, tl.dot(values, tl.trans(douts)), expected[None, :], tanh)
            key_sum = tl.dot(grad_scores.to(queries.dtype), queries, key_sum)

    tl.store(grad_key + key_index, (key_sum * scale).to(keys.dtype), is_key)
    tl.store(grad_value + key_index, value_sum.to(values.dtype), is_key)
