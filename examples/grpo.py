"""A GRPO-style loop that rewards short, right answers. Run: torchrun --nproc_per_node 2 examples/grpo.py"""

import os

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import llamafactory_sp as sp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid", "Egypt": "Cairo"}
ANSWERS_PER_RANK = 4
KL_WEIGHT = 0.02


def roll_out(model, prompt_ids, end_token):
    """Sample a few answers on each rank, and return those of all ranks. `generate` works as it always does."""
    prompts = torch.tensor([prompt_ids] * ANSWERS_PER_RANK, device=model.device)
    outputs = model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=True, max_new_tokens=9)
    answers = []
    for answer in outputs[:, len(prompt_ids) :].tolist():
        answers.append(answer[: answer.index(end_token) + 1] if end_token in answer else answer)
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, answers)
    return [answer for of_rank in by_rank for answer in of_rank]


def reward(answer, capital, end):
    return 1.0 if capital in answer and answer.endswith(end) else 0.0


def main(steps=20):
    uses_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if uses_gpu else torch.device("cpu")
    if uses_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if uses_gpu else "gloo")
    torch.manual_seed(dist.get_rank())  # the ranks sample different answers, and DDP gives them the same weights

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16 if uses_gpu else torch.float32)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")).to(device)
    sp.parallelize(model)
    policy = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)

    for step in range(steps):
        country, capital = list(CAPITALS.items())[step % len(CAPITALS)]
        chat = [{"role": "user", "content": f"Capital of {country}?"}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        answers = roll_out(model, prompt, tokenizer.eos_token_id)
        rewards = torch.tensor([reward(tokenizer.decode(answer), capital, tokenizer.eos_token) for answer in answers])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

        # All ranks pass the same samples and split their tokens. The prompt that they share is computed once.
        samples = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for answer in answers]
        with torch.no_grad(), model.disable_adapter():
            reference_log_probs = sp.log_probs(model, samples)
        policy_log_probs = sp.log_probs(policy, samples)

        loss = 0
        for advantage, log_probs, reference in zip(advantages, policy_log_probs, reference_log_probs, strict=True):
            log_ratio = reference - log_probs
            kl = log_ratio.exp() - log_ratio - 1
            loss += (KL_WEIGHT * kl - advantage * log_probs).mean() / len(samples)
        loss.backward()  # after DDP's average, this is the gradient that one device would give
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step + 1}: mean reward {rewards.mean():.2f}, e.g. {tokenizer.decode(answers[0])!r}")
    dist.destroy_process_group()
    return model


if __name__ == "__main__":
    main()
