"""One step through the real trainer and engine. A huge SGD step leaves its gradient in the saved weights."""

import copy
import gc
import logging
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PrinterCallback, set_seed

from llamafactory_sp.config.options import LoraOptions, Options
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.prepare import PreparedData, prepare_data
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.families import decoder_of, family_of
from llamafactory_sp.models.anatomy import Model, disable_dropout, without_adapter
from llamafactory_sp.models.checks.shrinking import narrow_windows, shrunk
from llamafactory_sp.models.checks.stock_kernels import stock_without_libraries
from llamafactory_sp.models.loading.description import ModelDescription, describe_model
from llamafactory_sp.models.loading.pretrained import model_class
from llamafactory_sp.tools.verify.comparison import Comparison, Step, compare
from llamafactory_sp.tools.verify.samples import ROWS_READ, Chosen, choose
from llamafactory_sp.tools.verify.stock import stock_step
from llamafactory_sp.training.engines.choice import engines_reset_afterwards
from llamafactory_sp.training.engines.ddp import Ddp
from llamafactory_sp.training.engines.deepspeed import read_deepspeed_config
from llamafactory_sp.training.run import build_trainer, job
from llamafactory_sp.training.setup.arguments import compute_dtype
from llamafactory_sp.training.setup.assembly import assemble_model
from llamafactory_sp.training.setup.layout import Layout, lay_out
from llamafactory_sp.training.stages import STAGES

logger = logging.getLogger(__name__)

_LEARNING_RATE = 2.0**14
_ONE_REVEALING_STEP: dict[str, Any] = {
    **{"do_train": True, "max_steps": 1, "gradient_accumulation_steps": 1, "per_device_train_batch_size": 8},
    **{"optim": "sgd", "optim_args": None, "learning_rate": _LEARNING_RATE, "weight_decay": 0.0, "max_grad_norm": 0.0},
    **{"lr_scheduler_type": "constant", "lr_scheduler_kwargs": None, "warmup_steps": 0, "dataloader_drop_last": False},
    **{"do_eval": False, "eval_on_start": False, "eval_strategy": "no", "load_best_model_at_end": False},
    **{"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "push_to_hub": False},
    **{"disable_tqdm": True, "tf32": None, "fp16": False, "resume_from_checkpoint": None},
}
_DEEPSPEED_STEP_KEYS = ("optimizer", "scheduler", "gradient_clipping", "fp16", "gradient_accumulation_steps")
_DEEPSPEED_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu")
_MEDIA_IDS = ("image_token_id", "video_token_id", "audio_token_id", "vision_start_token_id", "vision_end_token_id")


def verify(options: Options, *, tiny: bool, max_tokens: int) -> Comparison:
    """All ranks call this together."""
    with tempfile.TemporaryDirectory() as own_folder, job(options := _for_one_step(options, own_folder)) as world:
        folder = Path(world.gather(own_folder)[world.rank - world.local_rank])
        options = replace(options, trainer=replace(options.trainer, output_dir=str(folder / "stepped")))
        with world.together():
            description = describe_model(options, STAGES[options.run.stage])
        packs = prepare_data(options, description.tokenisation, world).train
        packs = packs.preview().packs if isinstance(packs, Stream) else packs
        with world.together():
            if packs is None:
                raise UserError("dataset is missing. Give a name from dataset_info.json, or the path of a file.")
            chosen = choose(packs.samples, max_tokens, takes_media=description.tokenisation.vision is not None)
            if tiny:
                description, options, chosen = _made_tiny(description, options, chosen, folder / "tiny", world)
        narrow_windows(description.config, max(int(chosen.lengths.max()) // 8, 2))
        if world.rank == 0:
            print(f"Samples of {', '.join(map(str, chosen.lengths))} tokens are checked.", flush=True)

        with engines_reset_afterwards():
            loss, coef = _sharded_step(options, chosen, lay_out(description, options, world, saves=False))
        gc.collect()
        with world.together():
            comparison = _compare(loss, description, options, chosen, coef, world) if world.rank == 0 else None
        comparison = world.gather(comparison)[0]
        assert comparison is not None
        return comparison


def _for_one_step(options: Options, folder: str) -> Options:
    trainer = replace(options.trainer, **_ONE_REVEALING_STEP, output_dir=folder)
    if options.trainer.fp16:
        logger.warning("fp16 cannot hold this step, so it is checked in float32.")
    if config := read_deepspeed_config(trainer.deepspeed):
        trainer.deepspeed = {
            key: config[key] for key in config if key not in _DEEPSPEED_STEP_KEYS + _DEEPSPEED_BATCH_KEYS
        }
    data, stored = options.data, options.data.tokenized_path
    if not (stored and Path(stored).expanduser().exists()):
        rows = min(data.max_samples or ROWS_READ, ROWS_READ)
        data = replace(data, tokenized_path=None, max_samples=rows, val_size=0, eval_dataset=())
    return replace(
        options,
        trainer=trainer,
        data=data,
        run=replace(options.run, save_dtype="auto", early_stopping_steps=None),
        lora=replace(options.lora, loraplus_lr_ratio=None),
        parallel=replace(options.parallel, sequence_parallel_split="all"),  # or these short samples would stay whole
        preference=replace(options.preference, ref_model=None),
    )


def _made_tiny(
    description: ModelDescription, options: Options, chosen: Chosen, folder: Path, world: World
) -> tuple[ModelDescription, Options, Chosen]:
    """With a vocabulary of just the tokens that occur."""
    media_ids = {name: token for name in _MEDIA_IDS if (token := getattr(description.config, name, None))}
    used = (np.r_[sample.input_ids, sample.labels.clip(0)] for sample in chosen.samples)
    vocabulary = np.unique(np.concatenate([[0, *media_ids.values()], *used]))
    config, tokenisation = shrunk(description.config, len(vocabulary)), description.tokenisation
    for name, token in media_ids.items():
        setattr(config, name, int(vocabulary.searchsorted(token)))
    if tokenisation.vision:
        tokenisation = tokenisation._replace(vision=type(tokenisation.vision)(config, tokenisation.vision.processor))
    if world.local_rank == 0:
        set_seed(options.trainer.seed)
        settings = {"dtype": torch.float32, "trust_remote_code": options.model.trust_remote_code}
        model = model_class(config).from_config(copy.deepcopy(config), **settings)
        for weight in model.parameters():
            if weight.ndim == 2 and not weight.any():  # such as Gemma 3's projector, which would hide the images
                torch.nn.init.normal_(weight, std=len(weight) ** -0.5)
        for attention in model.modules():
            # Gemma 4 learns the scale of its scores. Unscaled ones are so sharp that rounding would look like a fault.
            if getattr(attention, "scaling", None) == 1 and hasattr(attention, "q_norm"):
                attention.q_norm.weight.data /= len(attention.q_norm.weight) ** 0.5
        model.save_pretrained(folder)
    options = replace(
        options,
        model=replace(options.model, model_name_or_path=str(folder), model_revision="main"),
        lora=replace(options.lora, adapter_name_or_path=()),
        freeze=replace(
            options.freeze, freeze_trainable_layers=int(np.clip(options.freeze.freeze_trainable_layers, -2, 2))
        ),
    )
    return ModelDescription(config, tokenisation, len(vocabulary)), options, chosen.renumbered(vocabulary)


def _sharded_step(options: Options, chosen: Chosen, layout: Layout) -> tuple[float, float]:
    """Its loss, and the weight of the experts' balancing loss in it."""
    # These samples are too short for sharing to pay, and say nothing of what it would spare on the whole data.
    planner = replace(layout.builder.planner, shares_all=True)
    layout = replace(layout, builder=replace(layout.builder, planner=planner, counts_missed=False))
    trainer = build_trainer(PreparedData(Packs.one_sample_each(chosen), None, []), options, layout, None)
    trainer.remove_callback(PrinterCallback)
    disable_dropout(trainer.model)
    trainer.processing_class = None  # its token ids do not fit a tiny model
    trainer.train()
    trainer.save_model(str(options.trainer.folder))  # as for a checkpoint, since the final save rounds the weights
    return trainer.losses.drain()["loss"], layout.support.aux_loss_coef


def _compare(
    loss: float, description: ModelDescription, options: Options, chosen: Chosen, coef: float, world: World
) -> Comparison:
    def load(options: Options, attention: str = "eager") -> Model:
        model = assemble_model(description, options, Ddp(), world)
        # Gemma 4's audio tower refuses SDPA, and nothing here runs one.
        parts = {name: attention for name in config.sub_configs if getattr(config, name) and name != "audio_config"}
        has_audio = getattr(config, "audio_config", None)
        without_adapter(model).set_attn_implementation(parts | {"": attention} if has_audio else attention)
        disable_dropout(model)
        return model.to(world.device).train()

    def step(model: Model, options: Options) -> Step:
        # The libraries of recurrent kernels multiply float32 in TF32, which is too coarse for a reference.
        is_float32 = compute_dtype(options) == torch.float32
        with stock_without_libraries() if is_float32 else nullcontext():
            return stock_step(model, chosen.samples, vision, options, coef)

    config, vision = description.config, description.tokenisation.vision
    in_float32 = replace(
        options, run=replace(options.run, pure_bf16=False), trainer=replace(options.trainer, bf16=False)
    )
    trusts_sdpa = family_of(config).is_tested and decoder_of(config).has_exact_sdpa
    unsharded = step(load(options, "sdpa" if trusts_sdpa else "eager"), options)
    model = load(in_float32)
    exact = step(model, in_float32)
    weights = {name: weight.detach().cpu() for name, weight in model.named_parameters() if name in exact.gradients}
    del model

    stepped = str(options.trainer.folder)
    if options.run.finetuning_type == "lora":
        adapters = (*options.lora.adapters_to_merge, stepped)
        saved = replace(
            in_float32,
            lora=replace(LoraOptions(), adapter_name_or_path=adapters, quantization_bit=options.lora.quantization_bit),
        )
    else:
        saved = replace(in_float32, model=replace(options.model, model_name_or_path=stepped, train_from_scratch=False))
    after = dict(load(saved).named_parameters())
    gradients = {name: (weight - after[name].detach().cpu()) / _LEARNING_RATE for name, weight in weights.items()}
    return compare(Step(loss, gradients), exact, unsharded, compute_dtype(options))
