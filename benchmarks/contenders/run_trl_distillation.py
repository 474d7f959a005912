"""TRL's two trainers with a teacher, on the job's own tokens. Neither generates any."""

import torch
from datasets import Dataset
from recording import JOB, ROWS, SETTINGS, Recorder
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DistillationConfig, DistillationTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer


class OnGivenTokens(DistillationTrainer):
    """It always samples its completions from the student. This gives it each step's row in their place."""

    def _prepare_inputs(self, batch):
        input_ids = torch.tensor([ROWS[self.state.global_step]["input_ids"]])
        mask = torch.ones_like(input_ids)
        return {
            "prompt_ids": input_ids[:, :1],
            "prompt_mask": mask[:, :1],
            "completion_ids": input_ids[:, 1:],
            "completion_mask": mask[:, 1:],
        }


def as_batch(rows):
    (row,) = rows
    batch = {name: torch.tensor([values]) for name, values in row.items()}
    return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}


settings = SETTINGS | {"per_device_train_batch_size": 1, "activation_checkpointing": True, "beta": 0.0}
shared = {
    "model": AutoModelForCausalLM.from_pretrained(JOB["model"], dtype="float32"),
    "teacher_model": AutoModelForCausalLM.from_pretrained(JOB["settings"]["teacher_model"], dtype="float32"),
    "processing_class": AutoTokenizer.from_pretrained(JOB["model"]),
    "callbacks": [Recorder()],
}
if JOB["settings"]["trainer"] == "gkd":
    arguments = GKDConfig(**settings, lmbda=0.0, max_length=None, train_sampling_strategy="sequential")
    GKDTrainer(args=arguments, train_dataset=Dataset.from_list(ROWS), data_collator=as_batch, **shared).train()
else:
    unused_prompts = Dataset.from_dict({"prompt": ["-"] * len(ROWS)})
    OnGivenTokens(args=DistillationConfig(**settings), train_dataset=unused_prompts, **shared).train()
