"""The least arithmetic of a step, worked out from the model's sizes and from no trace.

A product of a token with a weight takes two operations for each of the weight's elements. A step needs one for the
output, one for the input's gradient and, if the weight is trained, one for the weight's gradient.
"""

from benchmarks.roofline.cases import IMAGE_SIDE, LORA_RANK
from tests.support.traced.ledger import Kernel, Step

# Attention's rates are quoted for five products in backward, against two in forward.
_BACKWARD_OVER_FORWARD = 2.5


def floor_step(case, folder, labelled_tokens):
    """Return one rank's share of a step that recomputes nothing, moves no memory and attends at cuDNN's rate."""
    model = _stock_model(case, folder)
    decoder = model.get_decoder()
    passes = 2 if case.uses_lora else 3
    products = 2 * passes * labelled_tokens * model.get_output_embeddings().weight.numel()
    products += 2 * passes * case.tokens * _weights_per_token(decoder.layers, decoder.config)
    if case.uses_lora:
        products += 2 * 3 * case.tokens * _adapter_weights(decoder.layers, case.model.lora_targets)
        products -= 2 * case.tokens * _weights_on_embeddings(decoder.layers[0])
    forward = sum(_attention_flops(layer, case.tokens) for layer in decoder.layers)
    backward = _BACKWARD_OVER_FORWARD * forward
    if case.images:  # the tower is frozen, and so has no backward pass
        products += case.images * _tower_products(model.model.visual)
        forward += case.images * _tower_attention(model.config.vision_config)

    flops = {"product": products, "cudnn forward": forward, "cudnn backward": backward}
    return Step([Kernel("floor", "", kind, 0, total / case.sequence_parallel_size) for kind, total in flops.items()])


def _stock_model(case, folder):
    import torch
    import transformers

    model_class = transformers.AutoModelForImageTextToText if case.images else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        return model_class.from_config(transformers.AutoConfig.from_pretrained(folder))


def _weights_per_token(layers, config):
    """Count the elements of the matrices that one token meets."""
    total = 0
    for name, weight in layers.named_parameters():
        if ".experts." in name:
            total += weight[0].numel() * config.num_experts_per_tok
        elif weight.ndim == 2:
            total += weight.numel()
    return total


def _adapter_weights(layers, targets):
    adapted = [module for name, module in layers.named_modules() if name.rpartition(".")[2] in targets]
    return sum(LORA_RANK * (module.in_features + module.out_features) for module in adapted)


def _weights_on_embeddings(first_layer):
    """Count the weights that read the frozen embeddings, which need no gradient."""
    readers = ("q_proj", "k_proj", "v_proj", "in_proj")
    return sum(weight.numel() for name, weight in first_layer.named_parameters() if any(one in name for one in readers))


def _attention_flops(layer, tokens):
    """Count the forward pass. The card counts no arithmetic for a recurrent layer's scan, so neither does the floor."""
    attention = getattr(layer, "self_attn", None)
    if attention is None:
        return 0
    window = min(getattr(attention, "sliding_window", None) or tokens, tokens)
    pairs = tokens * window - window**2 / 2
    return 2 * 2 * pairs * attention.o_proj.in_features


def _tower_products(tower):
    """Count one image in Qwen2.5-VL's tower."""
    patches = (IMAGE_SIDE // tower.config.patch_size) ** 2
    per_patch = tower.patch_embed.proj.weight.numel() + _weights_per_token(tower.blocks, tower.config)
    merged_patches = patches // tower.config.spatial_merge_size**2
    return 2 * (patches * per_patch + merged_patches * _weights_per_token(tower.merger, tower.config))


def _tower_attention(config):
    """Count one image. A few layers see all of it, and the others square windows, which its edges cut short."""
    side = IMAGE_SIDE // config.patch_size
    window_side = config.window_size // config.patch_size
    whole_windows, rest = divmod(side, window_side)
    pairs_in_windows = (whole_windows * window_side**2 + rest**2) ** 2
    full_layers = len(config.fullatt_block_indexes)
    pairs = full_layers * side**4 + (config.depth - full_layers) * pairs_in_windows
    return 2 * 2 * pairs * config.hidden_size
