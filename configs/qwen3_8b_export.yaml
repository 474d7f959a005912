# Merges the adapter that qwen3_8b_lora.yaml trains.
#   llamafactory-sp export configs/qwen3_8b_export.yaml
model_name_or_path: Qwen/Qwen3-8B
adapter_name_or_path: saves/qwen3_8b_lora
export_dir: saves/qwen3_8b_merged
