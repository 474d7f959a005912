"""The memory of a DPO step on a prompt of 7,168 tokens and two answers of 512, against SFT's and TRL's."""

import random

from benchmarks.harness import FOR_MEMORY, OURS, TRL, check_losses, run

PROMPT, ANSWER = 7168, 512
WORDS = [" the", " sea", " boat", " wind", " rope", " salt", " day", " north"]  # one token each
END = "<|im_end|>"


def pair():
    prompt, chosen, rejected = ("".join(random.choices(WORDS, k=count)) for count in (PROMPT, ANSWER - 1, ANSWER - 1))
    return {"prompt": prompt, "chosen": chosen + END, "rejected": rejected + END, "tokens": PROMPT + 2 * ANSWER + 1}


if __name__ == "__main__":
    random.seed(0)
    row = pair()
    answer = {"prompt": row["prompt"], "output": row["chosen"], "tokens": PROMPT + ANSWER}
    sft = run(OURS, [[answer]], FOR_MEMORY)
    dpo = {
        name: run(one.with_settings(stage="dpo"), [[row]], FOR_MEMORY) for name, one in (("our", OURS), ("TRL's", TRL))
    }
    check_losses(dpo)
    print(f"our SFT: {sft.peak:,.0f} MiB")
    for name, result in dpo.items():
        print(f"{name} DPO: {result.peak:,.0f} MiB ({result.peak / sft.peak:.2f}x)")
