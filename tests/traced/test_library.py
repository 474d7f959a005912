"""`log_probs` in a program's own loop, on the traced card."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import llamafactory_sp as sp
from tests.support.traced import save_model, text_rows
from tests.support.traced.cuda import join_ranks
from tests.support.traced.runs import trace
from tests.support.traced.server import on_the_card

RANKS = 2


def own_step(card, folder, rows):
    join_ranks(RANKS)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    with card:
        sp.parallelize(model.to("cuda"))
        model.activation_checkpointing_enable()
        card.next_step()
        samples = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in rows]
        torch.cat(sp.log_probs(model, samples)).sum().backward()
        return card.next_step()


def our_kernels_in_layers(step):
    places = ("fused/", "kernels/", "attention/")
    return {(kernel.name, kernel.place) for kernel in step.kernels if kernel.place.startswith(places)}


def test_log_probs_runs_the_kernels_of_train_and_never_waits(tmp_path):
    folder = save_model(tmp_path, "qwen3")
    rows = text_rows([16384])
    options = {"model_name_or_path": folder, "finetuning_type": "full", "pure_bf16": True}
    (of_train,) = trace(options | {"sequence_parallel_size": RANKS}, rows, ranks=RANKS, self_checks=False).steps
    step = on_the_card(own_step, folder, rows)
    assert {"cudnn forward", "cudnn backward"} <= {kernel.kind for kernel in step.kernels}
    assert any(place.startswith("fused/rope.py") for _, place in our_kernels_in_layers(step))
    assert our_kernels_in_layers(step) == our_kernels_in_layers(of_train)
    assert step.waits == []
