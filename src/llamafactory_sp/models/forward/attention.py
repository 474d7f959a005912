"""Our attention as a function of transformers' attention interface, and switching one model over to it.

Between passes on a shard, the model's config names the attention that it came with. So its ordinary `forward` and
`generate` work as before.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from llamafactory_sp.attention.kernels.interface import Qkv, Softmax
from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.families import recurrent_forward
from llamafactory_sp.models.anatomy import language_body
from llamafactory_sp.models.forward.indexed import attend_to_picks, connect_indexed_layers
from llamafactory_sp.models.forward.masks import ATTENTION_NAME, StockMask
from llamafactory_sp.models.forward.reach import Unshardable
from llamafactory_sp.sharding.mask import Mask


class AttentionSwitch:
    """Gives a model's attention layers and recurrent layers our code, for passes on a shard only."""

    def __init__(self, model: PreTrainedModel) -> None:
        AttentionInterface.register(ATTENTION_NAME, _attend)
        AttentionMaskInterface.register(ATTENTION_NAME, StockMask)
        _share_configs_with_copies(model)
        self._configs = _configs_to_switch(model)
        self._is_on = False
        # Replacing `forward`, rather than wrapping the module, keeps the hooks of ZeRO-3 and FSDP2 around our code.
        for module in model.modules():
            ours = recurrent_forward(module)
            if ours:
                module.forward = partial(self._run_recurrent_layer, partial(ours, module), module.forward)
                module.register_forward_pre_hook(partial(_check_still_ours, module.forward))
        connect_indexed_layers(model)
        for module in language_body(model).modules():
            if _may_call_attention(module):
                forward = vars(module).get("forward") or partial(_forward_of_class, module)
                module.forward = partial(self._run_attention_layer, forward)

    @contextmanager
    def on(self) -> Iterator[None]:
        """Make the model's layers call our attention in here."""
        was_on = self._is_on
        earlier_names = [config._attn_implementation for config in self._configs]
        _set_attention_names(self._configs, [ATTENTION_NAME] * len(self._configs))
        self._is_on = True
        try:
            yield
        finally:
            self._is_on = was_on
            _set_attention_names(self._configs, earlier_names)

    def _run_attention_layer(self, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Switch over again if activation checkpointing is recomputing the layer, long after the forward pass."""
        if self._is_on or "shard_attention" not in kwargs:
            return forward(*args, **kwargs)
        with self.on():
            return forward(*args, **kwargs)

    def _run_recurrent_layer(
        self, ours: Callable[..., Tensor], stock: Callable[..., Tensor], /, *args: object, **kwargs: object
    ) -> Tensor:
        if self._is_on or "shard_attention" in kwargs:
            return ours(*args, **kwargs)
        return stock(*args, **kwargs)


def _share_configs_with_copies(model: nn.Module) -> None:
    """Give PEFT's trained copy of a module the original's config. A copy of the config would never be switched."""
    for wrapper in model.modules():
        if not isinstance(wrapper, ModulesToSaveWrapper):
            continue
        for trained in wrapper.modules_to_save.values():
            for name, copied in trained.named_modules():
                if "config" in vars(copied):
                    copied.config = wrapper.original_module.get_submodule(name).config


def _configs_to_switch(model: PreTrainedModel) -> list[PreTrainedConfig]:
    """Return the configs that transformers changes when the language model is asked to use our attention."""
    text_config = model.config.get_text_config()
    configs = [text_config]
    configs += [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    configs = list({id(config): config for config in configs}.values())  # configs cannot be hashed
    stock_names = [config._attn_implementation for config in configs]
    model.set_attn_implementation(_for_text_alone(model.config, text_config))
    changed = [config for config in configs if config._attn_implementation == ATTENTION_NAME]
    _set_attention_names(configs, stock_names)
    return changed


def _set_attention_names(configs: list[PreTrainedConfig], names: list[str]) -> None:
    for config, name in zip(configs, names, strict=True):
        config._attn_implementation_internal = name  # the property's setter would change the towers' configs too


def _for_text_alone(config: PreTrainedConfig, text_config: PreTrainedConfig) -> str | dict:
    """Return our attention's name, nested as deep as the text's config lies. The towers keep their own attention."""
    nested = {}
    for name in config.sub_configs:
        sub_config = getattr(config, name)
        if sub_config:
            nested[name] = _for_text_alone(sub_config, text_config)
    if config is not text_config:
        return nested
    if not nested:
        return ATTENTION_NAME
    return nested | {"": ATTENTION_NAME}


def _may_call_attention(module: nn.Module) -> bool:
    """Return whether the module has a config to look its attention up in, and `**kwargs` to pass on to it."""
    if isinstance(module, PreTrainedModel) or not hasattr(module, "config") or recurrent_forward(module):
        return False
    parameters = inspect.signature(type(module).forward).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _forward_of_class(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    """Call the `forward` of the class that the module has now.

    FSDP2 later gives a decoder layer a subclass, and from then on only that one's `forward` checkpoints the layer.
    """
    return type(module).forward(module, *args, **kwargs)


def _check_still_ours(forward: Callable[..., Tensor], module: nn.Module, inputs: object) -> None:
    """Fail if other code has replaced a recurrent layer's forward. The stock one would be silently wrong on a shard."""
    assert module.forward is forward, "the forward was replaced"


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: StockMask | Tensor | None,
    *,
    shard_attention: MicroBatchAttention,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    query_scales: Tensor | None = None,
    indices: Tensor | None = None,
    **unused: object,
) -> tuple[Tensor, None]:
    """Attend over the whole group's tokens: [1, H, T/P, D] -> [1, T/P, H, D].

    `s_aux` holds the attention sinks, and `indices` the picks of an indexed layer.
    """
    if query_scales is not None:
        query = (query * query_scales[..., None]).to(query.dtype)
    if scaling is None:
        scaling = query.shape[-1] ** -0.5
    inputs = Qkv(_tokens_first(query), _tokens_first(key), _tokens_first(value))
    mask = _mask_of(attention_mask, sliding_window, shard_attention)
    if indices is None:
        output = shard_attention(module, inputs, Softmax(scaling, softcap), mask, s_aux)
    else:
        output = attend_to_picks(module, inputs, indices, shard_attention, scale=scaling, sinks=s_aux)
    return output[None], None


def _mask_of(stock_mask: StockMask | Tensor | None, window: int | None, shard_attention: MicroBatchAttention) -> Mask:
    if isinstance(stock_mask, Tensor):
        raise Unshardable("a mask that it builds itself")
    if stock_mask is None:
        return Mask(window)
    if not shard_attention.plan.longest_image and stock_mask.has_blocks:
        raise Unshardable("a mask with blocks of two-way attention that are not images")
    return stock_mask.meaning


def _tokens_first(heads: Tensor) -> Tensor:
    return heads.squeeze(0).transpose(0, 1)  # [1, H, T/P, D] -> [T/P, H, D]
