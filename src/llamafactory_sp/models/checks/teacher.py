"""Telling, before any weight loads, whether a teacher can run on the student's shards."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from llamafactory_sp.config.options import DistillationOptions, LoraOptions, ModelOptions, Options, VisionOptions
from llamafactory_sp.data.media.processor import MediaProcessor
from llamafactory_sp.errors import UserError, counted
from llamafactory_sp.models.checks.support import check_model, sharing_obstacle
from llamafactory_sp.models.loading.description import ModelDescription
from llamafactory_sp.models.loading.pretrained import load_config
from llamafactory_sp.models.loading.tokenizer import load_processor, load_tokenizer, media_of, needed_vocabulary
from llamafactory_sp.models.support import Support, Teacher

logger = logging.getLogger(__name__)

_OWN_OPTIONS = {
    "model_name_or_path": "teacher_model",
    "model_revision": "teacher_model_revision",
    "adapter_name_or_path": "teacher_adapter",
    "quantization_bit": "teacher_quantization_bit",
    "rope_scaling or rope_theta": "teacher_rope_scaling",
    "rope_scaling": "teacher_rope_scaling",
}
_TOWER_GEOMETRY = ("patch_size", "temporal_patch_size", "spatial_merge_size", "pooling_kernel_size", "image_size")
"""These settings of a tower decide which pixels it takes, and how many features it makes of them."""
_SPARE_TOKEN = re.compile(r"reserved|unused|place.?holder|dummy|(extra|extra_id|special|control)_\d|\bpad(_token)?\b")
"""How vendors name the added tokens that no text holds. A later model of the family often gives some of them a use."""


def teacher_options(options: Options) -> Options:
    """Return the run's options with the teacher in the model's place, for code that loads or checks a model."""
    distillation = options.distillation
    assert distillation.teacher_model
    model = ModelOptions(
        model_name_or_path=distillation.teacher_model,
        model_revision=distillation.teacher_model_revision,
        rope_scaling=distillation.teacher_rope_scaling,
        cache_dir=options.model.cache_dir,
        trust_remote_code=options.model.trust_remote_code,
        flash_attn=options.model.flash_attn,
        fused_kernels=options.model.fused_kernels,
        moe_aux_loss_coef=0,
    )
    lora = LoraOptions(
        adapter_name_or_path=(distillation.teacher_adapter,) if distillation.teacher_adapter else (),
        quantization_bit=distillation.teacher_quantization_bit,
    )
    return replace(
        options,
        model=model,
        lora=lora,
        run=replace(options.run, finetuning_type="lora"),  # under which the base is frozen, and may be quantised
        vision=VisionOptions(),
        distillation=DistillationOptions(),
    )


@contextmanager
def naming_the_teacher() -> Iterator[None]:
    """Make the errors and log lines of code that got `teacher_options` name the teacher and its own options."""
    stock_factory = logging.getLogRecordFactory()

    def make_record(*args: object, **kwargs: object) -> logging.LogRecord:
        record = stock_factory(*args, **kwargs)
        if str(record.name).startswith("llamafactory_sp"):
            record.msg = _about_the_teacher(record.getMessage())
            record.args = ()
        return record

    logging.setLogRecordFactory(make_record)
    try:
        yield
    except UserError as error:
        error.args = (_about_the_teacher(str(error)),)
        raise
    finally:
        logging.setLogRecordFactory(stock_factory)


def _about_the_teacher(message: str) -> str:
    names = rf"\b({'|'.join(_OWN_OPTIONS)})\b"
    return f"In the teacher: {re.sub(names, lambda name: _OWN_OPTIONS[name[0]], message)}"


def load_teacher_config(options: Options) -> PreTrainedConfig:
    own_options = teacher_options(options)
    with naming_the_teacher():
        return load_config(own_options.model, own_options.lora.adapter_name_or_path, options.data.cutoff_len)


def with_teacher(support: Support, options: Options) -> Support:
    """Refuse a teacher that cannot run under these options, and return what the run may do with both models."""
    if not options.distillation.teacher_model:
        return support
    own_options = teacher_options(options)
    # Sharding and sharing are settled below, for both models.
    alone = replace(own_options, parallel=replace(options.parallel, sequence_parallel_size=1, share_prefixes=False))
    config = load_teacher_config(options)
    with naming_the_teacher():
        own_support = check_model(config, alone, 0)
    for model, is_shardable in ((options.model, support.is_shardable), (own_options.model, own_support.is_shardable)):
        if not is_shardable:
            raise UserError(
                f"Distillation needs our attention in both models, and {model.model_name_or_path} runs on its own. "
                "Choose a model that docs/models.md lists as exact."
            )
    support = support._replace(teacher=Teacher(config, own_support))
    cause = sharing_obstacle(config, options.data.cutoff_len)
    if not cause or not support.can_share:
        return support
    notice = ""
    if support.shares_prefixes:
        notice = f"The teacher cannot share the starts of sequences, because of {cause}. Each sequence runs whole."
    if notice and (options.data.group_by_prefix or options.data.split_turns):
        logger.warning("%s", notice)
        notice = ""
    return support._replace(can_share=False, shares_prefixes=False, sharing_notice=notice)


def fit_to_teacher(student: ModelDescription, options: Options) -> ModelDescription:
    """Refuse a teacher that reads the student's ids as other tokens. If it cannot read their media, rule those out."""
    name = options.distillation.teacher_model
    if not name:
        return student
    own_options = teacher_options(options)
    adapters = own_options.lora.adapter_name_or_path
    config = load_teacher_config(options)
    with naming_the_teacher():
        tokenizer = load_tokenizer(own_options.model, adapters)
        rows = needed_vocabulary(config, tokenizer, own_options.model, adapters)
    _check_tokens(student, tokenizer, rows, name)

    tokenisation = student.tokenisation
    if tokenisation.vision is None:
        return student
    vision = media_of(config, load_processor(config, tokenizer, own_options.model))
    if vision and _media_settings(vision) == _media_settings(tokenisation.vision):
        return student
    refusal = f"teacher_model={name} cannot read the student's images (it needs the same family and processor)"
    return student._replace(tokenisation=tokenisation._replace(vision=None, media_refusal=refusal))


def count_tokens(student: ModelDescription) -> int:
    """Return how many of the first rows of the student's head stand for tokens. The others only pad it."""
    return min(max(student.tokenisation.tokenizer.get_vocab().values()) + 1, student.vocabulary_size)


def _check_tokens(student: ModelDescription, tokenizer: PreTrainedTokenizerFast, rows: int, name: str) -> None:
    """Refuse a teacher unless it has each token that the student uses, under the same id. Warn if it has more."""
    num_tokens = count_tokens(student)
    student_tokenizer = student.tokenisation.tokenizer
    student_ids = student_tokenizer.get_vocab()
    own_ids = {token: token_id for token, token_id in tokenizer.get_vocab().items() if token_id < rows}
    spare = {token for token in _spare_tokens(student_tokenizer) if student_ids[token] < rows}
    differing = sorted(
        (token_id, token)
        for token, token_id in student_ids.items()
        if token_id < num_tokens and own_ids.get(token) != token_id and token not in spare
    )
    if not differing:
        unknown = own_ids.keys() - student_ids.keys() - _spare_tokens(tokenizer)
        if unknown:
            logger.warning(
                "The student lacks %s of the teacher, such as %r, and cannot learn to write them. If it should, "
                "put the teacher's tokenizer files in its folder.",
                counted(len(unknown), "token"),
                min(unknown, key=own_ids.__getitem__),
            )
        return
    token_id, token = differing[0]
    if token_id <= max(own_ids.values()):
        raise UserError(
            f"teacher_model={name} has another tokenizer: its id {token_id} is "
            f"{tokenizer.convert_ids_to_tokens(token_id)!r}, and the student's is {token!r}. "
            "Choose a teacher with the student's tokenizer."
        )
    raise UserError(
        f"teacher_model={name} lacks {counted(len(differing), 'token')} of the student, such as {token!r}, and would "
        "teach it never to write them. Choose a teacher that was trained with them, or leave out what adds them: "
        "add_tokens, add_special_tokens or the template."
    )


def _spare_tokens(tokenizer: PreTrainedTokenizerFast) -> set[str]:
    """Return the added tokens that only fill a place. Some templates write such a token without renaming it."""
    in_use = f"{tokenizer.chat_template} {tokenizer.bos_token} {tokenizer.eos_token}"
    named_as_spare = [token for token in tokenizer.get_added_vocab() if _SPARE_TOKEN.search(token.lower())]
    return {token for token in named_as_spare if token not in in_use}


def _media_settings(vision: MediaProcessor) -> object:
    """Return all that decides which tokens, positions and pixels an image or a video becomes."""
    config = vision.config
    tower = [getattr(config.vision_config, name, None) for name in (*_TOWER_GEOMETRY, "tokens_per_second")]
    is_two_way = getattr(config.get_text_config(), "use_bidirectional_attention", None)
    return type(vision), vision.placeholder_ids, vision.processor.to_json_string(), tower, is_two_way
