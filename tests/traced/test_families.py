"""Two layers of every family at its real widths, on the traced card."""

import pytest

from llamafactory_sp.families import TEXT_FAMILIES, VISION_FAMILIES
from tests.support.sweep import swept, swept_if_akin
from tests.support.traced import image_rows, save_model, text_rows
from tests.support.traced.checks import assert_fit_for_a_gpu, assert_peak_is_planned, trace_two_steps

IN_FULL = {"finetuning_type": "full", "fsdp": True}
WITH_TOWER = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
# The options, and the ranks that form one group.
METHODS = {"lora": ({"finetuning_type": "lora"}, 2), "full": (IN_FULL, 8)}
EACH_METHOD = pytest.mark.parametrize("method", ["lora", swept("full")])
# The sweep runs every family's self-checks. These have the kinds of heads, experts and recurrent layers between them.
SELF_CHECKED = ("gemma4_text", "gpt_oss", "qwen3_next", "nemotron_h")


@EACH_METHOD
@pytest.mark.parametrize("family", swept_if_akin(TEXT_FAMILIES))
def test_a_text_family(tmp_path, family, method):
    settings, ranks = METHODS[method]
    options = settings | {"model_name_or_path": save_model(tmp_path, family)}
    lengths = [8192 * ranks, 16384 * ranks]
    if family == "gpt2":
        options["cutoff_len"] = 1024
        lengths = [512, 1024]
    elif family == "glm4_moe":  # so that the ring's held parts stay under their cap in both steps, and merge alike
        lengths = [4096 * ranks, 8192 * ranks]
    elif family == "deepseek_v3":
        options["tiled_mlp"] = False  # which the run would turn on, and whose launches grow with the tokens
        if method == "full":  # with all 256, the host must find room for a tensor of 28 GiB
            save_model(tmp_path, family, n_routed_experts=32)
    self_checks = method == "full" or family in SELF_CHECKED
    options, run = trace_two_steps(tmp_path, options, text_rows(lengths), ranks, self_checks=self_checks)
    assert_fit_for_a_gpu(run)
    assert_peak_is_planned(options, run, ranks)


@EACH_METHOD
@pytest.mark.parametrize("family", swept_if_akin(VISION_FAMILIES))
def test_a_vision_family(tmp_path, family, method):
    settings, ranks = METHODS[method]
    options = settings | {"model_name_or_path": save_model(tmp_path, family), "template": None}
    if method == "full":
        options |= WITH_TOWER
    # Both steps must leave flash a remainder beside cuDNN. With these families' images, 6,000 happens to leave none.
    shorter = 6020 if family.startswith(("glm4v", "qwen2")) else 6000
    rows = image_rows(tmp_path, [(504, 2 * ranks, shorter * ranks), (756, 2 * ranks, 12000 * ranks)])
    options, run = trace_two_steps(tmp_path, options, rows, ranks, self_checks=method == "full")
    assert_fit_for_a_gpu(run)
    assert_peak_is_planned(options, run, ranks)
