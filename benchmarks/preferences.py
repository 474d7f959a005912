"""A DPO step on a prompt of 7,168 tokens and two answers of 512, against an SFT step on prompt + chosen, and TRL's."""

import random

from benchmarks.harness import FOR_MEMORY, FOR_TIME, OURS, TRL, check_losses, run

PROMPT, ANSWER = 7168, 512
WORDS = [" the", " sea", " boat", " wind", " rope", " salt", " day", " north"]  # one token each
END = "<|im_end|>"


def pair():
    prompt, chosen, rejected = ("".join(random.choices(WORDS, k=count)) for count in (PROMPT, ANSWER - 1, ANSWER - 1))
    return {"prompt": prompt, "chosen": chosen + END, "rejected": rejected + END, "tokens": PROMPT + 2 * ANSWER + 1}


if __name__ == "__main__":
    random.seed(0)
    pairs = [[pair()] for _ in range(3)]
    answers = [[{"prompt": row["prompt"], "output": row["chosen"], "tokens": PROMPT + ANSWER}] for (row,) in pairs]
    jobs = {"our SFT": (OURS, answers), "our DPO": (OURS.with_settings(stage="dpo"), pairs)}
    jobs["TRL's DPO"] = TRL.with_settings(stage="dpo"), pairs[:1]
    timed = {name: run(*job, FOR_TIME) for name, job in jobs.items()}
    check_losses({name: timed[name]._replace(losses=timed[name].losses[:1]) for name in list(jobs)[1:]})
    peaks = {name: run(contender, steps[:1], FOR_MEMORY).peak for name, (contender, steps) in jobs.items()}
    for name, result in timed.items():
        seconds, time_ratio = min(result.seconds), min(result.seconds) / min(timed["our SFT"].seconds)
        memory = f"{peaks[name]:6,.0f} MiB ({peaks[name] / peaks['our SFT']:.2f}x)"
        print(f"{name:10} {seconds:6.2f} s ({time_ratio:.2f}x)  {memory}")
