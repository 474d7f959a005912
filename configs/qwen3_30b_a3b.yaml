# A mixture of experts in full at 32k tokens, meant for one machine of 8 cards with 80 GB. Replace `dataset`.
#   llamafactory-sp train configs/qwen3_30b_a3b.yaml
model_name_or_path: Qwen/Qwen3-30B-A3B-Instruct-2507
sequence_parallel_size: 8
fsdp: true
expert_parallel_size: 8

stage: sft
do_train: true
finetuning_type: full

dataset: demo
template: qwen3_nothink
cutoff_len: 32768
packing: true

per_device_train_batch_size: 1
learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.03
num_train_epochs: 1
bf16: true

output_dir: saves/qwen3_30b_a3b
logging_steps: 1
save_steps: 200
save_total_limit: 2
plot_loss: true
