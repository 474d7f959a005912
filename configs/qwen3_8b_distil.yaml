# Distilling Qwen3-32B into Qwen3-8B at 32k tokens on 8 GPUs. Replace `dataset` with your own.
#   llamafactory-sp train configs/qwen3_8b_distil.yaml
model_name_or_path: Qwen/Qwen3-8B
teacher_model: Qwen/Qwen3-32B
distill_cross_entropy: 0.1
sequence_parallel_size: 2
fsdp: true

stage: sft
do_train: true
finetuning_type: full

dataset: demo
cutoff_len: 32768
packing: true

per_device_train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.03
num_train_epochs: 1
bf16: true

output_dir: saves/qwen3_8b_distil
logging_steps: 1
save_steps: 200
save_total_limit: 2
plot_loss: true
