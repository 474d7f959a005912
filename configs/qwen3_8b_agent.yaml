# Agent trajectories with thoughts, on 4 or more GPUs. Each answer is trained in the context that it has at inference,
# and the history is computed once. Replace `dataset` with your own: a language model wrote the six made-up rows of this one.
#   llamafactory-sp train configs/qwen3_8b_agent.yaml
model_name_or_path: Qwen/Qwen3-8B
sequence_parallel_size: 4

stage: sft
do_train: true
finetuning_type: lora
lora_rank: 16
lora_target: all

dataset: demo_agent
split_turns: true
cutoff_len: 32768
packing: true

per_device_train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_ratio: 0.03
num_train_epochs: 1
bf16: true

output_dir: saves/qwen3_8b_agent
logging_steps: 1
save_steps: 200
save_total_limit: 2
plot_loss: true
