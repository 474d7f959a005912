"""The reference model's log-probabilities: computed once before training, and kept with every checkpoint.

Those of a stream cannot be, and are computed for each micro-batch. The default reference is the model as it starts.
"""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import tqdm
from transformers import Trainer, TrainerCallback

from llamafactory_sp.config.options import LoraOptions, Options
from llamafactory_sp.data.batching.fingerprint import full_fingerprint
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.shards import Shard, agree_on_shards
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.devices.upload import upload
from llamafactory_sp.distributed.mesh import CpGroup
from llamafactory_sp.errors import RankError, UserError
from llamafactory_sp.models.anatomy import adapter_off
from llamafactory_sp.models.checks.support import check_model, is_quantised
from llamafactory_sp.models.loading.description import ModelDescription
from llamafactory_sp.models.loading.pretrained import grow_vocabulary, load_config, load_tokenizer, load_weights
from llamafactory_sp.models.tuning.adapters import merge_adapters
from llamafactory_sp.training.engines.ddp import Ddp
from llamafactory_sp.training.engines.engine import Engine
from llamafactory_sp.training.setup.arguments import compute_dtype
from llamafactory_sp.training.setup.assembly import assemble_model, connect_model
from llamafactory_sp.training.setup.layout import Layout
from llamafactory_sp.training.stages.stage import Forward

logger = logging.getLogger(__name__)

REFERENCE_FILE = "reference_log_probs.safetensors"
_FORMAT_VERSION = "1"
"""In the file's metadata. A file without one has version 1."""
_WITH_ADAPTER = "with_adapter"
"""A key in the metadata, if the reference includes the adapter that the run continues."""


def answer_log_probs(shard: Shard, forward: Forward, group: CpGroup) -> Tensor:
    return summed_log_probs(shard, forward, group).view(-1, 2)  # [pairs, 2]


def summed_log_probs(shard: Shard, forward: Forward, group: CpGroup) -> Tensor:
    """Over the labels of each whole sequence. Gradients flow into this rank's tokens alone."""
    losses = forward(per_token=True)
    # In float64, as the margin is a small difference between sums over thousands of tokens.
    mine = losses.new_zeros(len(shard.labelled_counts), dtype=torch.float64)
    mine = mine.index_add(0, shard.label_sequences, -losses.double()[shard.label_targets])
    total = mine.detach().clone()
    if group.size > 1 and len(total):
        dist.all_reduce(total, group=group.process_group)
    return total + (mine - mine.detach())


class Reference(TrainerCallback):
    trainer: Trainer

    def __init__(self, data: PreparedData, options: Options, layout: Layout, resumed: Path | None) -> None:
        """Before the trained model loads, so that only a stream has two models in memory at once."""
        used = (("train", data.train, options.trainer.do_train), ("eval", data.eval, options.trainer.evaluates))
        self._splits = splits = {split: packs for split, packs, is_used in used if isinstance(packs, Packs) and is_used}
        self._keys = {split: f"{split} {full_fingerprint(packs, layout.world)}" for split, packs in splits.items()}
        self._options, self._layout = options, layout
        file = resumed / REFERENCE_FILE if resumed and (resumed / REFERENCE_FILE).is_file() else None
        with layout.world.together():
            stored = _read(file) if file else {}
        self._log_probs = {split: stored[key] for split, key in self._keys.items() if key in stored}
        self._held: nn.Module | None = None
        self._has_adapter = _keeps_adapter(options, file)
        self._starting_adapter: dict[nn.Parameter, Tensor] = {}
        is_streamed = isinstance(data.train, Stream) and options.trainer.do_train
        is_needed = is_streamed or bool(self._missing())
        # Until its first step the trained model is its own reference. A new adapter can be switched off at any time.
        has_moved_on = is_needed and (is_streamed or resumed is not None)
        self._swaps_adapter = has_moved_on and self._has_adapter and not layout.engine.shards_weights
        is_recoverable = options.run.finetuning_type == "lora" and (self._swaps_adapter or not self._has_adapter)
        if (is_needed and options.preference.ref_model) or (has_moved_on and not is_recoverable):
            model, engine = self._load_with_adapter() if self._has_adapter else self._load()
            with self._autocast():
                self._compute(model)
            if is_streamed:
                self._held, size = model, sum(engine.local_part(weight).nbytes for weight in model.parameters()) / 2**30
                logger.info("Under streaming the reference model stays, and takes %.1f GiB on each rank.", size)
            else:
                engine.release(model)
            del model
            gc.collect()  # its forward refers to it

    def connect(self, trainer: Trainer) -> None:
        """Called once the trained model has loaded, and before a checkpoint replaces its weights."""
        self.trainer = trainer
        if self._swaps_adapter:
            trained = (weight for weight in trainer.model_wrapped.parameters() if weight.requires_grad)
            self._starting_adapter = {weight: weight.detach().clone() for weight in trained}

    @torch.no_grad()
    def __call__(self, shard: Shard, forward: Forward) -> Tensor:
        """Computes what is not stored: a stream's values, and those that a run which only evaluates needs once."""
        layout, model = self._layout, self.trainer.model_wrapped
        if shard.split in self._log_probs:
            return upload(self._log_probs[shard.split][list(shard.members)], shard.targets.device)
        if self._held is not None:
            with self._autocast():
                return answer_log_probs(shard, partial(layout.run_model, self._held, shard), layout.group)
        was_training = model.training
        try:
            with self._as_it_started():
                model.eval()  # for NEFTune
                return answer_log_probs(shard, forward, layout.group)
        finally:
            model.train(was_training)

    def on_train_begin(self, *args: object, **_: object) -> None:
        if self._missing():
            with self._as_it_started():
                self._compute(self.trainer.model_wrapped)

    def save(self, checkpoint: Path) -> None:
        by_key = {self._keys[split]: values for split, values in self._log_probs.items()}
        metadata = {"format_version": _FORMAT_VERSION}
        if self._has_adapter:
            metadata[_WITH_ADAPTER] = "true"
        save_file(by_key, checkpoint / REFERENCE_FILE, metadata)

    @contextmanager
    def _as_it_started(self) -> Iterator[None]:
        """Turn the trained model into the reference for a while."""
        if not self._has_adapter:
            with adapter_off(self.trainer.model):
                yield
            return
        trained = {weight: weight.data for weight in self._starting_adapter}
        try:
            for weight, start in self._starting_adapter.items():
                # The engine may have moved or cast the weight since it was copied.
                self._starting_adapter[weight] = weight.data = start.to(weight)
            yield
        finally:
            for weight, data in trained.items():
                weight.data = data

    def _autocast(self) -> torch.autocast:
        dtype = compute_dtype(self._options)
        return torch.autocast(self._layout.world.device.type, dtype, enabled=dtype != torch.float32)

    def _missing(self) -> list[str]:
        return [split for split in self._splits if split not in self._log_probs]

    @torch.no_grad()
    def _compute(self, model: nn.Module) -> None:
        """In the micro-batches that will meet these values first, so that even the rounding agrees."""
        layout, world = self._layout, self._layout.world
        model.eval()
        for split in self._missing():
            log_probs = torch.zeros(len(self._splits[split]), 2, dtype=torch.float64)
            loader = layout.loader(self._splits[split], split, takes_all=True)
            for loaded in tqdm(loader, f"Reference, {split}", disable=world.rank > 0 or layout.arguments.disable_tqdm):
                shard = agree_on_shards([loaded], world)[0].to(world.device)
                values = answer_log_probs(shard, partial(layout.run_model, model, shard), layout.group)
                log_probs[list(shard.members)] = values.cpu() * (layout.group.rank == 0)
            self._log_probs[split] = world.add_up(log_probs)

    def _load_with_adapter(self) -> tuple[nn.Module, Engine]:
        """Load the policy a second time. Its adapter is not merged, as that would round it."""
        layout = self._layout
        with layout.world.together():
            model = assemble_model(layout.description, self._options, layout.engine, layout.world)
            model.requires_grad_(False)
            connect_model(model, layout)
        return layout.engine.shard_frozen(model, layout.world), layout.engine

    def _load(self) -> tuple[nn.Module, Engine]:
        """Sharded like the policy, by the engine that comes with it."""
        options, layout, world = self._options, self._layout, self._layout.world
        if name := options.preference.ref_model:
            options = reference_options(options, name)
            logger.info("Loading the reference model %s.", name)
        with world.together():
            config = load_config(options.model, options.lora.adapter_name_or_path, options.data.cutoff_len)
        is_whole = is_quantised(config, options.lora)  # which no engine can shard
        engine = Ddp() if is_whole else layout.engine
        torch.manual_seed(options.trainer.seed)
        with world.together(), layout.engine.loading_whole(layout.arguments) if is_whole else nullcontext():
            on_meta = engine.loads_on_first_rank and world.rank > 0
            try:
                model = load_weights(config, options.model, compute_dtype(options), on_meta=on_meta)
            except UserError as error:
                raise (RankError if engine.loads_collectively else UserError)(str(error)) from None
            grow_vocabulary(model, layout.description.vocabulary_size)
            model = merge_adapters(model, options.lora.adapters_to_merge).requires_grad_(False)
            connect_model(model, layout)
        return engine.shard_frozen(model, world), engine


def _keeps_adapter(options: Options, file: Path | None) -> bool:
    """Return whether the reference includes the adapter that the run goes on training.

    A run that only evaluates compares the adapter with its base, since against itself every pair would score alike.
    """
    adapter = options.lora.continued_adapter
    if not adapter or options.preference.ref_model or not options.trainer.do_train:
        return False
    if file and _WITH_ADAPTER not in _metadata(file):
        logger.warning("An earlier release began this run, so its reference stays the model without %s.", adapter)
        return False
    return True


def check_reference(options: Options, description: ModelDescription) -> None:
    """The reference gets the trained model's tokens, under its layout."""
    if not (name := options.preference.ref_model):
        return
    own, trained_type = reference_options(options, name), description.config.model_type
    config = load_config(own.model, (), own.data.cutoff_len)
    if config.model_type != trained_type:
        raise UserError(
            f"ref_model is of type {config.model_type}, and must be of the trained model's, {trained_type}."
        )
    if not load_tokenizer(own.model, ()).get_vocab().items() <= description.tokenisation.tokenizer.get_vocab().items():
        raise UserError(f"ref_model={name} has another tokenizer than the trained model.")
    check_model(config, own, 0, takes_pairs=True)


def reference_options(options: Options, name: str) -> Options:
    model = replace(options.model, model_name_or_path=name, model_revision="main", train_from_scratch=False)
    return replace(options, model=model, lora=LoraOptions())


def _metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def _read(path: Path) -> dict[str, Tensor]:
    if _metadata(path).get("format_version", "1") != _FORMAT_VERSION:
        raise UserError(f"{path} comes from a newer llamafactory-sp. Upgrade to resume from it.")
    return load_file(path)
