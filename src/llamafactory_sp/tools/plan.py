"""Estimate whether a run fits its cards and how long it takes, and find the fastest layout that fits."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from llamafactory_sp.config.options import Options
from llamafactory_sp.config.validation import replica_problems
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import training_sampler
from llamafactory_sp.data.batching.shards import ShardBuilder
from llamafactory_sp.data.prepare import prepare_data
from llamafactory_sp.devices.hardware import GIB, Cluster
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, counted, first_line, refuse
from llamafactory_sp.models.checks.support import check_model
from llamafactory_sp.models.checks.teacher import fit_to_teacher, with_teacher
from llamafactory_sp.models.cost import for_packing, planner_for
from llamafactory_sp.models.loading.description import describe_model
from llamafactory_sp.models.loading.pretrained import load_config
from llamafactory_sp.models.support import Support
from llamafactory_sp.tools.busy import Busy
from llamafactory_sp.training.engines.choice import engine_problems
from llamafactory_sp.training.estimate.engines import engine_model
from llamafactory_sp.training.estimate.fitting import beyond_layouts
from llamafactory_sp.training.estimate.job import FLOAT32_BYTES, Changes, Job, as_yaml
from llamafactory_sp.training.estimate.memory import Memory
from llamafactory_sp.training.estimate.savers import as_run, automatic_savers
from llamafactory_sp.training.estimate.search import Choice, fastest, longest_reach, longest_sample
from llamafactory_sp.training.estimate.skeleton import Vocabulary
from llamafactory_sp.training.estimate.speed import seconds_before_training, seconds_per_step
from llamafactory_sp.training.estimate.workload import Batching, EqualSamples, PackedData, Workload
from llamafactory_sp.training.stages import STAGES

logger = logging.getLogger(__name__)


def job_of(options: Options, cluster: Cluster) -> Job:
    """Describe the run for the estimates.

    Without data, this reads only the model's config, and its tokenizer if the vocabulary may grow.
    """
    size = options.parallel.sequence_parallel_size
    stage = STAGES[options.run.stage]
    if cluster.ranks % size:
        sizes = ", ".join(str(divisor) for divisor in range(1, cluster.ranks + 1) if cluster.ranks % divisor == 0)
        raise UserError(
            f"sequence_parallel_size={size} does not divide {counted(cluster.ranks, 'card')}. "
            f"Change --gpus, or use one of {sizes}."
        )
    refuse(replica_problems(options.sharding, cluster.ranks))
    config = load_config(options.model, options.lora.adapter_name_or_path, options.data.cutoff_len)
    support = check_model(config, options, config.get_text_config().vocab_size, takes_pairs=stage.takes_pairs)
    support = with_teacher(support, options)
    job = Job.of(options, config, _vocabulary(options), support, _workload(options, support), cluster)
    refuse(engine_problems(engine_model(job), config, options, support.teacher))
    return job


def _vocabulary(options: Options) -> Vocabulary:
    if not options.model.may_grow_vocabulary:
        return Vocabulary()
    try:
        return Vocabulary.of(describe_model(options.model, options.data, options.lora, STAGES[options.run.stage]))
    except UserError as error:
        logger.warning("New tokens are assumed, as the tokenizer cannot be read here: %s", first_line(error))
        return Vocabulary(has_new_tokens=True)


def _workload(options: Options, support: Support) -> Workload:
    """Return the packs of the run's data if they can be read here, and otherwise samples of `cutoff_len`."""
    data = options.data
    assumed = EqualSamples.under(options)
    if data.streaming or not (data.dataset or data.tokenized_path):
        return assumed
    try:
        description = describe_model(options.model, options.data, options.lora, STAGES[options.run.stage])
        config, tokenisation, _ = fit_to_teacher(description, options)
        packs = prepare_data(options, for_packing(tokenisation, config, support), World()).train
    except UserError as error:
        logger.warning("Samples of cutoff_len are assumed, as the data cannot be read here: %s", first_line(error))
        return assumed
    if not isinstance(packs, Packs):
        return assumed
    planner = planner_for(
        config,
        options.parallel,
        is_shardable=support.is_shardable,
        expert_parallel_size=options.sharding.expert_parallel_size,
        teacher=support.teacher,
    )
    builder = ShardBuilder(planner=planner, vision=tokenisation.vision, shares_prefixes=support.shares_prefixes)
    return PackedData(packs, builder)


@dataclass(frozen=True)
class Estimate:
    """All that `plan` reports."""

    job: Job
    given: Choice
    """The layout of the user's config."""
    longest: int
    """The longest sample that fits with that layout."""
    steps: int | None
    steps_per_epoch: int
    suggested: Choice | None

    @classmethod
    def of(cls, job: Job) -> "Estimate":
        trainer = job.options.trainer
        steps = trainer.max_steps if trainer.max_steps > 0 else None
        steps_per_epoch = steps or 0
        if isinstance(job.workload, PackedData):
            sampler = training_sampler(job.workload.packs.lengths, trainer, job.batching.groups, shuffles=False)
            steps = sampler.total_steps(trainer)
            steps_per_epoch = sampler.steps_per_epoch
        memory = Memory(as_run(job))
        given = Choice({}, memory, seconds_per_step(memory))
        return cls(job, given, longest_sample(job), steps, steps_per_epoch, fastest(job))

    def write_json(self, path: Path) -> None:
        suggested = self.suggested
        cluster = self.job.cluster
        figures = self._figures(self.given) | {
            "longest_sample": self.longest,
            "steps": self.steps,
            "gpus": cluster.ranks,
            "gpu": cluster.card.name,
            "gpu_memory_gib": cluster.card.gib,
            "suggested": self._with_size(suggested.changes) if suggested else None,
            "suggested_estimate": self._figures(suggested) if suggested else None,
        }
        try:
            path.write_text(json.dumps(figures, indent=2) + "\n")
        except OSError as error:
            raise UserError(f"--json {path} cannot be written: {error.strerror}.") from None

    def lines(self) -> Iterator[str]:
        yield "== The run =="
        yield from self._describe_job()
        yield "\n== As given (estimates) =="
        yield from self._describe_savers(self.given)
        yield from self._describe_memory()
        yield from self._describe_time(self.given)
        longest = f"{self.longest:,} tokens" if self.longest else "none"
        yield f"The longest sample that would fit: {longest}."
        yield "\n== The fastest layout that fits (estimates) =="
        yield from self._describe_suggestion()
        yield ""
        yield from self._caveats()

    def _figures(self, choice: Choice) -> dict[str, object]:
        memory = choice.memory
        busy = self._busy(choice)
        return {
            "fits": memory.fits,
            "peak_gib": memory.peak.total / GIB,
            "memory_gib": {kind: held / GIB for kind, held in memory.peak._asdict().items()},
            "host_gib": memory.host / GIB,
            "automatic_savers": self._savers(choice),
            "seconds_per_step": choice.seconds,
            "hours": self._hours(choice),
            "busy": busy.as_run.busy_share if busy else None,
            "busy_with_fixed_groups": (busy.with_fixed_groups or busy.as_run).busy_share if busy else None,
        }

    def _busy(self, choice: Choice) -> Busy | None:
        """Count the first steps under a layout, if there is data. Most changes of the layout leave them as they are."""
        job = choice.memory.job
        if not isinstance(job.workload, PackedData):
            return None
        packs = job.workload.packs
        batching = job.batching
        sampler = training_sampler(packs.lengths, job.options.trainer, batching.groups, shuffles=job.options.shuffles)
        if sampler.steps_per_epoch and batching not in self._counted:
            self._counted[batching] = Busy.of(packs, sampler, job.workload.dealer(batching), batching.rings)
        return self._counted.get(batching)

    @cached_property
    def _counted(self) -> dict[Batching, Busy]:
        return {}

    def _savers(self, choice: Choice) -> Changes:
        return automatic_savers(self.job.changed(choice.changes))

    def _hours(self, choice: Choice) -> float | None:
        if not self.steps:
            return self.steps
        before = seconds_before_training(choice.memory.job, self.steps_per_epoch)
        return (before + self.steps * choice.seconds) / 3600

    def _with_size(self, changes: Changes) -> Changes:
        return {"sequence_parallel_size": self.job.options.parallel.sequence_parallel_size, **changes}

    def _describe_job(self) -> Iterator[str]:
        job = self.job
        options = job.options
        cluster = job.cluster
        weights = job.model.weights
        yield f"{options.model.model_name_or_path}: {weights.total:,} weights, {weights.trained:,} of them trained."
        if job.teacher and self.given.memory.teacher:
            on_card = self.given.memory.teacher.on_card.total / GIB
            name = options.distillation.teacher_model
            yield f"Its teacher {name}: {job.teacher.weights.total:,} weights, and {on_card:,.2f} GiB on each card."
        yield (
            f"{cluster.ranks} x {cluster.card.name} with {cluster.card.gib:.3g} GiB, "
            f"under {self.given.memory.engine.name}, in {counted(job.batching.groups, 'group')} "
            f"of {options.parallel.sequence_parallel_size}."
        )
        if isinstance(job.workload, PackedData):
            lengths = job.workload.packs.lengths
            yield (
                f"{counted(len(lengths), 'pack')}, {job.packs_per_step:,} to a step: a mean of "
                f"{np.mean(lengths):,.0f} tokens, and the longest {lengths.max():,}."
            )
        else:
            samples = counted(job.packs_per_step, "fully labelled sample")
            halves = " in either half of a pair" if STAGES[options.run.stage].takes_pairs else ""
            yield f"Assumed for each step: {samples} of {options.data.cutoff_len:,} tokens{halves}."

    def _describe_savers(self, choice: Choice) -> Iterator[str]:
        savers = self._savers(choice)
        if savers:
            yield f"To save memory, `train` turns on {' and '.join(as_yaml(savers))}."

    def _describe_memory(self) -> Iterator[str]:
        memory = self.given.memory
        cluster = self.job.cluster
        yield f"  {'GiB on each card':16}  at the peak   at most"
        for kind, at_peak, most in zip(memory.peak._fields, memory.peak, memory.largest_by_kind, strict=True):
            yield f"  {kind:16}  {at_peak / GIB:>11.2f}  {most / GIB:>8.2f}"
        yield f"  {'in all':16}  {memory.peak.total / GIB:>11.2f}  (in {memory.peak_moment})"
        yield (
            f"It {'fits' if memory.fits else 'does not fit'}: tensors need {memory.peak.total / GIB:,.2f} GiB, "
            f"and can have {cluster.usable_bytes / GIB:,.2f}.{self._host(memory)}"
        )

    def _host(self, memory: Memory) -> str:
        """Return a sentence about host memory to append to a line, or nothing if little is needed."""
        if memory.host < GIB and memory.fits_host:
            return ""
        needed = memory.host / GIB
        usable = self.job.cluster.usable_host_bytes / GIB
        purpose = "Loading" if memory.host == memory.loading else "Offloading"
        return f" {purpose} needs {needed:,.0f} GiB on a machine, and can have {usable:,.0f}."

    def _describe_time(self, choice: Choice) -> Iterator[str]:
        in_all = ""
        if self.steps:
            in_all = f", and the run {self._hours(choice):,.2f} hours for {counted(self.steps, 'step')}"
        yield f"A step takes {choice.seconds:,.2f} seconds{in_all}."
        busy = self._busy(choice)
        if busy:
            yield busy.sentence()

    def _describe_suggestion(self) -> Iterator[str]:
        choice = self.suggested
        if not choice:
            length, changes = longest_reach(self.job)
            yield f"None fits. Use {beyond_layouts(self.job)}."
            if length:
                yield from ("Or shorten the samples, with:", "", *as_yaml({**changes, "cutoff_len": length}))
            return
        yield from self._describe_savers(choice)
        yield f"Tensors need {choice.memory.peak.total / GIB:,.2f} GiB.{self._host(choice.memory)}"
        yield from self._describe_time(choice)
        if choice.changes:
            yield "Each step trains on the same samples. Write these in place of your own lines for them:"
        else:
            yield "It is the layout that you have:"
        yield from ("", *as_yaml(self._with_size(choice.changes)))

    def _caveats(self) -> Iterator[str]:
        job = self.job
        yield "Memory is counted tensor by tensor, and was checked on the CPU. Times come from data sheets."
        if job.uses_gpu and job.types.compute == FLOAT32_BYTES:
            yield "This run computes in float32, which is slow on GPUs. Consider bf16: true."
        choices = [self.given, self.suggested or self.given]
        if any(choice.memory.job.expert_parallel_size > 1 for choice in choices):
            yield f"Under expert parallelism, a rank has room for {job.expert_load} times its even share of the tokens."
        if job.finds_budget:
            yield "From its third step the run also fills free memory, to recompute less."
        if job.model.tower and not isinstance(job.workload, PackedData):
            yield "The samples are taken to hold no images. With a dataset, the vision tower counts too."
