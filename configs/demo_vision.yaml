# SmolVLM-256M learns to log signal flags in a fixed style. Sized for two CPU cores.
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
sequence_parallel_size: 2

stage: sft
do_train: true
finetuning_type: full

dataset: demo_vision
cutoff_len: 2048
val_size: 2

per_device_train_batch_size: 2
learning_rate: 1.0e-4
num_train_epochs: 1

per_device_eval_batch_size: 2
do_eval: true
eval_on_start: true

output_dir: saves/demo_vision
overwrite_output_dir: true
save_strategy: "no"
logging_steps: 1
plot_loss: true
