# LoRA at 256k tokens, meant for one 80 GB card. The checkpoints take 72 GiB of host memory. Replace `dataset`.
#   llamafactory-sp train configs/qwen3_8b_lora_256k.yaml
model_name_or_path: Qwen/Qwen3-8B
rope_scaling: yarn

stage: sft
do_train: true
finetuning_type: lora
lora_rank: 16
lora_target: all

dataset: demo
template: qwen3
cutoff_len: 262144

use_unsloth_gc: true
tiled_mlp: true
keep_attention_results: false  # true is faster, and doubles the host memory

per_device_train_batch_size: 1
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_ratio: 0.03
num_train_epochs: 1
bf16: true

output_dir: saves/qwen3_8b_lora_256k
logging_steps: 1
save_steps: 20
save_total_limit: 2
