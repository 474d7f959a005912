"""The real kernels of indexed attention, at the published sizes."""

import pytest
import torch

from llamafactory_sp.attention.indexed.selection import SCORE_KERNELS, SPARSE_KERNELS, choose_indexed_kernels
from llamafactory_sp.attention.indexed.shard import PLAIN_SCORES, PLAIN_SPARSE
from llamafactory_sp.attention.kernels.selection import is_installed
from llamafactory_sp.distributed.world import World
from tests.support.sparse import PUBLISHED, AtTheEndOfALargeTable, errors_of, random_inputs, score_error_of

pytestmark = [
    pytest.mark.on_gpus_too,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU; run `make test-gpu` on one"),
]
WORLD = World(uses_gpu=True)
each_model = pytest.mark.parametrize("spec", PUBLISHED.values(), ids=PUBLISHED)
each_kernel = pytest.mark.parametrize("kernel", SPARSE_KERNELS, ids=lambda kernel: kernel.name)


def inputs_for(kernel, spec, dtype=torch.bfloat16):
    if not is_installed(kernel.package) or not kernel.fits(spec, WORLD.device, dtype):
        pytest.skip(f"{kernel.name} is not installed, or does not fit")
    most_picks = spec.rule.most_picks
    return random_inputs(
        spec.heads, [1, 2, 63, 64, 65, 1000] + [most_picks] * 95, most_picks, 5000, dtype, WORLD.device
    )


@each_model
def test_the_self_check_drops_nothing(caplog, spec):
    kernels = choose_indexed_kernels("auto", [spec], torch.bfloat16, WORLD)
    assert kernels.score is not PLAIN_SCORES
    assert kernels.sparse[spec.heads] is not PLAIN_SPARSE
    assert "self-check" not in caplog.text


@each_model
@each_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_attention_matches_the_textbook(kernel, spec, dtype):
    assert max(errors_of(kernel, inputs_for(kernel, spec, dtype))) < 2 * torch.finfo(dtype).eps


@each_kernel
@pytest.mark.parametrize("values_before", [2**30, 2**31])
def test_the_end_of_a_table_beyond_32_bit_offsets(kernel, values_before):
    inputs = inputs_for(kernel, PUBLISHED["DeepSeek-V3.2"])
    assert max(errors_of(AtTheEndOfALargeTable(kernel, values_before), inputs)) < 0.02


@each_model
@pytest.mark.parametrize("kernel", SCORE_KERNELS, ids=lambda kernel: kernel.name)
def test_scores_match_the_textbook(kernel, spec):
    assert score_error_of(kernel, 131, spec.num_index_heads, spec.index_dim, 5001, torch.bfloat16, WORLD.device) < 1e-5
