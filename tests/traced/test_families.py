"""Two layers of every family at its real widths, on the traced card."""

import pytest

from llamafactory_sp.families import TEXT_FAMILIES, VISION_FAMILIES
from llamafactory_sp.families.plain import PlainDecoder
from tests.support.sweep import in_turns, swept_except, with_own_code
from tests.support.traced import image_rows, save_model, text_rows
from tests.support.traced.checks import assert_fit_for_a_gpu, assert_peak_is_planned, trace_two_steps

IN_FULL = {"finetuning_type": "full", "fsdp": True}
WITH_TOWER = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
# The options, and the ranks that form one group.
METHODS = {"lora": ({"finetuning_type": "lora"}, 2), "full": (IN_FULL, 8)}
# The self-checks take a third of a trace or more. These have the kinds of heads, experts and towers between them.
# test_compiled_kernels.py runs those of the recurrent layers.
SELF_CHECKED = ("gemma2", "gemma4_text", "gpt_oss", "deepseek_v3", "gpt2", "lfm2", "qwen2_5_vl", "gemma4", "mistral3")
QUICK_TEXT = [(name, "lora") for name in ("llama", "gemma4_text", "gpt_oss", "qwen3_moe", "qwen3_next", "nemotron_h")]
QUICK_TEXT += [("gemma2", "full")]  # its layers hold the config, and once lost their checkpoints under FSDP2
QUICK_VISION = [(name, "lora") for name in ("gemma3", "qwen3_vl", "internvl")]
# Each of these trains the same tower as another family.
WITH_FROZEN_TOWER = ("qwen3_vl_moe", "qwen3_5", "glm4v_moe")
# Each of these has the tower of another family, and the decoder of a text family.
TRACED_IN_PARTS = ("qwen3_5_moe", "smolvlm")
# LoRA traces in half the time. Gemma 2 trains in full here, and test_settings.py trains Qwen3 and its experts so.
ONLY_WITH_LORA = set(PlainDecoder.model_types) - {"deepseek_v3"}


def text_cases():
    """Return each family under one method. Each kind of experts and of recurrent layers also trains in full."""
    quick = dict(QUICK_TEXT)
    cases = in_turns([name for name in with_own_code(TEXT_FAMILIES) if name not in quick], METHODS)
    cases = [(name, method) for name, method in cases if name != "qwen4_moe_text"]  # its attention is qwen4_text's
    cases.append(("glm5_next", "lora"))  # its latent keys have no rotated part, and it is no text family
    cases.append(("hy_v4", "full"))  # it has sinks, a gate, and hyper-connections that write in float32
    cases = [(name, "lora" if name in ONLY_WITH_LORA else method) for name, method in cases]
    cases += [(name, "full") for name in ("gpt_oss", "qwen3_next", "nemotron_h", "deepseek_v3", "llama4_text")]
    return swept_except(cases, *QUICK_TEXT)


def vision_cases():
    families = [name for name in with_own_code(VISION_FAMILIES) if name not in TRACED_IN_PARTS]
    cases = [(name, "lora" if name in WITH_FROZEN_TOWER else "full") for name in families]
    return swept_except(cases, *QUICK_VISION)


@pytest.mark.parametrize(("family", "method"), text_cases())
def test_a_text_family(tmp_path, family, method):
    settings, ranks = METHODS[method]
    options = settings | {"model_name_or_path": save_model(tmp_path, family)}
    lengths = [8192 * ranks, 16384 * ranks]
    if family == "gpt2":
        options["cutoff_len"] = 1024
        lengths = [512, 1024]
    elif family == "glm4_moe":  # so that the ring's held parts stay under their cap in both steps, and merge alike
        lengths = [4096 * ranks, 8192 * ranks]
    elif family in ("deepseek_v3", "deepseek_v32"):
        options["tiled_mlp"] = False  # which the run would turn on, and whose launches grow with the tokens
        if method == "full":  # with all 256, the host must find room for a tensor of 28 GiB
            save_model(tmp_path, family, n_routed_experts=32)
    options, run = trace_two_steps(tmp_path, options, text_rows(lengths), ranks, self_checks=family in SELF_CHECKED)
    # The library's kernel for Kimi delta attention uploads its own tile indices, once for all layers.
    assert_fit_for_a_gpu(run, may_wait=("utils/index.py",) if "Kimi delta" in run.log else ())
    assert_peak_is_planned(options, run, ranks)


@pytest.mark.parametrize(("family", "method"), vision_cases())
def test_a_vision_family(tmp_path, family, method):
    settings, ranks = METHODS[method]
    options = settings | {"model_name_or_path": save_model(tmp_path, family), "template": None}
    if method == "full":
        options |= WITH_TOWER
    # Both steps must leave flash a remainder beside cuDNN. With these families' images, 6,000 happens to leave none.
    shorter = 6020 if family.startswith(("glm4v", "qwen2")) else 6000
    rows = image_rows(tmp_path, [(504, 2 * ranks, shorter * ranks), (756, 2 * ranks, 12000 * ranks)])
    options, run = trace_two_steps(tmp_path, options, rows, ranks, self_checks=family in SELF_CHECKED)
    assert_fit_for_a_gpu(run)
    assert_peak_is_planned(options, run, ranks)
