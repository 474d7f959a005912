"""The models and the settings that are compared, and the lead over TRL that each must reach."""

from dataclasses import dataclass, field, replace

from tests.support.traced import save_model

LORA_RANK = 8
IMAGE_SIDE = 756
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
_DELTA_RULE = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")


@dataclass(frozen=True)
class Model:
    title: str
    model_type: str
    layers: int
    layer_types: tuple[str, ...] = ()
    """The pattern that repeats, if the layers are of several kinds."""
    lora_targets: tuple[str, ...] = _ATTENTION + _MLP
    """The decoder's linear layers that both trainers adapt."""
    adapts_experts: bool = False
    """Whether they also adapt the routed experts."""
    tower: dict = field(default_factory=dict)
    sizes: dict = field(default_factory=dict)
    """Where it differs from the model that the traced tests have for its type."""

    def cut_to(self, layers):
        """Return a shallower model that still has every kind of layer."""
        layer_types = self.layer_types
        if layers < len(layer_types):
            layer_types = layer_types[-layers:]
        tower = self.tower and self.tower | {"depth": layers, "fullatt_block_indexes": [layers - 1]}
        return replace(self, layers=layers, layer_types=layer_types, tower=tower)

    def save(self, folder):
        """Write the config and the tokenizer, and return the folder's name."""
        settings = self.sizes | {"num_hidden_layers": self.layers}
        if self.layer_types:
            settings["layer_types"] = self.layer_types
        return save_model(folder, self.model_type, tower=self.tower, **settings)


@dataclass(frozen=True)
class Case:
    """A step is one sample of `tokens` for each group of ranks. Several ranks shard the weights with FSDP2."""

    model: Model
    tokens: int
    uses_lora: bool = False
    ranks: int = 1
    sequence_parallel_size: int = 1
    expert_parallel_size: int = 1
    """This is ours alone. TRL gathers the experts."""
    images: int = 0
    target: float = 1.0
    """The least speed, as a multiple of plain TRL's. No case may be behind TRL's faster setups either."""
    note: str = ""

    @property
    def samples_per_step(self):
        return self.ranks // self.sequence_parallel_size

    @property
    def title(self):
        method = "with LoRA" if self.uses_lora else "in full"
        length = f"{self.tokens // 1024}k tokens"
        if self.images:
            length += f" with {self.images} images"
        cards = "one card"
        if self.ranks > 1:
            cards = f"{self.ranks} cards under FSDP2, P = {self.sequence_parallel_size}"
        return f"{self.model.title} {method}, {length}, {cards}"


QWEN3 = Model("Qwen3-8B", "qwen3", 36)
GEMMA4 = Model("Gemma 4 31B", "gemma4_text", 60, ("sliding_attention",) * 5 + ("full_attention",))
QWEN25_VL = Model("Qwen2.5-VL-7B", "qwen2_5_vl", 28, tower={"depth": 32, "fullatt_block_indexes": [7, 15, 23, 31]})
QWEN35 = Model(
    "Qwen3.5-9B", "qwen3_5_text", 32, ("linear_attention",) * 3 + ("full_attention",), _ATTENTION + _MLP + _DELTA_RULE
)
QWEN3_MOE = Model("Qwen3-30B-A3B", "qwen3_moe", 48, lora_targets=_ATTENTION)
QWEN3_LARGE_MOE = Model(
    "Qwen3-235B-A22B",
    "qwen3_moe",
    94,
    lora_targets=_ATTENTION,
    adapts_experts=True,
    sizes={"hidden_size": 4096, "num_attention_heads": 64, "moe_intermediate_size": 1536},
)

CASES = {
    "qwen3-full": Case(QWEN3, 131072, ranks=8, sequence_parallel_size=8, target=1.42),
    "qwen3-lora": Case(QWEN3, 32768, uses_lora=True, target=1.7),
    "gemma4-full": Case(GEMMA4, 16384, ranks=16, note="TRL's context parallelism refuses sliding windows."),
    "gemma4-lora": Case(GEMMA4, 8192, uses_lora=True, note="The weights take 57 GiB, so TRL has no room for 32k."),
    "qwen2.5-vl-full": Case(QWEN25_VL, 32768, ranks=8, images=4, note="TRL's context parallelism fails in the tower."),
    "qwen2.5-vl-lora": Case(QWEN25_VL, 32768, uses_lora=True, images=4),
    "qwen3.5-full": Case(QWEN35, 32768, ranks=8, note="TRL's context parallelism refuses recurrent layers."),
    "qwen3.5-lora": Case(QWEN35, 32768, uses_lora=True),
    "qwen3-moe-full": Case(QWEN3_MOE, 131072, ranks=8, sequence_parallel_size=8),
    "qwen3-moe-lora": Case(QWEN3_MOE, 32768, uses_lora=True),
}
