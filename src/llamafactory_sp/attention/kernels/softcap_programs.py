"""The Triton programs of `softcap.py`. Tensors are contiguous: [T, heads, width], or [T, heads] for the statistics.

The grid is tiles x heads x blocks. Products take 16-bit operands, and every sum is float32. Each program owns the rows
that it writes, so there are no atomics and the results are deterministic.
"""

# mypy: ignore-errors

import triton
import triton.language as tl

_MASK_SETTINGS = ("behind", "ahead")  # one compilation serves every mask


@triton.jit
def _run_of_block(cu_seqlens):
    """Return the first token of this program's block, and its count of tokens."""
    start = tl.load(cu_seqlens + tl.program_id(2))
    return start, tl.load(cu_seqlens + tl.program_id(2) + 1) - start


@triton.jit
def _tile_of(start, offsets, length, head, heads: tl.constexpr, width: tl.constexpr, tile_width: tl.constexpr):
    """Return the places of one head of some tokens of a block, and which of them exist."""
    columns = tl.arange(0, tile_width)
    places = ((start + offsets) * heads + head)[:, None] * width + columns[None, :]
    return places, (offsets < length)[:, None] & (columns < width)[None, :]


@triton.jit
def _squashed(products, scale, softcap):
    """Return the scores over the softcap: the tanh, written as a sigmoid."""
    return 2 * tl.sigmoid(products * (2 * scale / softcap)) - 1


@triton.jit
def _sees(query_at, key_at, key_count, behind, ahead):
    return (key_at < key_count) & (key_at - query_at <= ahead) & (query_at - key_at <= behind)


@triton.jit(do_not_specialize=_MASK_SETTINGS)
def softcap_attention_forward(
    query, key, value, output, lse,
    cu_seqlens_q, cu_seqlens_k, behind, ahead, scale, softcap,
    num_heads: tl.constexpr, num_kv_heads: tl.constexpr, width: tl.constexpr,
    tile_width: tl.constexpr, tile_queries: tl.constexpr, tile_keys: tl.constexpr,
):  # fmt: skip
    query_start, query_count = _run_of_block(cu_seqlens_q)
    key_start, key_count = _run_of_block(cu_seqlens_k)
    # The last queries of a causal block have the most work, so they start first.
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * tile_queries
    if first >= query_count:
        return
    head = tl.program_id(1)
    kv_head = head // (num_heads // num_kv_heads)
    query_at = first + tl.arange(0, tile_queries)
    query_places, is_query = _tile_of(query_start, query_at, query_count, head, num_heads, width, tile_width)
    queries = tl.load(query + query_places, is_query, 0.0)

    # No score is lower. Minus infinity would give NaN for a query whose window misses the first tile.
    largest = tl.zeros([tile_queries], tl.float32) - softcap
    weight_sum = tl.zeros([tile_queries], tl.float32)
    summed = tl.zeros([tile_queries, tile_width], tl.float32)
    for first_key in range(
        tl.maximum(first - behind, 0), tl.minimum(first + tile_queries + ahead, key_count), tile_keys
    ):
        key_at = first_key + tl.arange(0, tile_keys)
        key_places, is_key = _tile_of(key_start, key_at, key_count, kv_head, num_kv_heads, width, tile_width)
        keys = tl.load(key + key_places, is_key, 0.0)
        values = tl.load(value + key_places, is_key, 0.0)
        scores = softcap * _squashed(tl.dot(queries, tl.trans(keys)), scale, softcap)
        scores = tl.where(_sees(query_at[:, None], key_at[None, :], key_count, behind, ahead), scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp(scores - new_largest[:, None])
        shrinkage = tl.exp(largest - new_largest)
        weight_sum = weight_sum * shrinkage + tl.sum(weights, 1)
        summed = tl.dot(weights.to(values.dtype), values, summed * shrinkage[:, None])
        largest = new_largest

    tl.store(output + query_places, (summed / weight_sum[:, None]).to(queries.dtype), is_query)
    tl.store(lse + (query_start + query_at) * num_heads + head, largest + tl.log(weight_sum), query_at < query_count)


@triton.jit(do_not_specialize=_MASK_SETTINGS)
def softcap_attention_query_gradient(
    query, key, value, output, lse, dout, expected_grad, grad_query,
    cu_seqlens_q, cu_seqlens_k, behind, ahead, scale, softcap,
    num_heads: tl.constexpr, num_kv_heads: tl.constexpr, width: tl.constexpr,
    tile_width: tl.constexpr, tile_queries: tl.constexpr, tile_keys: tl.constexpr,
):  # fmt: skip
    """Also write `expected_grad`: for each query, the mean of its weights' gradients under those weights."""
    query_start, query_count = _run_of_block(cu_seqlens_q)
    key_start, key_count = _run_of_block(cu_seqlens_k)
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * tile_queries
    if first >= query_count:
        return
    head = tl.program_id(1)
    kv_head = head // (num_heads // num_kv_heads)
    query_at = first + tl.arange(0, tile_queries)
    query_places, is_query = _tile_of(query_start, query_at, query_count, head, num_heads, width, tile_width)
    queries = tl.load(query + query_places, is_query, 0.0)
    douts = tl.load(dout + query_places, is_query, 0.0)
    rows = (query_start + query_at) * num_heads + head
    lses = tl.load(lse + rows, query_at < query_count, float("inf"))
    expected = tl.sum(douts.to(tl.float32) * tl.load(output + query_places, is_query, 0.0).to(tl.float32), 1)
    tl.store(expected_grad + rows, expected, query_at < query_count)

    summed = tl.zeros([tile_queries, tile_width], tl.float32)
    for first_key in range(
        tl.maximum(first - behind, 0), tl.minimum(first + tile_queries + ahead, key_count), tile_keys
    ):
        key_at = first_key + tl.arange(0, tile_keys)
        key_places, is_key = _tile_of(key_start, key_at, key_count, kv_head, num_kv_heads, width, tile_width)
        keys = tl.load(key + key_places, is_key, 0.0)
        values = tl.load(value + key_places, is_key, 0.0)
        squashed = _squashed(tl.dot(queries, tl.trans(keys)), scale, softcap)
        sees = _sees(query_at[:, None], key_at[None, :], key_count, behind, ahead)
        weights = tl.exp(tl.where(sees, softcap * squashed - lses[:, None], float("-inf")))
        grad_scores = weights * (tl.dot(douts, tl.trans(values)) - expected[:, None]) * (1 - squashed * squashed)
        summed = tl.dot(grad_scores.to(keys.dtype), keys, summed)

    tl.store(grad_query + query_places, (summed * scale).to(queries.dtype), is_query)


@triton.jit(do_not_specialize=_MASK_SETTINGS)
def softcap_attention_key_gradients(
    query, key, value, lse, dout, expected_grad, grad_key, grad_value,
    cu_seqlens_q, cu_seqlens_k, behind, ahead, scale, softcap,
    num_heads: tl.constexpr, num_kv_heads: tl.constexpr, width: tl.constexpr,
    tile_width: tl.constexpr, tile_queries: tl.constexpr, tile_keys: tl.constexpr,
):  # fmt: skip
    """Here the scores are keys x queries. The sums run over all query heads that share the KV head."""
    query_start, query_count = _run_of_block(cu_seqlens_q)
    key_start, key_count = _run_of_block(cu_seqlens_k)
    first = tl.program_id(0) * tile_keys
    if first >= key_count:
        return
    kv_head = tl.program_id(1)
    key_at = first + tl.arange(0, tile_keys)
    key_places, is_key = _tile_of(key_start, key_at, key_count, kv_head, num_kv_heads, width, tile_width)
    keys = tl.load(key + key_places, is_key, 0.0)
    values = tl.load(value + key_places, is_key, 0.0)

    key_sum = tl.zeros([tile_keys, tile_width], tl.float32)
    value_sum = tl.zeros([tile_keys, tile_width], tl.float32)
    query_stop = tl.minimum(first + tile_keys + behind, query_count)
    for sharer in range(num_heads // num_kv_heads):
        head = kv_head * (num_heads // num_kv_heads) + sharer
        for first_query in range(tl.maximum(first - ahead, 0), query_stop, tile_queries):
            query_at = first_query + tl.arange(0, tile_queries)
            query_places, is_query = _tile_of(query_start, query_at, query_count, head, num_heads, width, tile_width)
            queries = tl.load(query + query_places, is_query, 0.0)
            douts = tl.load(dout + query_places, is_query, 0.0)
            rows = (query_start + query_at) * num_heads + head
            lses = tl.load(lse + rows, query_at < query_count, float("inf"))  # which gives a missing query no weight
            expected = tl.load(expected_grad + rows, query_at < query_count, 0.0)
            squashed = _squashed(tl.dot(keys, tl.trans(queries)), scale, softcap)
            sees = _sees(query_at[None, :], key_at[:, None], key_count, behind, ahead)
            weights = tl.exp(tl.where(sees, softcap * squashed - lses[None, :], float("-inf")))
            value_sum = tl.dot(weights.to(douts.dtype), douts, value_sum)
            grad_scores = weights * (tl.dot(values, tl.trans(douts)) - expected[None, :]) * (1 - squashed * squashed)
            key_sum = tl.dot(grad_scores.to(queries.dtype), queries, key_sum)

    tl.store(grad_key + key_places, (key_sum * scale).to(keys.dtype), is_key)
    tl.store(grad_value + key_places, value_sum.to(values.dtype), is_key)
