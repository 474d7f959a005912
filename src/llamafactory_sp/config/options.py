"""Every option of ours, declared once. Parsing, `--help` and the reference page all read these classes."""

import math
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import ConfigDict, Field

if TYPE_CHECKING:
    from llamafactory_sp.config.trainer import TrainerOptions

Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
RopeScaling = Literal["linear", "dynamic", "yarn", "llama3"] | dict[str, object] | None
# fmt: off
ToolFormat = Literal[
    "default", "qwen", "qwen3_5", "llama3", "gemma4", "glm4", "glm4_moe", "lfm2", "ling", "minimax1", "minimax2",
    "mistral", "seed_oss",
]
# fmt: on


@dataclass(frozen=True)
class Section:
    """A group of options. Each subclass's docstring is its heading in `--help` and in the reference page."""

    __pydantic_config__ = ConfigDict(use_attribute_docstrings=True)

    def changed(self) -> list[str]:
        """Return the names of the options that differ from their defaults."""
        return [name for name, value in vars(self).items() if value != getattr(type(self), name)]


@dataclass(frozen=True, kw_only=True)
class RunOptions(Section):
    """Run"""

    stage: Literal["sft", "pt", "dpo"] = "sft"
    """Supervised fine-tuning on conversations, pre-training on plain text, or learning from preference pairs."""
    finetuning_type: Literal["lora", "full", "freeze"] = "lora"
    """Which weights are trained."""
    pure_bf16: bool = False
    """Keep the weights in bfloat16 too. Plain `bf16` computes in bfloat16 and keeps trainable weights in float32."""
    gradient_dtype: Literal["float32", "bfloat16"] = "float32"
    """Under `bf16`, the type in which ZeRO and FSDP2 add gradients up. `bfloat16` saves memory and traffic."""
    save_dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type of the final save, and of an export. `auto` is the compute type for a model, else the weights' own."""
    disable_shuffling: bool = False
    """Train on the samples in their order."""
    overwrite_output_dir: bool = False
    """Start again instead of resuming. Earlier checkpoints move to `previous-run-N/` in the output folder."""
    plot_loss: bool = False
    """Draw the losses by step, and the held-out loss by position, as `training_*.png`."""
    compute_accuracy: bool = False
    """Evaluation also gives `eval_accuracy`: the share of labelled tokens that are the most likely one."""
    early_stopping_steps: Count | None = None
    """Stop once this many evaluations in a row have not improved `metric_for_best_model`, or else the loss."""
    use_dft_loss: bool = False
    """Dynamic fine-tuning: weigh each token's loss by the probability that the model gives it."""
    logging_dir: str | None = None
    """Where TensorBoard writes, under `report_to: tensorboard`."""
    log_dir: str | None = None
    """A folder for one log per rank, `rank-N.log`."""
    profile_steps: Annotated[int, Field(ge=0)] = 0
    """Trace this many steps with torch's profiler, after three of warm-up, into `profile/` in the output folder."""


@dataclass(frozen=True, kw_only=True)
class ParallelOptions(Section):
    """Sequence parallelism"""

    sequence_parallel_size: Count = 1
    """Ranks that share one micro-batch. It must divide the number of launched ranks."""
    sequence_parallel_mode: Literal["zigzag-ring", "ulysses", "hybrid"] = "zigzag-ring"
    """How the ranks of a group compute attention together. `hybrid` is Ulysses in a machine and a ring across them."""
    ulysses_size: Count | None = None
    """Under `hybrid`, the ranks that trade heads. By default the most that fit a machine and the KV heads."""
    sequence_parallel_split: Literal["auto", "all"] = "auto"
    """`auto` keeps as many samples whole on one rank as an even load allows. `all` splits every sample."""
    balance_across_groups: bool = True
    """Give each sample of a step its own number of ranks, so that no group waits. It changes no result."""
    share_prefixes: bool = True
    """Compute once what the sequences of a micro-batch start with, where that pays. It changes no result."""
    ring_engine: Literal["native", "ring-flash-attn"] = "native"
    """Whose ring runs the split samples. `ring-flash-attn` needs GPUs, a 16-bit type and the `flash` extra."""
    keep_attention_results: bool = True
    """Keep attention results, which about doubles what checkpoints hold. If left out, GPUs drop them where needed."""


@dataclass(frozen=True, kw_only=True)
class ShardingOptions(Section):
    """Expert parallelism and hybrid sharding, under FSDP2"""

    expert_parallel_size: Count = 1
    """Ranks that share out each layer's experts, and send each other tokens. It must divide the experts and ranks."""
    dp_replicate_size: Count = 1
    """Copies of the model, each sharded over its own run of ranks. They add up their gradients once a step."""


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Section):
    """Model"""

    model_name_or_path: str = ""
    """A model on the Hugging Face Hub, or a folder. Required."""
    model_revision: str = "main"
    """The branch, tag or commit of a hub model."""
    cache_dir: str | None = None
    """Where downloads and tokenised data are kept, instead of the Hugging Face cache."""
    trust_remote_code: bool = False
    """Allow code from the model's repository to run."""
    flash_attn: Literal["auto", "disabled", "sdpa", "fa2", "fa3", "fa4", "cudnn"] = "auto"
    """The attention kernel to try first. `sdpa` uses only what comes with torch, and `disabled` nothing fused."""
    fused_kernels: Literal["auto", "true", "false"] = "auto"
    """Fuse the head, norms, RoPE, activations, projections, experts and the ring's merge. `auto` does so on GPUs."""
    rope_scaling: RopeScaling = None
    """Stretch the rotary positions: a mapping as in config.json, or a method that fits them to `cutoff_len`."""
    rope_theta: Annotated[float, Field(gt=1)] | None = None
    """The base of the rotary positions, in place of the model's."""
    add_tokens: tuple[str, ...] = ()
    """Ordinary tokens to add to the tokenizer."""
    add_special_tokens: tuple[str, ...] = ()
    """Special tokens to add to the tokenizer."""
    resize_vocab: bool = False
    """Grow the embeddings to fit the tokenizer. Adding tokens through the two options above implies it."""
    split_special_tokens: bool = False
    """Encode all special tokens in your text as plain text. The delimiters of turns, calls and media always are."""
    train_from_scratch: bool = False
    """Start from random weights."""
    disable_gradient_checkpointing: bool = False
    """Turn activation checkpointing off."""
    activation_budget_gib: Amount | None = None
    """Memory on each rank for checkpoints, and for results that spare recomputation. If left out, GPUs find it."""
    use_reentrant_gc: bool = False
    """Checkpointing is always non-reentrant, with the same results. `true` is noted in the log."""
    use_unsloth_gc: bool = False
    """Offload checkpoints and kept attention results to host memory. If left out, GPUs turn it on where needed."""
    tiled_mlp: bool = False
    """Run each MLP a tile of tokens at a time, which saves memory. If left out, GPUs turn it on where needed."""
    enable_liger_kernel: bool = False
    """On GPUs, use Liger's norm, rotary and MLP kernels, and ours for what it leaves. Needs `liger-kernel`."""
    moe_aux_loss_coef: Amount | None = None
    """The weight of the experts' balancing loss, which is computed for each sample. Off unless the model asks."""

    @property
    def adds_tokens(self) -> bool:
        return bool(self.add_tokens or self.add_special_tokens)

    @property
    def may_grow_vocabulary(self) -> bool:
        return self.resize_vocab or self.adds_tokens


@dataclass(frozen=True, kw_only=True)
class LoraOptions(Section):
    """LoRA"""

    adapter_name_or_path: tuple[str, ...] = ()
    """Adapters to start from. The last goes on training with its own settings, and the others are merged first."""
    create_new_adapter: bool = False
    """Merge all of those adapters, and train a new one."""
    lora_rank: Count = 8
    """The rank of the adapter's matrices."""
    lora_alpha: int | None = None
    """The adapter's scale, times its rank. Twice the rank if left out."""
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout before the adapter."""
    lora_target: tuple[str, ...] = ("all",)
    """The layers to adapt. `all` is the routed experts and every linear layer but the head, except in frozen parts."""
    additional_target: tuple[str, ...] = ()
    """Modules to train in full and save with the adapter. New tokens always add the embeddings and the head."""
    loraplus_lr_ratio: Annotated[float, Field(gt=0)] | None = None
    """LoRA+: the second matrices, and trained vectors, learn at this many times `learning_rate`."""
    loraplus_lr_embedding: Amount = 1e-6
    """Under LoRA+, the learning rate of the second matrix of an adapter on the embeddings."""
    use_rslora: bool = False
    """Divide `lora_alpha` by the square root of the rank instead."""
    use_dora: bool = False
    """Learn each weight's magnitude apart from its direction."""
    save_merged_model: bool | None = None
    """Also save the adapter merged into its base, in `merged-for-serving`. By default, if vLLM cannot load it alone."""
    quantization_bit: int | None = None
    """QLoRA: hold the base model in 4 or 8 bits. Needs the `qlora` extra."""
    quantization_method: Literal["bnb", "bitsandbytes"] = "bnb"
    """The library that quantises."""
    quantization_type: Literal["nf4", "fp4"] = "nf4"
    """The 4-bit number format."""
    double_quantization: bool = True
    """Quantise the 4-bit scales too."""
    quantize_experts: bool = True
    """Under `quantization_bit`, quantise the routed experts too. Otherwise they stay in 16 bits."""

    @property
    def continued_adapter(self) -> str | None:
        """The adapter that goes on training, if there is one."""
        if self.create_new_adapter or not self.adapter_name_or_path:
            return None
        return self.adapter_name_or_path[-1]

    @property
    def adapters_to_merge(self) -> tuple[str, ...]:
        return self.adapter_name_or_path if self.create_new_adapter else self.adapter_name_or_path[:-1]


@dataclass(frozen=True, kw_only=True)
class FreezeOptions(Section):
    """Freeze tuning"""

    freeze_trainable_layers: int = 2
    """How many of the last layers are trained. A negative number counts the first layers."""
    freeze_trainable_modules: tuple[str, ...] = ("all",)
    """The parts of those layers that are trained, such as `mlp` or `self_attn`."""
    freeze_extra_modules: tuple[str, ...] = ()
    """Modules outside the layers that are trained too, such as `embed_tokens` or `lm_head`."""


@dataclass(frozen=True, kw_only=True)
class VisionOptions(Section):
    """Images and video"""

    media_dir: str | None = None
    """Where relative media paths start, instead of `dataset_dir`. After that a path is tried as written."""
    image_max_pixels: Count = 768 * 768
    """Larger images are scaled down to this area."""
    image_min_pixels: Count = 32 * 32
    """Smaller images are scaled up to this area."""
    image_do_pan_and_scan: bool = False
    """For Gemma 3: follow a long or tall image with up to four crops of it."""
    crop_to_patches: bool | None = None
    """For InternVL: cut images into tiles. By default that is done only with the model's own chat template."""
    video_max_pixels: Count = 256 * 256
    """Larger frames are scaled down to this area."""
    video_min_pixels: Count = 16 * 16
    """Smaller frames are scaled up to this area."""
    video_fps: Annotated[float, Field(gt=0)] = 2.0
    """Frames taken from each second of a video. A list of frames is taken to have this rate."""
    video_maxlen: Count = 128
    """The most frames taken from a video."""
    freeze_vision_tower: bool = True
    """Leave the vision tower as it is, in full tuning too."""
    freeze_multi_modal_projector: bool = True
    """Leave the projector between the tower and the language model as it is."""
    freeze_language_model: bool = False
    """Leave the language model as it is."""


@dataclass(frozen=True, kw_only=True)
class PreferenceOptions(Section):
    """Preferences"""

    pref_loss: Literal["sigmoid", "hinge", "nca_pair", "ipo", "orpo", "simpo"] = "sigmoid"
    """The loss of a pair. The last three average an answer's log-probabilities, and the last two need no reference."""
    pref_beta: Annotated[float, Field(gt=0)] = 0.1
    """How strongly the loss reacts to the margin between the answers."""
    pref_ftx: Amount = 0.0
    """The weight of the chosen answer's mean next-token loss, which is added."""
    dpo_label_smoothing: Amount = 0.0
    """For `sigmoid`: the share of pairs that are taken to be labelled the wrong way round."""
    simpo_gamma: float = 0.5
    """For `simpo`: the margin to aim for."""
    ref_model: str | None = None
    """The reference model, instead of the model as it starts, with any adapter that it was given."""

    @property
    def needs_reference(self) -> bool:
        return self.pref_loss not in ("orpo", "simpo")


@dataclass(frozen=True, kw_only=True)
class DistillationOptions(Section):
    """Distillation"""

    teacher_model: str | None = None
    """A model with the same tokenizer, whose distribution over each labelled token is learned in place of the label."""
    teacher_model_revision: str = "main"
    """The branch, tag or commit of a teacher on the hub."""
    teacher_adapter: str | None = None
    """A LoRA adapter that belongs to the teacher."""
    teacher_quantization_bit: int | None = None
    """Hold the teacher in 4 or 8 bits, whole on every rank. Needs the `qlora` extra."""
    teacher_rope_scaling: RopeScaling = None
    """`rope_scaling` for the teacher, which does not follow the student's."""
    distill_beta: Share = 0.0
    """0 is KL(teacher, student), and 1 is the reverse. Between them lies the generalised Jensen-Shannon divergence."""
    distill_temperature: Annotated[float, Field(gt=0)] = 1.0
    """Divides both models' logits in the divergence."""
    distill_cross_entropy: Share = 0.0
    """The share of the loss that is the cross-entropy of the labels. The divergence has the rest."""


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Section):
    """Export"""

    export_dir: str | None = None
    """The folder that `export` writes."""
    export_size: Count = 5
    """The largest weights file, in GB."""
    export_device: Literal["cpu", "auto"] = "cpu"
    """Where adapters are merged. `auto` uses a GPU."""


@dataclass(frozen=True, kw_only=True)
class DataOptions(Section):
    """Data"""

    dataset: tuple[str, ...] = ()
    """Names from `dataset_info.json`, or paths of files or folders."""
    eval_dataset: tuple[str, ...] = ()
    """The same, for evaluation."""
    eval_on_each_dataset: bool = False
    """Evaluation also gives its figures for each dataset, such as `eval_NAME_loss`."""
    dataset_dir: str = "data"
    """The folder that holds `dataset_info.json`."""
    sample_by: Literal["line", "document"] = "line"
    """Whether a row of a text file is a line or the whole file. An entry of `dataset_info.json` may set its own."""
    streaming: bool = False
    """Read and tokenise the training data as training goes, instead of beforehand. Needs `max_steps`."""
    buffer_size: Count = 16384
    """Under `streaming`, the rows that are shuffled and packed together."""
    template: str | None = None
    """The chat format. Without it, the model's own chat template is used."""
    cutoff_len: Annotated[int, Field(ge=2)] = 2048
    """The most tokens in a sample, and in a pack."""
    overlong_samples: Literal["truncate", "drop", "error"] = "truncate"
    """What happens to a sample longer than `cutoff_len`."""
    skip_invalid_samples: bool = False
    """Skip rows that cannot be read, instead of stopping."""
    weight_column: str | None = None
    """The column, such as `reward`, that multiplies each row's loss. Without it, that is any `weight`."""
    ignored_columns: tuple[str, ...] = ()
    """Columns that are not read in any dataset, whatever their names suggest."""
    max_samples: Count | None = None
    """Use only the first rows of each dataset."""
    val_size: Amount = 0.0
    """Samples held out for evaluation: a fraction, or a count above 1."""
    packing: bool | None = None
    """Fill each pack with several samples, which never see each other. On by default for `stage: pt`."""
    neat_packing: bool = False
    """Implies `packing`. Under `stage: pt` it keeps texts apart instead of joining them."""
    group_by_prefix: bool = False
    """Pack samples with a long common start together, and count it once against `cutoff_len`. It changes the order."""
    train_on_prompt: bool = False
    """Label the prompts too."""
    mask_history: bool = False
    """Label the last answer only."""
    split_turns: bool = False
    """Train each answer in its context at inference, without earlier thoughts, in trees of up to `cutoff_len`."""
    default_system: str | None = None
    """The system text for conversations that have none, instead of the template's."""
    enable_thinking: bool | None = True
    """`false` removes thoughts. Under it and under `null`, the empty thought of a thinking template is not labelled."""
    preserve_thinking: bool = False
    """Keep the thoughts of answers that are not trained, as under `mask_history`."""
    tool_format: ToolFormat | None = None
    """How tools and calls are written, instead of the template's way."""
    mix_strategy: Literal["concat", "interleave_under", "interleave_over"] = "concat"
    """Join the datasets, or alternate among them until the first (`under`) or the last (`over`) runs out."""
    interleave_probs: tuple[float, ...] = ()
    """The chance of drawing from each dataset when interleaving."""
    tokenized_path: str | None = None
    """A folder of tokenised samples: loaded if it is there, and written otherwise."""
    overwrite_cache: bool = False
    """Tokenise again even if the cache holds this data."""
    preprocessing_num_workers: Annotated[int, Field(ge=0)] | None = None
    """Processes that tokenise. Without it, large data gets up to 16, as the CPUs allow."""
    preprocessing_batch_size: Count = 1000
    """Rows handed to the tokenizer at a time. It never changes the result."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """All options of a command, by section."""

    run: RunOptions
    parallel: ParallelOptions
    sharding: ShardingOptions
    model: ModelOptions
    data: DataOptions
    lora: LoraOptions
    freeze: FreezeOptions
    vision: VisionOptions
    preference: PreferenceOptions
    distillation: DistillationOptions
    export: ExportOptions
    trainer: "TrainerOptions"
    given: frozenset[str]
    """The names that the user set."""

    def by_name(self) -> dict[str, object]:
        """Return the values of all sections in one mapping."""
        values: dict[str, object] = {}
        for section in ("trainer", *SECTIONS):
            values |= vars(getattr(self, section))
        return values

    @property
    def least_ranks(self) -> int:
        """The fewest ranks that can form the groups and the replicas, and share the experts."""
        sharding = self.sharding
        return math.lcm(
            self.parallel.sequence_parallel_size, sharding.dp_replicate_size * sharding.expert_parallel_size
        )

    @property
    def loraplus_rates(self) -> tuple[float, float] | None:
        """LoRA+'s learning rates: that of the second matrices, and that of the second matrix on the embeddings."""
        if self.run.finetuning_type != "lora" or not self.lora.loraplus_lr_ratio:
            return None
        return self.lora.loraplus_lr_ratio * self.trainer.learning_rate, self.lora.loraplus_lr_embedding

    @property
    def shuffles(self) -> bool:
        return not self.run.disable_shuffling and self.trainer.train_sampling_strategy != "sequential"


SECTIONS: dict[str, type[Section]] = {
    part.name: part.type for part in fields(Options) if isinstance(part.type, type) and issubclass(part.type, Section)
}
