"""The runs on which `plan` is compared with measurement."""

from pathlib import Path

from tests.support.engines import AT_SCALE, ENGINES
from tests.support.models import save_tiny_model

TOLERANCE = 0.1


def shape(hidden, **settings):
    """In the proportions of an 8B model's layers."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": hidden // 8}
    sizes = {"hidden_size": hidden, "intermediate_size": hidden * 7 // 2, "vocab_size": 16 * hidden}
    rest = {"num_hidden_layers": 4, "max_position_embeddings": 2**14, "initializer_range": 0.02}
    return heads | sizes | rest | {"tie_word_embeddings": False} | settings


_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 256}
_DELTA_NET = {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "linear_num_value_heads": 8}
_DELTA_NET |= {"linear_num_key_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_INDEXED = {"mlp_layer_types": ["dense"] * 4, "num_key_value_heads": 8, "q_lora_rank": 48, "kv_lora_rank": 64}
_INDEXED |= {"qk_nope_head_dim": 32, "v_head_dim": 32, "index_topk": 128, "index_n_heads": 4}
# Activations fill the first kind of run, and weights the second.
MODELS = {
    "long": ("llama", shape(128), 3072),
    "wide": ("llama", shape(384), 128),
    "tied": ("qwen3", shape(256, tie_word_embeddings=True, vocab_size=32768), 512),
    "qwen3": ("qwen3", shape(128, head_dim=32), 3072),
    "windows": ("gemma3_text", shape(128, **_WINDOWS), 3072),
    "experts": ("qwen3_moe", shape(128, num_experts=16, num_experts_per_tok=4, moe_intermediate_size=64), 2048),
    "indexed": ("deepseek_v32", shape(128, **_INDEXED), 4096),
    "recurrent": ("qwen3_5_text", shape(128, **_DELTA_NET), 2048),
}
SETTINGS = ENGINES | {
    "zero3_at_scale": AT_SCALE["zero3"],
    "bf16": {"bf16": True},
    "pure_bf16": {"pure_bf16": True},
    "narrow_gradients": {"gradient_dtype": "bfloat16"},
    "lora": {"finetuning_type": "lora", "lora_rank": 4},
    "freeze": {"finetuning_type": "freeze"},
    "P2": {"sequence_parallel_size": 2},
    "P4": {"sequence_parallel_size": 4, "cutoff_len": 4096},
    "ulysses": {"sequence_parallel_mode": "ulysses"},
    "batch2": {"per_device_train_batch_size": 2},
    "accumulating": {"gradient_accumulation_steps": 2},
    "tiled": {"tiled_mlp": True},
    "no_results": {"keep_attention_results": False},
    "no_checkpoints": {"disable_gradient_checkpointing": True},
    "budget": {"activation_budget_gib": 0.04},
    "fused": {"fused_kernels": True},
}
# The model, the ranks, and the settings.
CASES = """
long 1 ddp
long 2 P2 bf16
long 2 P2 bf16 lora
long 1 tiled
wide 2 ddp bf16
wide 2 zero2 bf16
wide 2 zero3 bf16
wide 2 fsdp2 bf16
long 2 P2 zero3 bf16 tiled
long 2 P2 fsdp2 bf16 lora
wide 2 zero1 bf16
wide 1 ddp
wide 2 ddp accumulating
wide 2 zero1
wide 2 zero2
wide 2 zero3
wide 4 fsdp2
wide 4 zero3_at_scale bf16
wide 2 zero2 bf16 narrow_gradients
wide 2 zero2_offload bf16
wide 2 zero3_offload bf16
wide 2 fsdp2 bf16 accumulating
wide 2 ddp bf16 lora
wide 2 zero3 bf16 lora
wide 2 fsdp2 bf16 lora
wide 2 pure_bf16
wide 2 freeze
tied 2 P2 bf16
tied 2 P2 fsdp2 bf16
tied 2 P2 zero2 bf16
tied 1 lora
long 2 P2 lora
long 4 P4
long 2 P2 ulysses tiled
long 2 P2 no_results
long 2 P2 no_checkpoints
long 2 P2 no_checkpoints bf16 lora
long 2 P2 budget
long 1 lora tiled no_results bf16
qwen3 2 P2 zero2 bf16
qwen3 2 P2 tiled
windows 2 P2
experts 2 P2
experts 2 P2 fsdp2 bf16
recurrent 2 P2
indexed 2 P2
indexed 1 bf16 lora
long 2 P2 fused bf16
qwen3 2 P2 fused fsdp2 bf16 tiled
qwen3 2 P2 fused bf16 lora
""".strip().splitlines()


def options_of(case, folder):
    model, ranks, *names = case.split()
    model_type, settings, length = MODELS[model]
    if not (path := Path(folder, model)).exists():
        save_tiny_model(path, model_type, **settings)
    options = {"model_name_or_path": str(path), "do_train": True, "finetuning_type": "full", "template": "chatml"}
    options |= {"cutoff_len": length, "per_device_train_batch_size": 1, "use_cpu": True, "disable_tqdm": True}
    for name in names:
        options |= SETTINGS[name]
    return options, int(ranks)
