# One group across two machines of 8 GPUs. Replace `dataset` with your own, and run on each, with NODE_RANK 0 and 1:
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=first-machine MASTER_PORT=29500 \
#     llamafactory-sp train configs/qwen25_14b_two_nodes.yaml
model_name_or_path: Qwen/Qwen2.5-14B-Instruct-1M
sequence_parallel_size: 16
deepspeed: configs/deepspeed/zero3.json

stage: sft
do_train: true
finetuning_type: full

dataset: demo
template: qwen
cutoff_len: 262144
packing: true

per_device_train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.03
num_train_epochs: 1
bf16: true

output_dir: saves/qwen25_14b_two_nodes
logging_steps: 1
save_steps: 200
save_total_limit: 2
plot_loss: true
