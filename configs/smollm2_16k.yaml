# SmolLM2-135M from 8k to 16k tokens, on two CPU cores. docs/extending.md goes through it.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
rope_scaling: {rope_type: yarn, factor: 2, original_max_position_embeddings: 8192}
cutoff_len: 16384
sequence_parallel_size: 2
use_cpu: true

stage: pt
do_train: true
finetuning_type: full
dataset: saves/long_texts/train.jsonl          # python data/make_long_texts.py writes both
eval_dataset: saves/long_texts/held_out.jsonl

per_device_train_batch_size: 1
learning_rate: 5.0e-5
lr_scheduler_type: constant
num_train_epochs: 1

eval_on_start: true
compute_accuracy: true
plot_loss: true
logging_steps: 1
save_steps: 1
save_total_limit: 1
output_dir: saves/smollm2-16k
