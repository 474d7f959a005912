"""The reference model's log-probabilities: computed once before training, and kept with every checkpoint."""

import gc
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm
from transformers import TrainerCallback
from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config

from llamafactory_sp.config.options import LoraOptions, Options
from llamafactory_sp.data.fingerprint import full_fingerprint
from llamafactory_sp.data.packing import Packs
from llamafactory_sp.data.sampler import StepSampler, training_sampler
from llamafactory_sp.data.shards import Shard, agree_on_shards
from llamafactory_sp.errors import UserError
from llamafactory_sp.models.adapters import merge_adapters
from llamafactory_sp.models.loading import grow_vocabulary, load_config, load_tokenizer, load_weights
from llamafactory_sp.models.support import check_model
from llamafactory_sp.models.tuning import adapters_to_merge
from llamafactory_sp.training.arguments import compute_dtype
from llamafactory_sp.training.assembly import connect_model
from llamafactory_sp.training.layout import Layout
from llamafactory_sp.training.objective import Forward
from llamafactory_sp.training.preferences.losses import answer_log_probs

logger = logging.getLogger(__name__)

REFERENCE_FILE = "reference_log_probs.safetensors"


class Reference(TrainerCallback):
    def __init__(self, splits: dict[str, Packs], options: Options, layout: Layout) -> None:
        self._splits, self._options, self._layout = splits, options, layout
        self._keys = {split: f"{split} {full_fingerprint(packs, layout.world)}" for split, packs in splits.items()}
        self._log_probs: dict[str, Tensor] = {}
        self.trainer: Any = None

    def prepare(self, resumed: Path | None, vocabulary_size: int) -> None:
        """Before the trained model loads, so that two models never take memory at once."""
        if resumed and (resumed / REFERENCE_FILE).is_file():
            stored = load_file(resumed / REFERENCE_FILE)
            self._log_probs = {split: stored[key] for split, key in self._keys.items() if key in stored}
        # Otherwise the trained model is its own reference, as it starts or without its adapter.
        is_lost = resumed and self._options.run.finetuning_type != "lora"
        if self._missing() and (self._options.preference.ref_model or is_lost):
            with self._layout.world.together(), _unsharded(self._layout):
                model = self._load(vocabulary_size)
            dtype = compute_dtype(self._options)
            with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
                self._compute(model)
            del model
            gc.collect()  # its forward refers to it

    def __call__(self, shard: Shard, forward: Forward) -> Tensor:
        if shard["split"] in self._log_probs:
            return self._log_probs[shard["split"]][shard["members"]].to(shard["targets"].device)
        with self._without_adapter():  # a run that only evaluates needs each value once
            return answer_log_probs(shard, forward, self._layout.group)

    def on_train_begin(self, *args: Any, **unused: Any) -> None:
        if self._missing():
            with self._without_adapter():
                self._compute(self.trainer.model_wrapped)

    def on_save(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        if args.should_save:
            by_key = {self._keys[split]: values for split, values in self._log_probs.items()}
            save_file(by_key, Path(args.output_dir, f"checkpoint-{state.global_step}", REFERENCE_FILE))

    def _missing(self) -> list[str]:
        return [split for split in self._splits if split not in self._log_probs]

    def _without_adapter(self) -> AbstractContextManager[Any]:
        model = self.trainer.model
        return model.disable_adapter() if isinstance(model, PeftModel) else nullcontext()

    @torch.no_grad()
    def _compute(self, model: Any) -> None:
        layout = self._layout
        model.eval()
        for split in self._missing():
            packs = self._splits[split]
            log_probs = torch.zeros(len(packs), 2, dtype=torch.float64)
            is_quiet = layout.world.rank > 0 or layout.arguments.disable_tqdm
            for shard in tqdm(
                layout.loader(packs, split, self._sampler(split)), f"Reference, {split}", disable=is_quiet
            ):
                agree_on_shards([shard], layout.world)
                shard = send_to_device(shard, layout.world.device)
                values = answer_log_probs(shard, partial(layout.run_model, model, shard), layout.group)
                log_probs[shard["members"]] = values.cpu() * (layout.group.rank == 0)
            self._log_probs[split] = layout.world.add_up(log_probs)

    def _sampler(self, split: str) -> StepSampler:
        """The micro-batches that will meet these values first, so that even the rounding agrees."""
        lengths, groups = self._splits[split].lengths, self._layout.group.count
        if split == "train":
            return replace(training_sampler(lengths, self._options, groups), drop_last=False)
        return StepSampler(
            lengths=lengths, batch_size=self._options.trainer["per_device_eval_batch_size"], groups=groups
        )

    def _load(self, vocabulary_size: int) -> Any:
        options, merged = self._options, adapters_to_merge(self._options)
        if name := options.preference.ref_model:
            options, merged = reference_options(options), ()
            logger.info("Loading the reference model %s.", name)
        torch.manual_seed(options.trainer["seed"])
        model = load_weights(load_config(options), options.model, compute_dtype(options))
        grow_vocabulary(model, vocabulary_size)
        model = merge_adapters(model, merged).to(self._layout.world.device)
        connect_model(model, options, self._layout)
        return model


def reference_options(options: Options) -> Options:
    model = replace(
        options.model,
        model_name_or_path=options.preference.ref_model or "",
        model_revision="main",
        train_from_scratch=False,
    )
    return replace(options, model=model, lora=LoraOptions())


def check_reference(options: Options, config: Any, tokenizer: Any) -> None:
    """The reference gets the trained model's tokens, under its layout."""
    if not options.preference.ref_model:
        return
    own = reference_options(options)
    other = load_config(own)
    if other.model_type != config.model_type:
        raise UserError(
            f"ref_model is of type {other.model_type}, and must be of the trained model's, {config.model_type}."
        )
    if not load_tokenizer(own).get_vocab().items() <= tokenizer.get_vocab().items():
        raise UserError(f"ref_model={options.preference.ref_model} has another tokenizer than the trained model.")
    check_model(other, own, 0)


@contextmanager
def _unsharded(layout: Layout) -> Iterator[None]:
    """Under ZeRO-3 a model would load in shards, which only an engine can run."""
    unset_hf_deepspeed_config()
    try:
        yield
    finally:
        if layout.engine.is_deepspeed:
            set_hf_deepspeed_config(layout.arguments.hf_deepspeed_config)
