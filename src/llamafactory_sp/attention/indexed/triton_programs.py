"""The Triton programs of `triton_kernels.py`: attention over the picks, its backward pass in two parts, and the scores.

No two queries share their picks. So an attention program serves one token, and the rows of its products are the query
heads of one KV head. It loops over that token's real picks, whose number it finds in `counts`.

Triton's tiles are powers of two wide, so a key is taken in two pieces. Its *main* piece is the latent vector, which is
also the value, or else the whole key. The *rest* is the rotated end of a latent key, and may be empty.

Tensors are contiguous. A name that ends in `_index` holds flat indices, in 64 bits. Products take 16-bit operands, and
every sum is float32.
"""

# mypy: ignore-errors

import triton
import triton.language as tl


@triton.constexpr_function
def _padded(width):
    """Return the width of a tile that holds this many values. Triton's products need at least 16."""
    return max(1 << (width - 1).bit_length(), 16)


@triton.jit
def _tile(row_starts, is_row, width: tl.constexpr):
    """Return the addresses of `width` values from each start on, and which of them exist."""
    columns = tl.arange(0, _padded(width))
    return row_starts[:, None] + columns[None, :], is_row[:, None] & (columns < width)[None, :]


@triton.jit
def _load(row_starts, is_row, width: tl.constexpr):
    addresses, exists = _tile(row_starts, is_row, width)
    return tl.load(addresses, exists, 0.0)


@triton.jit
def _store(row_starts, is_row, width: tl.constexpr, values):
    addresses, exists = _tile(row_starts, is_row, width)
    tl.store(addresses, values.to(row_starts.dtype.element_ty), exists)


@triton.jit
def _add_atomically(row_starts, is_row, width: tl.constexpr, values):
    addresses, exists = _tile(row_starts, is_row, width)
    tl.atomic_add(addresses, values, exists, sem="relaxed")


@triton.jit
def _own_token(tiles_per_token):
    """Return this program's token, and which of its tiles. They run side by side, and so share what is in the cache."""
    return (tl.program_id(0) // tiles_per_token).to(tl.int64), tl.program_id(0) % tiles_per_token


@triton.jit
def _head_index(token, first, group_size: tl.constexpr, tile_heads: tl.constexpr):
    """Return the indices into [T, H] of a tile of this KV head's query heads, and which of them exist."""
    in_group = first + tl.arange(0, tile_heads)
    group = token * tl.num_programs(1) + tl.program_id(1)
    return group * group_size + in_group, in_group < group_size


@triton.jit
def _row_index(own_picks, first, count, row_width: tl.constexpr, tile_picks: tl.constexpr):
    """Return where this KV head starts in the table for a tile of picks, and which of them are real."""
    places = first + tl.arange(0, tile_picks)
    rows = tl.load(own_picks + places, places < count, 0).to(tl.int64)
    return (rows * tl.num_programs(1) + tl.program_id(1)) * row_width, places < count


@triton.jit
def _load_pieces(row_starts, is_row, main_dim: tl.constexpr, rest_dim: tl.constexpr):
    """Return the main piece and the rest of queries or keys. The compiler drops the load of an empty rest."""
    return _load(row_starts, is_row, main_dim), _load(row_starts + main_dim, is_row, rest_dim)


@triton.jit
def _load_values(row_starts, is_row, main_keys, value_start: tl.constexpr, value_dim: tl.constexpr):
    values = main_keys
    if value_start > 0:
        values = _load(row_starts + value_start, is_row, value_dim)
    return values


@triton.jit
def _products(left, left_rest, right, right_rest, rest_dim: tl.constexpr):
    """Return the product of each row on the left with each on the right."""
    products = tl.dot(left, tl.trans(right))
    if rest_dim > 0:
        products = tl.dot(left_rest, tl.trans(right_rest), products)
    return products


@triton.jit
def _back_through_softmax(scores, is_pick, lses, douts, values, expected):
    """Return the softmax weights of a tile, from the log-sum-exp over all picks, and the gradient of its scores."""
    weights = tl.exp(tl.where(is_pick[None, :], scores - lses[:, None], float("-inf")))
    return weights, weights * (tl.dot(douts, tl.trans(values)) - expected[:, None])


@triton.jit
def sparse_attention_forward(
    query, table, picks, counts, output, lse, scale,
    group_size: tl.constexpr, main_dim: tl.constexpr, rest_dim: tl.constexpr,
    value_start: tl.constexpr, value_dim: tl.constexpr, row_width: tl.constexpr,
    most_picks: tl.constexpr, tile_heads: tl.constexpr, tile_picks: tl.constexpr,
):  # fmt: skip
    """Write `output` and `lse` for a tile of one token's heads, with an online softmax over the tiles of its picks."""
    token, tile = _own_token(tl.cdiv(group_size, tile_heads))
    head_index, is_head = _head_index(token, tile * tile_heads, group_size, tile_heads)
    queries, queries_rest = _load_pieces(query + head_index * (main_dim + rest_dim), is_head, main_dim, rest_dim)
    count = tl.load(counts + token)

    max_score = tl.full([tile_heads], float("-inf"), tl.float32)  # the first tile has a real pick, and so raises it
    weight_sum = tl.zeros([tile_heads], tl.float32)
    output_sum = tl.zeros([tile_heads, _padded(value_dim)], tl.float32)
    for first_pick in range(0, count, tile_picks):
        row_index, is_pick = _row_index(picks + token * most_picks, first_pick, count, row_width, tile_picks)
        keys, keys_rest = _load_pieces(table + row_index, is_pick, main_dim, rest_dim)
        values = _load_values(table + row_index, is_pick, keys, value_start, value_dim)
        scores = _products(queries, queries_rest, keys, keys_rest, rest_dim) * scale
        scores = tl.where(is_pick[None, :], scores, float("-inf"))
        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp(scores - new_max_score[:, None])
        rescale = tl.exp(max_score - new_max_score)
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        output_sum = tl.dot(weights.to(values.dtype), values, output_sum * rescale[:, None])
        max_score = new_max_score

    _store(output + head_index * value_dim, is_head, value_dim, output_sum / weight_sum[:, None])
    tl.store(lse + head_index, max_score + tl.log(weight_sum), is_head)


@triton.jit
def sparse_attention_query_gradient(
    query, table, picks, counts, output, lse, dout, expected_grad, grad_query, scale,
    group_size: tl.constexpr, main_dim: tl.constexpr, rest_dim: tl.constexpr,
    value_start: tl.constexpr, value_dim: tl.constexpr, row_width: tl.constexpr,
    most_picks: tl.constexpr, tile_heads: tl.constexpr, tile_picks: tl.constexpr,
):  # fmt: skip
    """Write `grad_query` for a tile of one token's heads, and `expected_grad`: the mean of their weights' gradients."""
    token, tile = _own_token(tl.cdiv(group_size, tile_heads))
    head_index, is_head = _head_index(token, tile * tile_heads, group_size, tile_heads)
    query_index = head_index * (main_dim + rest_dim)
    queries, queries_rest = _load_pieces(query + query_index, is_head, main_dim, rest_dim)
    douts = _load(dout + head_index * value_dim, is_head, value_dim)
    outputs = _load(output + head_index * value_dim, is_head, value_dim)
    expected = tl.sum(douts.to(tl.float32) * outputs.to(tl.float32), 1)
    tl.store(expected_grad + head_index, expected, is_head)
    lses = tl.load(lse + head_index, is_head, float("inf"))
    count = tl.load(counts + token)

    main_sum = tl.zeros([tile_heads, _padded(main_dim)], tl.float32)
    rest_sum = tl.zeros([tile_heads, _padded(rest_dim)], tl.float32)
    for first_pick in range(0, count, tile_picks):
        row_index, is_pick = _row_index(picks + token * most_picks, first_pick, count, row_width, tile_picks)
        keys, keys_rest = _load_pieces(table + row_index, is_pick, main_dim, rest_dim)
        values = _load_values(table + row_index, is_pick, keys, value_start, value_dim)
        scores = _products(queries, queries_rest, keys, keys_rest, rest_dim) * scale
        _, grad_scores = _back_through_softmax(scores, is_pick, lses, douts, values, expected)
        grad_scores = grad_scores.to(keys.dtype)
        main_sum = tl.dot(grad_scores, keys, main_sum)
        if rest_dim > 0:
            rest_sum = tl.dot(grad_scores, keys_rest, rest_sum)

    _store(grad_query + query_index, is_head, main_dim, main_sum * scale)
    if rest_dim > 0:
        _store(grad_query + query_index + main_dim, is_head, rest_dim, rest_sum * scale)


@triton.jit(do_not_specialize=["tiles_per_token"])
def sparse_attention_table_gradient(
    query, table, picks, counts, lse, dout, expected_grad, grad_table, tiles_per_token, scale,
    group_size: tl.constexpr, main_dim: tl.constexpr, rest_dim: tl.constexpr,
    value_start: tl.constexpr, value_dim: tl.constexpr, row_width: tl.constexpr,
    most_picks: tl.constexpr, tile_heads: tl.constexpr, tile_picks: tl.constexpr,
):  # fmt: skip
    """Add to `grad_table` for a tile of one token's picks.

    Other tokens pick the same rows, so it adds atomically. That is slow, so it sums over all the heads first.
    """
    token, tile = _own_token(tiles_per_token)
    count = tl.load(counts + token)
    if tile * tile_picks >= count:
        return
    row_index, is_pick = _row_index(picks + token * most_picks, tile * tile_picks, count, row_width, tile_picks)
    keys, keys_rest = _load_pieces(table + row_index, is_pick, main_dim, rest_dim)
    values = _load_values(table + row_index, is_pick, keys, value_start, value_dim)

    main_sum = tl.zeros([tile_picks, _padded(main_dim)], tl.float32)
    rest_sum = tl.zeros([tile_picks, _padded(rest_dim)], tl.float32)
    value_sum = tl.zeros([tile_picks, _padded(value_dim)], tl.float32)
    for first_head in range(0, group_size, tile_heads):
        head_index, is_head = _head_index(token, first_head, group_size, tile_heads)
        queries, queries_rest = _load_pieces(query + head_index * (main_dim + rest_dim), is_head, main_dim, rest_dim)
        douts = _load(dout + head_index * value_dim, is_head, value_dim)
        lses = tl.load(lse + head_index, is_head, float("inf"))  # so a missing head has no weight
        expected = tl.load(expected_grad + head_index, is_head, 0.0)
        scores = _products(queries, queries_rest, keys, keys_rest, rest_dim) * scale
        weights, grad_scores = _back_through_softmax(scores, is_pick, lses, douts, values, expected)
        grad_products = tl.trans((grad_scores * scale).to(keys.dtype))
        main_sum = tl.dot(grad_products, queries, main_sum)
        if rest_dim > 0:
            rest_sum = tl.dot(grad_products, queries_rest, rest_sum)
        if value_start > 0:
            value_sum = tl.dot(tl.trans(weights.to(keys.dtype)), douts, value_sum)
        else:
            main_sum = tl.dot(tl.trans(weights.to(keys.dtype)), douts, main_sum)

    _add_atomically(grad_table + row_index, is_pick, main_dim, main_sum)
    if rest_dim > 0:
        _add_atomically(grad_table + row_index + main_dim, is_pick, rest_dim, rest_sum)
    if value_start > 0:
        _add_atomically(grad_table + row_index + value_start, is_pick, value_dim, value_sum)


@triton.jit(do_not_specialize=["num_queries", "num_keys"])
def index_scores(
    query, weights, keys, scores, num_queries, num_keys, tie_break: tl.constexpr,
    num_heads: tl.constexpr, head_dim: tl.constexpr, tile_queries: tl.constexpr, tile_keys: tl.constexpr,
):  # fmt: skip
    """Write a tile of `scores`. It loops over the heads, so their own scores never leave the registers."""
    key_index = tl.program_id(0).to(tl.int64) * tile_keys + tl.arange(0, tile_keys)
    token_index = tl.program_id(1).to(tl.int64) * tile_queries + tl.arange(0, tile_queries)
    is_key = key_index < num_keys
    is_query = token_index < num_queries
    own_keys = _load(keys + key_index * head_dim, is_key, head_dim)

    total = tl.zeros([tile_queries, tile_keys], tl.float32)
    for head in range(num_heads):
        head_index = token_index * num_heads + head
        queries = _load(query + head_index * head_dim, is_query, head_dim)
        head_weights = tl.load(weights + head_index, is_query, 0.0)
        total += head_weights[:, None] * tl.maximum(tl.dot(queries, tl.trans(own_keys)), 0.0)

    total += key_index.to(tl.float32)[None, :] * tie_break
    score_index = token_index[:, None] * num_keys + key_index[None, :]
    tl.store(scores + score_index, total, is_query[:, None] & is_key[None, :])
