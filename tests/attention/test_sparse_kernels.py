"""The GPU kernels of indexed attention, as far as they go without a card."""

import pytest
import torch

from llamafactory_sp.attention.indexed import cudnn, triton_kernels
from llamafactory_sp.attention.indexed.interface import PickRule
from llamafactory_sp.attention.indexed.selection import choose_indexed_kernels
from llamafactory_sp.attention.indexed.shard import PLAIN_SCORES, PLAIN_SPARSE
from llamafactory_sp.attention.indexed.triton_kernels import TritonScoreKernel, TritonSparseKernel
from llamafactory_sp.attention.kernels.interface import HeadSpec
from llamafactory_sp.distributed.world import World
from tests.support import cudnn_sparse_double
from tests.support.kernel_doubles import A100, B200, H100
from tests.support.sparse import PUBLISHED, errors_of, latent, random_inputs
from tests.support.triton_programs import assert_within_the_card, report_of

CUDNN = cudnn.CudnnSparseKernel()
PLAIN = "plain torch"


@pytest.fixture
def _on_an_h100(monkeypatch, tmp_path):
    monkeypatch.setattr(HeadSpec, "capability", H100)
    monkeypatch.setattr(triton_kernels, "find_spec", lambda name: name)
    cudnn_sparse_double.install(monkeypatch, tmp_path)


@pytest.fixture
def _plain_as_triton(monkeypatch):
    monkeypatch.setattr(TritonScoreKernel, "scores", PLAIN_SCORES.scores)
    monkeypatch.setattr(TritonSparseKernel, "forward", PLAIN_SPARSE.forward)
    monkeypatch.setattr(TritonSparseKernel, "backward", PLAIN_SPARSE.backward)


def names_chosen(model, preference="auto", dtype=torch.bfloat16):
    spec = PUBLISHED[model]._replace(rule=PickRule(16))
    kernels = choose_indexed_kernels(preference, [spec], dtype, World(uses_gpu=False))
    return kernels.sparse[spec.heads].name, kernels.score.name


@pytest.mark.usefixtures("_on_an_h100", "_plain_as_triton")
@pytest.mark.parametrize(
    ("card", "by_cudnn"),
    [(H100, {"DeepSeek-V3.2", "GLM-5.3", "Hy4"}), (B200, {"DeepSeek-V3.2", "GLM-5.3"}), (A100, ())],
)
def test_no_published_model_is_left_with_plain_torch(monkeypatch, caplog, card, by_cudnn):
    monkeypatch.setattr(HeadSpec, "capability", card)
    for model in PUBLISHED:
        assert names_chosen(model) == ("cuDNN" if model in by_cudnn else "Triton", "Triton"), model
    assert not caplog.text


@pytest.mark.usefixtures("_on_an_h100", "_plain_as_triton")
def test_the_option_the_type_an_old_card_and_a_faulty_library_each_rule_kernels_out(monkeypatch, caplog):
    assert names_chosen("Hy4", "sdpa") == ("Triton", "Triton")
    assert names_chosen("Hy4", "disabled") == (PLAIN, PLAIN)
    assert names_chosen("Hy4", dtype=torch.float32) == (PLAIN, PLAIN)
    assert not cudnn_sparse_double.calls
    monkeypatch.delattr(cudnn_sparse_double, "sparse_attention_forward_wrapper")  # as in an older release
    assert names_chosen("Hy4") == ("Triton", "Triton")
    assert "goes on without cuDNN" in caplog.text
    monkeypatch.setattr(HeadSpec, "capability", (7, 0))
    assert names_chosen("Hy4") == (PLAIN, PLAIN)


@pytest.mark.usefixtures("_on_an_h100")
@pytest.mark.parametrize(("rotated_dim", "most_picks", "width"), [(64, 128, 128), (0, 131, 256)])
def test_cudnn_matches_the_textbook_and_gets_one_width_of_picks(rotated_dim, most_picks, width):
    for counts in ([1, 40, most_picks], [1, 2]):
        inputs = random_inputs(latent(16, 512, rotated_dim), counts, most_picks, 150, torch.float16)
        assert max(errors_of(CUDNN, inputs)) < 1e-3
    assert cudnn_sparse_double.calls == [("forward", width), ("backward", width)] * 2


@pytest.mark.usefixtures("_on_an_h100", "_plain_as_triton")
def test_cudnn_leaves_the_gradient_of_too_large_a_table_to_triton(monkeypatch):
    inputs = random_inputs(latent(16, 512, 64), [1, 9], 128, 20, torch.float16)
    monkeypatch.setattr(cudnn, "MAX_TABLE_VALUES", inputs.table.numel() - 1)
    assert max(errors_of(CUDNN, inputs)) < 1e-3
    assert cudnn_sparse_double.calls == [("forward", 128)]


@pytest.mark.usefixtures("_on_an_h100")
def test_no_atomic_addition_runs_in_deterministic_mode(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr(triton_kernels, "PROGRAMS", "a module that must not be imported")
    assert max(errors_of(CUDNN, random_inputs(latent(16, 512, 64), [1, 9], 128, 20, torch.float16))) < 1e-3
    assert cudnn_sparse_double.calls == [("forward", 128)]


@pytest.mark.sweep
def test_the_interpreted_programs_pass_the_self_check_and_match_the_textbook():
    pytest.importorskip("triton")
    errors = report_of("sparse_programs", "interpret", interprets=True)
    assert errors.keys() > PUBLISHED.keys()
    assert all(error < 1e-3 for of_case in errors.values() for error in of_case), errors
    assert max(errors["scores"]) < 1e-6


@pytest.mark.sweep
def test_the_programs_compile_within_what_a_card_has():
    """DeepSeek has the widest latent rows, and Qwen4 the widest keys of an indexer. A.X-K2 has narrow rows."""
    pytest.importorskip("triton")
    cases = [f"{architecture}:DeepSeek-V3.2" for architecture in (80, 86, 90, 100)]
    cases += ["86:Qwen4", "100:Qwen4", "90:A.X-K2"]
    reports = report_of("sparse_programs", "compile", *cases)
    assert len(reports) == len(cases)
    for architecture, model, usage in reports:
        assert len(usage) == 4
        assert_within_the_card(usage, architecture, model)
