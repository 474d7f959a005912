"""The reference model's log-probabilities: computed once before training, and kept with every checkpoint.

Those of a stream cannot be, and are computed for each micro-batch. The default reference is the model as it starts.
"""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from tqdm import tqdm

from llamafactory_sp.config.options import LoraOptions, Options
from llamafactory_sp.data.batching.fingerprint import full_fingerprint
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.shards import Shard, agree_on_shards
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.devices.upload import upload
from llamafactory_sp.distributed.mesh import CpGroup
from llamafactory_sp.errors import UserError, refuse
from llamafactory_sp.models.anatomy import Model, adapter_off
from llamafactory_sp.models.checks.support import check_model, is_quantised
from llamafactory_sp.models.loading.description import ModelDescription
from llamafactory_sp.models.loading.pretrained import load_config
from llamafactory_sp.models.loading.tokenizer import load_tokenizer
from llamafactory_sp.training.setup.assembly import assemble_model, connect_model
from llamafactory_sp.training.setup.layout import Layout
from llamafactory_sp.training.stages.frozen import FrozenModel, autocast_for, load_frozen
from llamafactory_sp.training.stages.stage import Forward, StoredReference

logger = logging.getLogger(__name__)

REFERENCE_FILE = "reference_log_probs.safetensors"
REFERENCE_VERSION = "1"
"""The file's `format_version`, in its metadata."""
WITH_ADAPTER = "with_adapter"
"""A key in the metadata, if the reference includes the adapter that the run continues."""


def answer_log_probs(shard: Shard, forward: Forward, group: CpGroup) -> Tensor:
    return summed_log_probs(shard, forward, group).view(-1, 2)  # [pairs, 2]


def summed_log_probs(shard: Shard, forward: Forward, group: CpGroup) -> Tensor:
    """Return the sum over the labels of each whole sequence. Gradients flow into this rank's tokens alone."""
    losses = forward(per_token=True)
    # In float64, as the margin is a small difference between sums over thousands of tokens.
    local = losses.new_zeros(len(shard.labelled_counts), dtype=torch.float64)
    local = local.index_add(0, shard.label_sequences, -losses.double()[shard.label_targets])
    total = local.detach().clone()
    group.peers(shard.ranks or group.ranks).add_up(total)
    return total + (local - local.detach())


class Reference:
    _policy: Model
    """The model that is trained."""

    def __init__(self, data: PreparedData, options: Options, layout: Layout, stored: StoredReference | None) -> None:
        """Made before the trained model loads, so that only a stream has two models in memory at once."""
        self._options = options
        self._layout = layout
        self._splits: dict[str, Packs] = {}
        if options.trainer.do_train and isinstance(data.train, Packs):
            self._splits["train"] = data.train
        if options.trainer.evaluates and data.eval is not None:
            self._splits["eval"] = data.eval
        self._keys = {name: f"{name} {full_fingerprint(packs, layout.world)}" for name, packs in self._splits.items()}
        known = stored.log_probs if stored else {}
        self._log_probs = {split: known[key] for split, key in self._keys.items() if key in known}
        self._has_adapter = stored.includes_adapter if stored else includes_adapter(options)
        self._held: nn.Module | None = None
        self._starting_adapter: dict[nn.Parameter, Tensor] = {}

        is_streamed = isinstance(data.train, Stream) and options.trainer.do_train
        is_needed = is_streamed or bool(self._missing())
        # Until its first step the trained model is its own reference. A new adapter can be switched off at any time.
        has_moved_on = is_needed and (is_streamed or stored is not None)
        self._swaps_adapter = has_moved_on and self._has_adapter and not layout.engine.shards_weights
        is_recoverable = options.run.finetuning_type == "lora" and (self._swaps_adapter or not self._has_adapter)
        if (is_needed and options.preference.ref_model) or (has_moved_on and not is_recoverable):
            self._use_second_model(keeps_it=is_streamed)
            gc.collect()  # a model's forward refers to the model, so only the collector frees it

    def connect(self, policy: Model) -> None:
        """Called once the trained model has loaded, and before a checkpoint replaces its weights."""
        self._policy = policy
        if self._swaps_adapter:
            trained = [weight for weight in policy.parameters() if weight.requires_grad]
            self._starting_adapter = {weight: weight.detach().clone() for weight in trained}

    def compute_missing(self, wrapped: nn.Module) -> None:
        """Compute the values that are not yet known, with the trained model as it started."""
        if self._missing():
            with self._as_it_started():
                self._compute(wrapped)

    @torch.no_grad()
    def __call__(self, shard: Shard, forward: Forward) -> Tensor:
        """Return the shard's values, [pairs, 2]. A stream and a run that only evaluates compute them here."""
        layout = self._layout
        if shard.split in self._log_probs:
            return upload(self._log_probs[shard.split][list(shard.members)], shard.targets.device)
        if self._held is not None:
            with autocast_for(self._options, layout.world.device):
                return answer_log_probs(shard, partial(layout.run_model, self._held, shard), layout.group)
        was_training = self._policy.training
        try:
            with self._as_it_started():
                self._policy.eval()
                return answer_log_probs(shard, forward, layout.group)
        finally:
            self._policy.train(was_training)

    def save(self, checkpoint: Path) -> None:
        by_key = {self._keys[split]: values for split, values in self._log_probs.items()}
        metadata = {"format_version": REFERENCE_VERSION}
        if self._has_adapter:
            metadata[WITH_ADAPTER] = "true"
        save_file(by_key, checkpoint / REFERENCE_FILE, metadata)

    @contextmanager
    def _as_it_started(self) -> Iterator[None]:
        """Turn the trained model into the reference for a while."""
        if not self._has_adapter:
            with adapter_off(self._policy):
                yield
            return
        trained = {weight: weight.data for weight in self._starting_adapter}
        try:
            for weight, start in self._starting_adapter.items():
                # The engine may have moved or cast the weight since it was copied.
                self._starting_adapter[weight] = start.to(weight)
                weight.data = self._starting_adapter[weight]
            yield
        finally:
            for weight, data in trained.items():
                weight.data = data

    def _missing(self) -> list[str]:
        return [split for split in self._splits if split not in self._log_probs]

    @torch.no_grad()
    def _compute(self, model: nn.Module) -> None:
        """Compute in the micro-batches that will meet these values first, so that even the rounding agrees."""
        layout = self._layout
        world = layout.world
        hides_bar = world.rank > 0 or layout.arguments.disable_tqdm
        model.eval()
        for split in self._missing():
            logger.info("Computing the reference's log-probabilities of the %s split.", split)
            log_probs = torch.zeros(len(self._splits[split]), 2, dtype=torch.float64)
            loader = layout.loader(self._splits[split], split, takes_all=True)
            for loaded in tqdm(loader, f"Reference, {split}", disable=hides_bar):
                if loaded is None:
                    continue
                shard = agree_on_shards([loaded], world)[0].to(world.device)
                values = answer_log_probs(shard, partial(layout.run_model, model, shard), layout.group)
                if shard.rank == 0:  # the ranks of a group have the same values, and all ranks are added up
                    log_probs[list(shard.members)] = values.cpu()
            self._log_probs[split] = world.add_up(log_probs)

    def _use_second_model(self, *, keeps_it: bool) -> None:
        model = self._load_with_adapter() if self._has_adapter else self._load()
        with autocast_for(self._options, self._layout.world.device):
            self._compute(model.module)
        if not keeps_it:
            model.engine.release(model.module)
            return
        self._held = model.module
        logger.info("Under streaming the reference model stays, and takes %.1f GiB on each rank.", model.local_gib)

    def _load_with_adapter(self) -> FrozenModel:
        """Load the policy a second time. Its adapter is not merged, as that would round it."""
        layout = self._layout
        with layout.world.together():
            model = assemble_model(layout.description, self._options, layout.engine, layout.world)
            model.requires_grad_(False)
            connect_model(model, layout)
        return FrozenModel(layout.engine.shard_frozen(model, layout.world), layout.engine)

    def _load(self) -> FrozenModel:
        options = self._options
        layout = self._layout
        if name := options.preference.ref_model:
            options = reference_options(options, name)
            logger.info("Loading the reference model %s.", name)
        with layout.world.together():
            config = load_config(options.model, options.lora.adapter_name_or_path, options.data.cutoff_len)
            if not is_quantised(config, options.lora):  # which stays whole
                refuse(f"In the reference model, {problem}" for problem in layout.engine.model_problems([config]))
        return load_frozen(config, options, layout, layout.description.vocabulary_size)


def includes_adapter(options: Options) -> bool:
    """Return whether the reference includes the adapter that the run goes on training.

    A run that only evaluates compares the adapter with its base, since against itself every pair would score alike.
    """
    return bool(options.lora.continued_adapter) and not options.preference.ref_model and options.trainer.do_train


def check_reference(options: Options, description: ModelDescription) -> None:
    """Refuse a `ref_model` that cannot take the trained model's tokens under its layout."""
    name = options.preference.ref_model
    if not name:
        return
    of_reference = reference_options(options, name)
    config = load_config(of_reference.model, (), of_reference.data.cutoff_len)
    trained_type = description.config.model_type
    if config.model_type != trained_type:
        raise UserError(
            f"ref_model is of type {config.model_type}, and must be of the trained model's, {trained_type}."
        )
    vocabulary = load_tokenizer(of_reference.model, ()).get_vocab()
    trained_vocabulary = description.tokenisation.tokenizer.get_vocab()
    if not vocabulary.items() <= trained_vocabulary.items():
        raise UserError(f"ref_model={name} has another tokenizer than the trained model.")
    check_model(config, of_reference, 0, takes_pairs=True)


def reference_options(options: Options, name: str) -> Options:
    model = replace(options.model, model_name_or_path=name, model_revision="main", train_from_scratch=False)
    return replace(options, model=model, lora=LoraOptions())
