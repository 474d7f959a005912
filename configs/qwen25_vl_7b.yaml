# Images and video at 64k tokens on 8 GPUs. Replace `dataset` with your own.
#   llamafactory-sp train configs/qwen25_vl_7b.yaml
model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
sequence_parallel_size: 4
deepspeed: configs/deepspeed/zero3.json

stage: sft
do_train: true
finetuning_type: full
freeze_vision_tower: true
freeze_multi_modal_projector: false

dataset: demo_vision
template: qwen2_vl
cutoff_len: 65536
packing: true
image_max_pixels: 1048576
video_maxlen: 256

per_device_train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.03
num_train_epochs: 1
bf16: true

output_dir: saves/qwen25_vl_7b
logging_steps: 1
save_steps: 200
save_total_limit: 2
plot_loss: true
