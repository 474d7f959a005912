# Continued pre-training at 64k tokens on 8 GPUs under FSDP2, from a text file with one document a line.
#   llamafactory-sp train configs/llama31_8b_pretrain.yaml dataset=corpus.txt
model_name_or_path: meta-llama/Llama-3.1-8B
sequence_parallel_size: 4
fsdp: true

stage: pt
do_train: true
finetuning_type: full

cutoff_len: 65536

per_device_train_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.03
num_train_epochs: 1
bf16: true

output_dir: saves/llama31_8b_pretrain
logging_steps: 1
save_steps: 200
save_total_limit: 2
plot_loss: true
