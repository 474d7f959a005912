"""The arithmetic and the memory traffic of torch's operators on a GPU."""

from tests.support.traced import private
from tests.support.traced.private import tensors_in

FUSED_IN_TWO_PASSES = ("_score_in_place",)
"""Compiled functions that loop twice over their first input, whose rows are too long to stay in the cache."""
_CACHED_ROW = 1024
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_grouped_mm")
_GATHERS = ("embedding", "index", "index_select", "gather")
_SCATTERS = ("index_add_", "index_copy_", "index_put_", "_index_put_impl_", "scatter_add_", "scatter_")
_OVERWRITES = ("copy_", "fill_", "zero_", "_foreach_copy_", "normal_", "uniform_")
# An argument that has a row for each token and chosen expert, and how many of an expert's matrices a row meets.
_LIGER_EXPERT_PRODUCTS = {
    "_fused_up_proj_swiglu_kernel": ("pre_act_ptr", 2),
    "_fused_down_proj_kernel": ("post_act_ptr", 1),
    "_moe_bwd_down_proj_kernel": ("pre_act_ptr", 1),
    "_moe_bwd_dW2_kernel": ("weighted_act_ptr", 1),
    "_moe_bwd_dX_expanded_kernel": ("d_pre_act_ptr", 2),
    "_moe_bwd_dW1_kernel": ("d_pre_act_ptr", 2),
}
# The rate that our softcap kernels are assumed to reach, and how many products of the scores' size each makes.
_SOFTCAP_PRODUCTS = {
    "softcap_attention_forward": ("flash forward", 2),
    "softcap_attention_query_gradient": ("flash backward", 3),
    "softcap_attention_key_gradients": ("flash backward", 4),
}
# The kind of each program of sparse attention, and how many products it makes with the keys and with the values.
_SPARSE_PRODUCTS = {
    "sparse_attention_forward": ("sparse forward", 1, 1),
    "sparse_attention_query_gradient": ("sparse backward", 2, 1),
    "sparse_attention_table_gradient": ("sparse backward", 2, 2),
}


def bytes_of(tensors):
    """What a kernel moves for them. An expanded dimension counts once."""
    total = 0
    for tensor in tensors:
        count = tensor.element_size()
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
            count *= length if stride else min(length, 1)
        total += count
    return total


def memory_traffic(operator, named, fresh):
    """`named` holds the arguments, and `fresh` the results that were allocated."""
    name = private.name_of(operator)
    read = tensors_in(named)
    # The fused optimizers declare their gradients as written, which they are only under a loss scale.
    written = tensors_in([named.get(one) for one in private.written_arguments(operator) if one != "grads"])
    if operator.namespace == "fsdp":  # it copies into, or out of, one part of a collective's buffer
        source = bytes_of(tensors_in(next(iter(named.values()))))
        return source + min(bytes_of(written), 2 * source)
    if name == "topk" and read[0].shape[-1] > _CACHED_ROW:  # a pass for each byte of a value, and one to collect
        return (read[0].element_size() + 1) * bytes_of(read) + bytes_of(fresh)
    if name in _GATHERS:
        return 2 * bytes_of(fresh)
    if name in _SCATTERS:
        return (3 if "add" in name else 2) * bytes_of(read[-1:])
    if name.endswith("_like") or name.startswith("new_"):
        return bytes_of(fresh)
    if "out" in named and written:
        read = tensors_in({key: value for key, value in named.items() if key != "out"})
    elif name in _OVERWRITES:
        read = [tensor for tensor in read if all(tensor is not target for target in written)]
    return bytes_of(read + written + fresh)


def arithmetic(operator, named, results, values_of):
    """Returns the kind, the operations and the type of a product, a convolution or attention, or else None."""
    name = private.name_of(operator)
    if name.rstrip("_") in _PRODUCTS:
        left, right = tensors_in(named)[1:3] if "add" in name else tensors_in(named)[:2]
        return "product", 2 * left.numel() * (right.shape[-1] if right.ndim > 1 else 1), left.dtype
    if name == "convolution":
        return "product", 2 * results[0].numel() * named["weight"].shape[1:].numel(), named["weight"].dtype
    if name == "convolution_backward":
        each = 2 * named["grad_output"].numel() * named["weight"].shape[1:].numel()
        return "product", each * sum(named["output_mask"][:2]), named["weight"].dtype
    if "_attention" in name:
        return _attention(name, named, values_of)
    return None


def _attention(name, named, values_of):
    query, key, value = named["query"], named["key"], named["value"]
    tokens_axis, heads_axis = (-2, -3) if name.startswith("_scaled_dot") else (-3, -2)
    query_bounds = named.get("cum_seq_q", named.get("cu_seqlens_q"))
    if query_bounds is None:
        batch = query.shape[0] if query.ndim == 4 else 1
        blocks = [(query.shape[tokens_axis], key.shape[tokens_axis])] * batch
    else:
        key_bounds = named.get("cum_seq_k", named.get("cu_seqlens_k"))
        lengths = (values_of(bounds).diff().tolist() for bounds in (query_bounds, key_bounds))
        blocks = zip(*lengths, strict=True)
    is_causal = named.get("is_causal") or named.get("custom_mask_type")
    reach = named.get("window_size_left")
    window = reach + 1 if reach is not None and reach >= 0 else named.get("window_size")
    pairs = sum(_pairs(queries, keys, is_causal, window) for queries, keys in blocks)

    is_backward = "backward" in name
    # Forward has the scores and the output. Backward has the scores again, and four gradients.
    widths = 3 * query.shape[-1] + 2 * value.shape[-1] if is_backward else query.shape[-1] + value.shape[-1]
    library = next(library for library in ("cudnn", "flash", "efficient") if library in name)
    kind = f"{library} {'backward' if is_backward else 'forward'}"
    return kind, 2 * pairs * query.shape[heads_axis] * widths, query.dtype


def _pairs(queries, keys, is_causal, window):
    """Return the area of the scores that a kernel computes. The last query stands at the last key."""

    def triangle(side):
        return max(side, 0) ** 2 / 2

    def older_than(distance):
        return triangle(keys - distance) - triangle(keys - distance - queries)

    seen = older_than(0) if is_causal else queries * keys
    return int(seen - older_than(window) if window else seen)


def triton_arithmetic(name, arguments, values_of):
    """Return the kind and the operations of a Triton kernel, whose `arguments` are given by name."""
    if name in _LIGER_EXPERT_PRODUCTS:
        rows, matrices = _LIGER_EXPERT_PRODUCTS[name]
        return "product", 2 * len(arguments[rows]) * matrices * arguments["H_dim"] * arguments["I_dim"]
    if name in _SOFTCAP_PRODUCTS:
        kind, products = _SOFTCAP_PRODUCTS[name]
        lengths = (values_of(arguments[bounds]).diff().tolist() for bounds in ("cu_seqlens_q", "cu_seqlens_k"))
        blocks = zip(*lengths, strict=True)
        pairs = sum(_pairs(*block, arguments["ahead"] == 0, arguments["behind"] + 1) for block in blocks)
        return kind, 2 * products * pairs * arguments["num_heads"] * arguments["head_dim"]
    if name in _SPARSE_PRODUCTS:  # the picks are unknown, so every query counts as having the most
        kind, with_keys, with_values = _SPARSE_PRODUCTS[name]
        tokens, heads, key_dim = arguments["query"].shape
        widths = with_keys * key_dim + with_values * arguments["value_dim"]
        rows = -(-arguments["group_size"] // arguments["tile_heads"]) * arguments["tile_heads"]  # with the padding
        return kind, 2 * tokens * arguments["most_picks"] * (heads // arguments["group_size"]) * rows * widths
    if name == "index_scores":
        return "index scores", 2 * arguments["query"].numel() * arguments["num_keys"]
    return "memory", 0


def picked_traffic(name, arguments):
    """Return the bytes that a program of sparse attention moves of each table, if no picked row is in the cache."""
    if name not in _SPARSE_PRODUCTS:
        return {}
    passes = {"table": 1, "grad_table": 2}
    picks = arguments["picks"].numel()
    return {
        one: passes[one] * picks * arguments[one].nbytes // len(arguments[one]) for one in passes.keys() & arguments
    }


def bytes_sent(name, tensors, ranks):
    """What leaves this rank in a collective, by the ring algorithms."""
    largest = max(tensor.nbytes for tensor in tensors)
    if name == "send" or name.startswith("broadcast"):
        return largest
    if name == "all_gather_into_tensor":  # the functional form, which takes the shard alone
        return largest * (ranks - 1)
    passes = 2 if name.replace("_", "").startswith("allreduce") else 1
    if "coalesced" in name:
        largest = sum(tensor.nbytes for tensor in tensors) * ranks // (ranks + 1)  # inputs and outputs are both here
    return passes * largest * (ranks - 1) // ranks
