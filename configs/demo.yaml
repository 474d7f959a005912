# SmolLM2-135M learns to report on a harbour's log in a fixed style. Sized for two CPU cores.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
sequence_parallel_size: 2

stage: sft
do_train: true
finetuning_type: full

dataset: demo
template: smollm2
cutoff_len: 2048
packing: true
val_size: 8

per_device_train_batch_size: 1
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_steps: 1
num_train_epochs: 1

per_device_eval_batch_size: 1
do_eval: true
eval_on_start: true

output_dir: saves/demo
overwrite_output_dir: true
save_strategy: "no"
logging_steps: 1
plot_loss: true
