"""Dynamic fine-tuning and LoRA+, each against its definition in stock transformers and plain torch."""

import pytest
import torch

import llamafactory_sp
from llamafactory_sp.errors import UserError
from tests.support.engines import ENGINES
from tests.support.ranks import run_ranks
from tests.support.steps import ROWS, check
from tests.support.sweep import swept
from tests.support.training import (
    ONE_REVEALING_STEP,
    load_with_adapter,
    logged,
    save_adapter,
    stock_loss,
    stock_outputs,
    train_on_ranks,
)

PACKED = {"packing": True, "cutoff_len": 400, "sequence_parallel_size": 2}


def dft_loss(model):
    """Wu et al. 2025: the mean of -sg(p) log p."""
    terms = []
    for row in ROWS:
        probabilities = stock_outputs(model, row).logits[0, :-1].softmax(-1)
        terms += [probabilities[place, label] for place, label in enumerate(row["labels"][1:]) if label != -100]
    return -(torch.stack(terms).detach() * torch.stack(terms).log()).mean()


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {}),
        swept("bloom", {"sequence_parallel_size": 1}),
        swept("llama", {"fused_kernels": True}),
        swept("llama", {"sequence_parallel_size": 3} | ENGINES["zero3"]),
    ],
)
def test_dynamic_fine_tuning(run_options, tiny_model, model_type, settings):
    options = run_options | ONE_REVEALING_STEP | PACKED | {"model_name_or_path": tiny_model(model_type)}
    check(options | settings | {"use_dft_loss": True, "learning_rate": 2.0**16}, loss_of=dft_loss)


@pytest.fixture
def loraplus(run_options, tmp_path):
    shape = {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "modules_to_save": ["input_layernorm"]}
    adapter = str(save_adapter(run_options["model_name_or_path"], tmp_path / "adapter", **shape))
    rates = {"learning_rate": 1e-3, "loraplus_lr_ratio": 16, "loraplus_lr_embedding": 3e-4, "weight_decay": 0.5}
    rates |= {"max_grad_norm": 1e9, "adam_epsilon": 1e-4, "num_train_epochs": 3}
    return run_options | PACKED | rates | {"finetuning_type": "lora", "adapter_name_or_path": adapter}


@pytest.mark.parametrize("engine", ["ddp", *map(swept, ["zero2", "zero3", "fsdp2"])])
def test_loraplus_gives_each_kind_of_weight_its_rate_across_a_resume(loraplus, tmp_path, engine):
    options = loraplus | ENGINES[engine] | {"save_strategy": "steps", "save_steps": 2}
    train_on_ranks(2, options, train_dataset=ROWS)
    resumed = options | {"output_dir": str(tmp_path / "on"), "resume_from_checkpoint": f"{tmp_path}/out/checkpoint-2"}
    ranks = 2 if engine == "ddp" else 3
    train_on_ranks(ranks, resumed | {"sequence_parallel_size": ranks}, train_dataset=ROWS)

    model, groups = load_with_adapter(options["model_name_or_path"], options["adapter_name_or_path"]), []
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    starts = {name: weight.detach().clone() for name, weight in trained.items()}
    for name, weight in trained.items():
        rate = 3e-4 if "lora_embedding_B" in name else 16e-3 if "lora_B" in name or "norm" in name else 1e-3
        groups.append({"params": [weight], "lr": rate, "weight_decay": 0 if "norm" in name else 0.5})
    optimizer = torch.optim.AdamW(groups, eps=1e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 3)
    for _ in range(3):
        optimizer.zero_grad()
        stock_loss(model, ROWS).backward()
        optimizer.step()
        schedule.step()
    for run in (options, resumed):
        after = dict(load_with_adapter(options["model_name_or_path"], run["output_dir"]).named_parameters())
        for name, weight in trained.items():
            assert (after[name] - weight).norm() <= 2e-3 * (weight - starts[name]).norm(), name
        assert logged(run, "learning_rate") == pytest.approx([1e-3, 2e-3 / 3, 1e-3 / 3])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"deepspeed": {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}}, r"For LoRA\+, remove both"),
        ({"use_dft_loss": True, "label_smoothing_factor": 0.1}, "two losses"),
        ({"use_dft_loss": True, "stage": "dpo", "packing": False}, "use_dft_loss has no meaning under stage: dpo"),
    ],
)
def test_what_would_be_dropped_is_refused(loraplus, settings, message):
    def refusal():
        with pytest.raises(UserError, match=message):
            llamafactory_sp.train(loraplus | settings | {"sequence_parallel_size": 1}, train_dataset=ROWS)

    run_ranks(1, refusal)
