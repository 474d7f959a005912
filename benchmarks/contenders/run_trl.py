"""One sample a micro-batch: nothing is padded, and packed samples would see each other under Ulysses with SDPA."""

import os

from accelerate import ParallelismConfig, PartialState
from accelerate.utils import DeepSpeedSequenceParallelConfig
from datasets import Dataset
from peft import LoraConfig
from recording import JOB, LORA, ROWS, SETTINGS, STEPS, Recorder
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

settings = SETTINGS | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(STEPS[0])}
settings |= {"activation_checkpointing": True, "max_length": None, "train_sampling_strategy": "sequential"}
if "RANK" in os.environ:
    os.environ |= {"DS_ACCELERATOR": "cpu", "ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_TORCH_DEVICE": "cpu"}
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    PartialState(backend="gloo")
    ulysses = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    settings |= {
        "parallelism_config": ParallelismConfig(sp_backend="deepspeed", sp_size=2, sp_handler=ulysses),
        "deepspeed": {"zero_optimization": {"stage": 1}} | dict.fromkeys(automatic, "auto"),
        "accelerator_config": {"use_configured_state": True},
    }

own = dict(JOB["settings"])
stage, attention = own.pop("stage", "sft"), own.pop("attention", "sdpa")
settings |= own
dtype = "bfloat16" if JOB["lora"] else "float32"
model = AutoModelForCausalLM.from_pretrained(JOB["model"], dtype=dtype, attn_implementation=attention)
shared = {"processing_class": AutoTokenizer.from_pretrained(JOB["model"]), "callbacks": [Recorder()]}
shared["train_dataset"] = Dataset.from_list(ROWS)
if JOB["lora"]:
    shared["peft_config"] = LoraConfig(**LORA, target_modules="all-linear", task_type="CAUSAL_LM")
if stage == "dpo":
    DPOTrainer(model, args=DPOConfig(**settings, precompute_ref_log_probs=True), **shared).train()
else:
    settings |= {"dataset_kwargs": {"skip_prepare_dataset": True}}
    trainer = SFTTrainer(model, SFTConfig(**settings), **shared)
    if "RANK" in os.environ:
        collate = trainer.data_collator

        def with_positions(rows):
            batch = collate(rows)
            return batch | {"position_ids": batch["attention_mask"].cumsum(1) - 1}

        trainer.data_collator = with_positions  # which Ulysses insists on
    trainer.train()
