"""Which teachers are taken, and what is said of them, before any weights load."""

import pytest

from llamafactory_sp import UserError
from llamafactory_sp.models.checks.support import check_model
from llamafactory_sp.models.checks.teacher import fit_to_teacher, with_teacher
from llamafactory_sp.models.loading.description import describe_model
from llamafactory_sp.training.options import parse_options
from llamafactory_sp.training.stages import STAGES
from tests.support.models import byte_tokenizer, save_tiny_model


@pytest.fixture
def check(run_options, tmp_path):
    def save(name, tokens, model_type="llama", chat_template=None, **settings):
        folder = save_tiny_model(tmp_path / name, model_type, weights=False, vocab_size=320, **settings)
        tokenizer = byte_tokenizer()
        tokenizer.add_tokens(list(tokens), special_tokens=True)
        tokenizer.chat_template = chat_template
        tokenizer.save_pretrained(folder)
        return str(folder)

    def check(student_tokens=(), teacher_tokens=(), options=None, chat_template=None, **settings):
        models = {
            "model_name_or_path": save("student", student_tokens, chat_template=chat_template),
            "teacher_model": save("teacher", teacher_tokens, **settings),
        }
        options = parse_options(run_options | models | (options or {}))
        student = fit_to_teacher(describe_model(options.model, options.data, options.lora, STAGES["sft"]), options)
        return with_teacher(check_model(student.config, options, student.vocabulary_size), options)

    return check


def test_a_teacher_may_use_the_tokens_that_the_student_keeps_spare(check, caplog):
    spare = ["<|reserved_special_token_0|>", "<SPECIAL_34>", "<|reserved_special_token_1|>", "<|PAD_TOKEN|>"]
    used = ["<think>", "[THINK]", "<|reserved_special_token_0|>"]
    check(spare, used)
    assert "The student lacks 2 tokens of the teacher, such as '<think>'" in caplog.text
    with pytest.raises(UserError, match="and the student's is '<think>'"):
        check(used, spare)
    with pytest.raises(UserError, match="and the student's is '<SPECIAL_34>'"):
        check(spare, used, {"template": None}, chat_template="<SPECIAL_34>{{ messages[0].content }}")


def test_advice_about_the_teacher_names_its_own_options(check, caplog):
    check(max_position_embeddings=64)
    assert "In the teacher: cutoff_len=128 exceeds the 64 positions" in caplog.text
    assert "Consider teacher_rope_scaling." in caplog.text
    with caplog.at_level("INFO", "llamafactory_sp"):
        check(options={"teacher_rope_scaling": "yarn"}, max_position_embeddings=64)
    assert "In the teacher: Scaling the rotary positions by 2" in caplog.text


def test_starts_are_shared_only_if_the_teacher_can_share_them_too(check):
    assert check(model_type="qwen3_5_text").shares_prefixes
    support = check(max_position_embeddings=64, rope_parameters={"rope_type": "dynamic", "factor": 4.0})
    assert not support.can_share
    assert "The teacher cannot share the starts of sequences, because of rotary positions" in support.sharing_notice


def test_one_rank_is_not_advised_for_a_teacher_that_cannot_be_sharded(check):
    with pytest.raises(UserError, match="needs our attention in both models"):
        check(options={"sequence_parallel_size": 2}, model_type="falcon", alibi=True)
