"""Run one step through the real training code and engine, and compare it with the stock step.

The step is plain SGD, so under any engine its gradient is the change in the saved weights over the learning rate.
"""

import gc
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from llamafactory_sp.config.options import LoraOptions, Options
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.prepare import PreparedData, prepare_data
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.families import decoder_of, family_of
from llamafactory_sp.models.anatomy import Model, disable_dropout, without_adapter
from llamafactory_sp.models.checks.shrinking import narrow_windows
from llamafactory_sp.models.checks.stock_kernels import stock_without_libraries
from llamafactory_sp.models.checks.teacher import count_tokens, fit_to_teacher, teacher_options
from llamafactory_sp.models.loading.description import ModelDescription, describe_model
from llamafactory_sp.models.packed_stacks import unpack_stacks
from llamafactory_sp.models.support import Support
from llamafactory_sp.tools.verify.comparison import Comparison, Step, compare
from llamafactory_sp.tools.verify.one_step import LEARNING_RATE, options_for_one_step
from llamafactory_sp.tools.verify.samples import Chosen, choose
from llamafactory_sp.tools.verify.stock import StockTeacher, stock_step
from llamafactory_sp.tools.verify.tiny import make_tiny
from llamafactory_sp.training.building import build_loop
from llamafactory_sp.training.engines.choice import engines_reset_afterwards
from llamafactory_sp.training.engines.ddp import Ddp
from llamafactory_sp.training.run import job
from llamafactory_sp.training.setup.arguments import compute_dtype
from llamafactory_sp.training.setup.assembly import assemble_model
from llamafactory_sp.training.setup.layout import Layout, lay_out
from llamafactory_sp.training.stages import STAGES
from llamafactory_sp.training.stages.frozen import load_frozen_weights


def verify(options: Options, *, tiny: bool, max_tokens: int) -> Comparison:
    """Check one step of a config. All ranks call this together, and all get the same result."""
    with tempfile.TemporaryDirectory() as own_folder:
        options = options_for_one_step(options, own_folder)
        with job(options) as world:
            first_rank_of_node = world.rank - world.local_rank
            node_folder = Path(world.gather(own_folder)[first_rank_of_node])
            return _verify_in(node_folder, options, world, tiny, max_tokens)


def _verify_in(folder: Path, options: Options, world: World, tiny: bool, max_tokens: int) -> Comparison:
    options = replace(options, trainer=replace(options.trainer, output_dir=str(folder / "stepped")))
    with world.together():
        description = describe_model(options.model, options.data, options.lora, STAGES[options.run.stage])
        description = fit_to_teacher(description, options)
    packs = prepare_data(options, description.tokenisation, world).train
    if isinstance(packs, Stream):
        packs = packs.preview().packs
    with world.together():
        if packs is None:
            raise UserError("dataset is missing. Give a name from dataset_info.json, or the path of a file.")
        chosen = choose(packs.samples, max_tokens, takes_media=description.tokenisation.vision is not None)
        if tiny:
            description, options, chosen = make_tiny(description, options, chosen, folder / "tiny", world)
    # A sliding window is only checked if it is shorter than the samples.
    window = max(int(chosen.lengths.max()) // 8, 2)
    narrow_windows(description.config, window)
    if world.rank == 0:
        print(f"Samples of {', '.join(map(str, chosen.lengths))} tokens are checked.", flush=True)

    with engines_reset_afterwards():
        layout = lay_out(description, options, world, saves=False)
        support = layout.support
        if support.teacher:
            narrow_windows(support.teacher.config, window)
        loss = _sharded_step(options, chosen, layout)
        del layout
    gc.collect()

    comparison = None
    with world.together():
        if world.rank == 0:
            comparison = _compare_with_stock(loss, description, options, chosen, support, world)
    comparison = world.gather(comparison)[0]
    assert comparison is not None
    return comparison


def _sharded_step(options: Options, chosen: Chosen, layout: Layout) -> float:
    """Take the step, save the weights, and return its loss."""
    # These samples are too short for sharing to pay, and say nothing of what it would spare on the whole data.
    planner = replace(layout.builder.planner, shares_all=True)
    layout = replace(layout, builder=replace(layout.builder, planner=planner, counts_missed=False))
    packs = Packs.one_sample_each(chosen)
    # The tokenizer's ids do not fit a tiny model.
    loop = build_loop(PreparedData(packs, None, []), options, layout, with_tokenizer=False)
    disable_dropout(loop.prepared.model)
    loop.train(packs)
    loop.checkpointer.save_model(options.trainer.folder, is_final=False)  # a final save would round the weights
    return loop.reporter.losses.drain()["loss"]


def _compare_with_stock(
    loss: float, description: ModelDescription, options: Options, chosen: Chosen, support: Support, world: World
) -> Comparison:
    """Take the stock step in the run's dtype and in float32, and compare the sharded step with them."""

    def step(model: Model, options: Options, *, is_exact: bool) -> Step:
        teacher = None
        if support.teacher:
            frozen = _load_stock_teacher(support.teacher.config, options, world, is_exact=is_exact)
            teacher = StockTeacher(frozen, options.distillation, count_tokens(description))
        vision = description.tokenisation.vision
        # The libraries of recurrent kernels multiply float32 in TF32, which is too coarse for a reference.
        is_float32 = compute_dtype(options) == torch.float32
        with stock_without_libraries() if is_float32 else nullcontext():
            return stock_step(model, chosen.samples, vision, options, support.aux_loss_coef, teacher)

    attention = _usual_attention(description.config)
    unsharded = step(_load_stock(description, options, world, attention), options, is_exact=False)

    in_float32 = replace(
        options, run=replace(options.run, pure_bf16=False), trainer=replace(options.trainer, bf16=False)
    )
    model = _load_stock(description, in_float32, world)
    exact = step(model, in_float32, is_exact=True)
    before = {name: weight.detach().cpu() for name, weight in model.named_parameters() if name in exact.gradients}
    del model

    after = dict(_load_stock(description, _with_stepped_weights(in_float32), world).named_parameters())
    gradients = {name: (weight - after[name].detach().cpu()) / LEARNING_RATE for name, weight in before.items()}
    return compare(Step(loss, gradients), exact, unsharded, compute_dtype(options))


def _load_stock(description: ModelDescription, options: Options, world: World, attention: str = "eager") -> Model:
    """Load the whole model on this rank, with one of transformers' own attention implementations."""
    model = assemble_model(description, options, Ddp(), world)
    return _as_stock(model, attention, world).train()


def _load_stock_teacher(config: PreTrainedConfig, options: Options, world: World, *, is_exact: bool) -> Model:
    """Load the whole teacher on this rank. Under `is_exact` it gets eager attention."""
    own_options = teacher_options(options)
    model = load_frozen_weights(config, own_options, Ddp(), world, 0, own_options.lora.continued_adapter)
    return _as_stock(model, "eager" if is_exact else _usual_attention(config), world).eval()


def _usual_attention(config: PreTrainedConfig) -> str:
    trusts_sdpa = family_of(config).is_tested and decoder_of(config).has_exact_sdpa
    return "sdpa" if trusts_sdpa else "eager"


def _as_stock(model: Model, attention: str, world: World) -> Model:
    config = model.config
    unpack_stacks(model)
    if getattr(config, "audio_config", None):
        # Gemma 4's audio tower refuses SDPA, and nothing here runs one.
        parts = [name for name in config.sub_configs if getattr(config, name) and name != "audio_config"]
        without_adapter(model).set_attn_implementation(dict.fromkeys([*parts, ""], attention))
    else:
        without_adapter(model).set_attn_implementation(attention)
    disable_dropout(model)
    return model.to(world.device)


def _with_stepped_weights(options: Options) -> Options:
    """Return options that load the weights which the sharded step saved."""
    folder = str(options.trainer.folder)
    if options.run.finetuning_type == "lora":
        adapters = (*options.lora.adapters_to_merge, folder)
        lora = LoraOptions(
            adapter_name_or_path=adapters,
            quantization_bit=options.lora.quantization_bit,
            quantize_experts=options.lora.quantize_experts,
        )
        return replace(options, lora=lora)
    return replace(options, model=replace(options.model, model_name_or_path=folder, train_from_scratch=False))
