"""Every fused function, compiled for an H100 with the arguments that real runs give it. No kernel is run."""

from importlib.util import find_spec

import pytest

from tests.support.traced import save_model, text_rows
from tests.support.traced.compiler import compile_run, fused_functions

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not find_spec("triton"), reason="this build of torch has no Triton"),
]

# The options of each family's run, and its ranks. A new fused function may need a new run that reaches it.
RUNS = {
    "qwen3": ({"finetuning_type": "lora"}, 2),
    "qwen4_text": ({"finetuning_type": "full", "fsdp": True}, 2),
    "gemma4_text": ({"finetuning_type": "lora"}, 1),
    "granitemoehybrid": ({"finetuning_type": "full"}, 1),
    "nemotron_h": ({"finetuning_type": "lora"}, 1),
}
LENGTHS = [16384, 511, 20001, 65536]
# A function is one kernel that reads its inputs once, as the traced card counts it, unless it is listed here.
KERNELS = {"models.fused.rope._rotate_each": 2}  # one for the queries, and one for the keys
READS = {"models.head.cross_entropy._score_in_place": 2}  # for a row's sum, and then for its gradient
READS["models.head.divergence._compare_in_place"] = 3  # and between those, for the divergence
CACHED_ROW_BYTES = 64 * 2**10
"""A row of this size is still in the cache when its kernel comes back to it."""


def run_of(folder, family):
    settings, ranks = RUNS[family]
    options = {"model_name_or_path": save_model(folder / family, family), "cutoff_len": max(LENGTHS)}
    if family == "qwen3":
        options["teacher_model"] = save_model(folder / "teacher", family, vocab_size=152064)
    return options | settings | {"sequence_parallel_size": ranks}, text_rows(LENGTHS), ranks


def test_every_fused_function_compiles_once_to_one_pass_over_its_tensors(tmp_path):
    reached = set()
    for family in RUNS:
        variants = compile_run(*run_of(tmp_path, family))
        check_variants(variants)
        reached |= {variant.function for variant in variants}
    assert reached == fused_functions()


def check_variants(variants):
    # Other counts of tokens compile nothing, until a tensor needs 64-bit indices.
    steps = {variant.step for variant in variants if variant.most_elements < 2**31}
    assert steps == {0, 1}, [variant[:3] for variant in variants if variant.step > 1]
    for variant in variants:
        call = f"{variant.function}{variant.arguments}"
        kernels, traffic, library_calls = variant.compilation
        assert 1 <= len(kernels) <= KERNELS.get(variant.function, 1), call
        assert library_calls == 0, call
        for kernel in kernels:
            assert ".target sm_90a" in kernel.ptx, call
            assert kernel.cubin.startswith(b"\x7fELF"), call
        assert traffic <= 1.1 * variant.one_pass_bytes, call
        if variant.function.startswith("models.head."):  # a copy of the logits would take gigabytes
            assert variant.stored_tensors <= variant.outputs, call
        reads_from_memory = 1 if variant.row_bytes <= CACHED_ROW_BYTES else variant.most_reads
        assert reads_from_memory <= READS.get(variant.function, 1), call
