# LoRA at 32k tokens on 2 or more GPUs. Add `quantization_bit: 4` for QLoRA. Replace `dataset` with your own.
#   llamafactory-sp train configs/qwen3_8b_lora.yaml
model_name_or_path: Qwen/Qwen3-8B
sequence_parallel_size: 2

stage: sft
do_train: true
finetuning_type: lora
lora_rank: 16
lora_target: all

dataset: demo
template: qwen3
cutoff_len: 32768
packing: true

per_device_train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_ratio: 0.03
num_train_epochs: 1
bf16: true

output_dir: saves/qwen3_8b_lora
logging_steps: 1
save_steps: 200
save_total_limit: 2
plot_loss: true
