import pytest
from transformers import AutoConfig

from tests.models.every_type.kinds import kinds_in, parts_lost_by_shrinking, with_every_kind


@pytest.mark.parametrize(
    ("model_type", "added"),
    [
        ("minimax_m3_vl", {"layer_types=indexed_attention", "mlp_layer_types=dense"}),
        ("qwen3_moe", {"sliding_window", "mlp_only_layers"}),
        ("glm_moe_dsa", {"indexer_types=shared"}),
        ("qwen4_moe_text", {"ple_layer_ids"}),
        ("llama", set()),
    ],
)
def test_the_kinds_that_a_default_config_lacks_are_added(model_type, added):
    default = kinds_in(AutoConfig.for_model(model_type))
    assert kinds_in(with_every_kind(AutoConfig.for_model(model_type))) == default | added


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3_moe", {"mlp_only_layers": [5]}),
        ("afmoe", {"num_dense_layers": 6}),
        ("ernie4_5_moe", {"moe_layer_start_index": 3, "moe_layer_interval": 3}),
        ("jamba", {}),  # it computes its `layer_types`
        ("gemma4_unified_text", {"num_kv_shared_layers": 2}),  # too shallow to have its first six layers twice
    ],
)
def test_shrinking_keeps_a_kind_of_layer_that_comes_late(model_type, settings):
    config = AutoConfig.for_model(model_type, num_hidden_layers=8, **settings)
    assert parts_lost_by_shrinking(config) == []
