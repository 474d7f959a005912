"""The arithmetic and the memory traffic of torch's operators on a GPU."""

from tests.support.traced import private
from tests.support.traced.private import tensors_in

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_grouped_mm")
_GATHERS = ("embedding", "index", "index_select", "gather")
_SCATTERS = ("index_add_", "index_copy_", "index_put_", "_index_put_impl_", "scatter_add_", "scatter_")
_OVERWRITES = ("copy_", "fill_", "zero_", "_foreach_copy_", "normal_", "uniform_")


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
    """Of a query and a key that it sees."""
    if not is_causal:
        return queries * keys
    beyond_window = max(queries - window, 0) if window else 0
    return (queries**2 - beyond_window**2) // 2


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
