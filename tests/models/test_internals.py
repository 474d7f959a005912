"""What we take from the private side of torch and transformers is still where we look for it."""

import inspect

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedModel, masking_utils
from transformers.core_model_loading import Transpose
from transformers.integrations import hub_kernels
from transformers.models.llama import modeling_llama

from llamafactory_sp.models import internals

IDS = torch.zeros(1, 4, dtype=torch.long)
CAUSAL = masking_utils.causal_mask_function


@pytest.mark.parametrize(
    ("factory", "arguments", "name", "value"),
    [
        ("and_masks", [CAUSAL], "mask_functions", (CAUSAL,)),
        ("or_masks", [CAUSAL], "mask_functions", (CAUSAL,)),
        ("sliding_window_overlay", [7], "sliding_window", 7),
        ("chunked_overlay", [5, IDS], "chunk_size", 5),
        ("blockwise_overlay", [IDS], "block_sequence_ids", IDS),
        ("remap_positions_for_packed_sequence", [CAUSAL, IDS], "mask_function", CAUSAL),
    ],
)
def test_a_mask_rule_is_a_closure_that_shows_its_kind_and_its_settings(factory, arguments, name, value):
    make = getattr(masking_utils, factory)
    rule = make(*arguments)
    assert internals.has_same_definition(rule, make(*arguments))
    assert not internals.has_same_definition(rule, masking_utils.packed_sequence_mask_function(IDS))
    captured = internals.captured_variable(rule, name)
    assert captured is value or captured == value


def test_attention_finds_its_rotation_by_a_global_name_which_a_copy_can_redefine():
    name = "apply_rotary_pos_emb"
    forward = inspect.unwrap(modeling_llama.LlamaAttention.forward)
    copy = internals.with_global_replaced(forward, name, print)
    assert internals.global_used_by(copy, name) is print
    assert internals.global_used_by(forward, name) is modeling_llama.apply_rotary_pos_emb
    assert internals.global_used_by(modeling_llama.LlamaMLP.forward, name) is None


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Transpose, "convert"), (hub_kernels, "is_torchdynamo_exporting"), (PreTrainedModel, "_load_pretrained_model")],
)
def test_what_we_patch_exists_and_is_restored(owner, name):
    stock = getattr(owner, name)
    with internals.patched(owner, name, print):
        assert getattr(owner, name) is print
    assert getattr(owner, name) is stock


def test_torch_shows_the_innermost_saved_tensors_hooks():
    assert internals.current_saved_tensors_hooks() is None
    with saved_tensors_hooks(str, repr), saved_tensors_hooks(id, hash):
        assert internals.current_saved_tensors_hooks() == (id, hash)


def test_torch_shows_what_a_view_belongs_to_and_counts_writes_through_it():
    tensor = torch.zeros(4)
    view = tensor[:2]
    assert internals.viewed_tensor(view) is tensor
    assert internals.viewed_tensor(tensor) is None
    writes = internals.write_count(tensor)
    view.add_(1)
    assert internals.write_count(tensor) > writes
