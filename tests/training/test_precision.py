"""The type in which gradients are added up, and optimizers that sharding would change."""

import pytest

import llamafactory_sp
from tests.support.engines import ENGINES
from tests.support.models import token_rows
from tests.support.precision import summing_error
from tests.support.ranks import run_ranks
from tests.support.sweep import swept_except
from tests.support.training import log_of_training, logged, train_on_ranks

ROWS = token_rows((21, 10), (9, 9))
BFLOAT16_ROUNDING = 2**-9


@pytest.mark.parametrize(
    ("engine", "ranks", "accumulation"),
    swept_except([*((engine, 2, 4) for engine in ENGINES), ("zero3", 4, 4)], ("zero2", 2, 4), ("fsdp2", 2, 4)),
)
def test_gradients_are_added_in_float32(run_options, engine, ranks, accumulation):
    assert summing_error(run_options | ENGINES[engine], ranks, accumulation) < 1e-6


@pytest.mark.sweep
@pytest.mark.parametrize(
    "settings",
    [
        *(ENGINES[engine] | {"gradient_dtype": "bfloat16"} for engine in ("zero1", "zero2", "zero3", "fsdp2")),
        {"deepspeed": {"zero_optimization": {"stage": 2}, "data_types": {"grad_accum_dtype": "bf16"}}},
        {"deepspeed": {"zero_optimization": {"stage": 3}, "communication_data_type": "bf16"}},
    ],
)
def test_the_option_or_the_deepspeed_config_may_choose_bfloat16(run_options, settings):
    assert BFLOAT16_ROUNDING / 4 < summing_error(run_options | settings, 2, 4) < 4 * BFLOAT16_ROUNDING


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("engine", "method"), [("zero1", "full"), ("zero1", "lora"), ("zero2", "lora"), ("zero3", "full")]
)
def test_a_checkpoint_from_gradients_in_bfloat16_resumes_with_them_in_float32(run_options, tmp_path, engine, method):
    """Under ZeRO-1 that changes the class of DeepSpeed's optimizer. One micro-batch a step leaves little to add."""
    options = run_options | ENGINES[engine] | {"bf16": True, "finetuning_type": method, "learning_rate": 0.01}
    options |= {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    train_on_ranks(2, options | {"gradient_dtype": "bfloat16"}, train_dataset=ROWS)
    resumed = options | {"output_dir": str(tmp_path / "next"), "resume_from_checkpoint": f"{tmp_path}/out/checkpoint-2"}
    train_on_ranks(2, resumed, train_dataset=ROWS)
    assert logged(resumed, "loss") == pytest.approx(logged(options, "loss"), rel=2e-3)


def test_gradient_dtype_says_when_it_has_no_effect(run_options, caplog):
    llamafactory_sp.train(run_options | {"bf16": True, "gradient_dtype": "bfloat16"}, train_dataset=ROWS[1:])
    assert "gradient_dtype has no effect" in caplog.text


def refusal(options):
    with pytest.raises(llamafactory_sp.UserError) as caught:
        llamafactory_sp.train(options, train_dataset=ROWS)
    return str(caught.value)


def test_an_optimizer_that_sharding_changes_is_refused(run_options):
    own = {"deepspeed": {"zero_optimization": {"stage": 2}, "optimizer": {"type": "Lamb"}}}
    cases = [ENGINES[engine] | {"optim": name} for engine in ("fsdp2", "zero1") for name in ("adafactor", "adamw_8bit")]
    for message in run_ranks(1, lambda: [refusal(run_options | case) for case in (*cases, own)])[0]:
        assert "depends on the sharding" in message


@pytest.mark.sweep
def test_deepspeed_may_be_told_to_take_it_anyway(run_options):
    config = {"zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True}
    options = run_options | {"deepspeed": config, "optim": "adafactor"}
    assert "It differs from DDP's" in run_ranks(2, lambda: log_of_training(options, train_dataset=ROWS))[0]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("optimizer", "fits_fsdp"), [("rmsprop", True), ("adagrad", True), ("lion_32bit", False), ("ademamix", False)]
)
def test_the_others_give_the_losses_of_ddp_or_are_refused(run_options, optimizer, fits_fsdp):
    options = run_options | {"optim": optimizer, "max_steps": 4, "learning_rate": 1e-3, "overwrite_output_dir": True}
    curves = []
    for engine in ("ddp", "zero2", *["fsdp2"] * fits_fsdp):
        train_on_ranks(2, options | ENGINES[engine], train_dataset=ROWS)
        curves.append(logged(options, "loss"))
    assert curves[1:] == [pytest.approx(curves[0], rel=1e-4)] * (1 + fits_fsdp)
    if not fits_fsdp:
        assert "cannot step weights that FSDP2 shards" in run_ranks(1, lambda: refusal(options | ENGINES["fsdp2"]))[0]
