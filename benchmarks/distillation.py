"""Distillation's memory against SFT's and TRL's, its time against TRL's, and what it teaches a real model.

Arguments name the parts: `memory`, `trl_memory`, `trl_time` and `quality`.
"""

import random
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import FOR_MEMORY, OURS, SMOLLM2, Contender, check_losses, random_model, run, sample

MOST_MEMORY = 1.15
LONG = 16384
SHORT = 2048
"""GKDTrainer holds several copies of all logits, each of which takes 3 GiB at the long length."""
TRL = Contender("run_trl_distillation.py")
ONE_PROCESS = OURS._replace(ranks=1)

STUDENT_LAYERS = (0, 1, 2, 3, 28, 29)
BLOCK_TOKENS = 256
STEPS = 40
HELD_OUT_BLOCKS = 12


def teacher():
    """Twice as deep and as wide as the student."""
    return random_model(num_hidden_layers=8, hidden_size=512, intermediate_size=2048, num_attention_heads=8)


def all_labelled(count):
    return sample(count + 1, count)


def contenders():
    by_name = {
        "ours": ONE_PROCESS,
        "TRL's DistillationTrainer": TRL.with_settings(trainer="distillation"),
        "TRL's GKDTrainer": TRL.with_settings(trainer="gkd"),
    }
    return {name: contender.with_settings(teacher_model=teacher()) for name, contender in by_name.items()}


def memory():
    steps = [[all_labelled(LONG)]]
    weights = Path(teacher(), "model.safetensors").stat().st_size / 2**20
    sft = run(OURS, steps, FOR_MEMORY).peak
    distilling = run(OURS.with_settings(teacher_model=teacher()), steps, FOR_MEMORY).peak
    ratio = (distilling - weights) / sft
    print(
        f"{LONG:,} labelled tokens on {OURS.ranks} ranks: SFT takes {sft:,.0f} MiB, and distilling {distilling:,.0f}."
    )
    print(f"Beyond the teacher's {weights:,.0f} MiB of weights, that is {ratio:.2f}x.")
    if ratio > MOST_MEMORY:
        sys.exit(f"That is more than {MOST_MEMORY}x.")


def trl_memory():
    steps = [[all_labelled(SHORT)]]
    results = {name: run(contender, steps, FOR_MEMORY) for name, contender in contenders().items()}
    check_losses(results)
    for name, result in results.items():
        print(f"{SHORT:,} labelled tokens, {name}: {result.peak:,.0f} MiB")


def trl_time():
    steps = [[all_labelled(SHORT)] for _ in range(2)]  # the first warms up
    results = {name: run(contender, steps) for name, contender in contenders().items()}
    check_losses(results)
    for name, result in results.items():
        print(f"{SHORT:,} labelled tokens, {name}: {result.seconds[-1]:.2f} s for a step")


def save_student(folder):
    from torch import nn
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    model.model.layers = nn.ModuleList(model.model.layers[number] for number in STUDENT_LAYERS)
    model.config.num_hidden_layers = len(STUDENT_LAYERS)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)


def reference_manual():
    """Return blocks of the Python language reference that comes with Python, to train on and from other topics."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    draws = random.Random(0)
    names = draws.sample(sorted(topics), len(topics))
    seen = set()  # topics repeat each other's paragraphs
    splits = []
    for own_names, count in ((names[:16], HELD_OUT_BLOCKS), (names[16:], STEPS)):
        paragraphs = dict.fromkeys(" ".join(text.split()) for name in own_names for text in topics[name].split("\n\n"))
        ids = tokenizer.encode("\n\n".join(text for text in paragraphs if text not in seen), verbose=False)
        seen.update(paragraphs)
        starts = draws.sample(range(0, len(ids) - BLOCK_TOKENS, BLOCK_TOKENS), count)
        splits.append([{"input_ids": ids[start : start + BLOCK_TOKENS]} for start in starts])
    held_out, training = splits
    return training, held_out


def quality():
    import llamafactory_sp

    training, held_out = reference_manual()
    common = {"stage": "pt", "packing": False, "finetuning_type": "full", "cutoff_len": BLOCK_TOKENS, "use_cpu": True}
    common |= {"per_device_train_batch_size": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    recipe = {"do_train": True, "max_steps": STEPS, "learning_rate": 5e-4, "warmup_steps": 4, "logging_steps": 10}
    recipe["disable_gradient_checkpointing"] = True
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        student = f"{folder}/student"
        save_student(student)
        models = {"the teacher": SMOLLM2, "the student before training": student}
        for name, settings in (("after SFT", {}), ("after distilling", {"teacher_model": SMOLLM2})):
            models[name] = f"{folder}/{len(models)}"
            options = common | recipe | settings | {"model_name_or_path": student, "output_dir": models[name]}
            llamafactory_sp.train(options, train_dataset=training)
        for name, model in models.items():
            options = common | {"model_name_or_path": model, "teacher_model": SMOLLM2, "do_eval": True}
            options["output_dir"] = f"{folder}/evaluation-{len(figures)}"
            figures[name] = llamafactory_sp.train(options, eval_dataset=held_out)
    print(f"{len(STUDENT_LAYERS)} layers, {STEPS} steps of {BLOCK_TOKENS} tokens, {HELD_OUT_BLOCKS} held-out blocks:")
    for name, held in figures.items():
        print(f"{name}: cross-entropy {held['eval_cross_entropy']:.3f}, divergence {held['eval_divergence']:.3f}")


if __name__ == "__main__":
    parts = {function.__name__: function for function in (memory, trl_memory, trl_time, quality)}
    for part in sys.argv[1:] or parts:
        parts[part]()
