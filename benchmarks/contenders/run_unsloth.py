from unsloth import FastLanguageModel  # isort: skip (it patches the libraries below as they load)

import torch
from datasets import Dataset
from recording import JOB, LONGEST, LORA, ROWS, SETTINGS, Recorder
from trl import SFTConfig, SFTTrainer

checkpointing = JOB["settings"]
method = {"load_in_16bit": True} if JOB["lora"] else {"full_finetuning": True, "float32_mixed_precision": True}
model, tokenizer = FastLanguageModel.from_pretrained(
    JOB["model"], max_seq_length=LONGEST, dtype=torch.bfloat16, load_in_4bit=False, **method, **checkpointing
)
if JOB["lora"]:
    model = FastLanguageModel.get_peft_model(model, **LORA, **checkpointing)


class InOrder(SFTTrainer):
    def _get_train_sampler(self, *unused):
        return torch.utils.data.SequentialSampler(self.train_dataset)


settings = SETTINGS | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "max_length": LONGEST}
settings |= {"optim": "adamw_torch_fused", "dataset_kwargs": {"skip_prepare_dataset": True}}
settings["gradient_checkpointing"] = bool(checkpointing["use_gradient_checkpointing"])
InOrder(
    model=model,
    args=SFTConfig(**settings),
    processing_class=tokenizer,
    train_dataset=Dataset.from_list(ROWS),
    callbacks=[Recorder()],
).train()
