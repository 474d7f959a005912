# LoRA on attention and on the experts at 32k tokens, meant for four machines of 8 cards with 80 GB.
# Replace `dataset`, put `output_dir` where all machines share it, and run on each, with NODE_RANK from 0 to 3:
#   NNODES=4 NODE_RANK=0 MASTER_ADDR=first-machine MASTER_PORT=29500 \
#     llamafactory-sp train configs/qwen3_235b_a22b_lora.yaml
model_name_or_path: Qwen/Qwen3-235B-A22B-Instruct-2507
sequence_parallel_size: 8
fsdp: true
expert_parallel_size: 8

stage: sft
do_train: true
finetuning_type: lora
lora_rank: 8
lora_target: all

dataset: demo
template: qwen3_nothink
cutoff_len: 32768
packing: true

per_device_train_batch_size: 1
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_ratio: 0.03
num_train_epochs: 1
bf16: true

output_dir: saves/qwen3_235b_a22b_lora
logging_steps: 1
save_steps: 200
save_total_limit: 2
plot_loss: true
