# DPO at 128k tokens on 8 GPUs. Replace `dataset` with your own.
#   llamafactory-sp train configs/qwen25_7b_dpo.yaml
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
rope_scaling: yarn
sequence_parallel_size: 8
deepspeed: configs/deepspeed/zero3.json

stage: dpo
do_train: true
finetuning_type: full
pref_loss: sigmoid
pref_beta: 0.1

dataset: demo_pairs
template: qwen
cutoff_len: 131072

per_device_train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 5.0e-7
lr_scheduler_type: cosine
warmup_ratio: 0.03
num_train_epochs: 1
bf16: true

output_dir: saves/qwen25_7b_dpo
logging_steps: 1
save_steps: 200
save_total_limit: 2
plot_loss: true
