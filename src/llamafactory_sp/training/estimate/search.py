"""Search the layouts that could replace a job's own, and find the longest sample that fits.

A layout is a set of changes to the options: a grouping of the ranks, an engine, and memory savers.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import groupby, islice, product
from typing import NamedTuple

from llamafactory_sp.training.engines.choice import engine_problems
from llamafactory_sp.training.estimate.engines import engine_model
from llamafactory_sp.training.estimate.job import Changes, Job
from llamafactory_sp.training.estimate.memory import Memory
from llamafactory_sp.training.estimate.savers import SAVERS, as_run, can_fit, open_savers, usable_savers
from llamafactory_sp.training.estimate.skeleton import Vocabulary, skeleton_of
from llamafactory_sp.training.estimate.speed import seconds_per_step
from llamafactory_sp.training.estimate.workload import EqualSamples

_WORTH_A_CHANGE = 1.02
"""Times that differ by less than this ratio count as equal."""
_WORTH_ADVISING = 0.99
"""Advice must lower the estimated peak to this share of what it was."""
_SAVERS_TIMED = 3
_MAX_SIZES = 24
_SIZES_WITHOUT_GAIN = 4
"""Larger groups only send more. The search ends once this many in a row are no faster than a smaller one."""
_LENGTH_STEP = 64
_MAX_LENGTH = 2**30
_ZERO2 = {"stage": 2, "reduce_bucket_size": "auto"}
_ZERO3 = _ZERO2 | {"stage": 3, "stage3_prefetch_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"}
_DEEPSPEED_RECIPE = ("optimizer", "scheduler", "gradient_clipping")
"""With these in its config, leaving DeepSpeed would change the training."""
_DEEPSPEED_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_CHECKPOINTING: Changes = {"disable_gradient_checkpointing": False, "activation_budget_gib": None}
_PLAIN_SHARDING: Changes = {"expert_parallel_size": 1, "dp_replicate_size": 1}
_TO_HOST = {"device": "cpu", "pin_memory": True}
_ZEROS = (
    _ZERO2,
    _ZERO2 | {"offload_optimizer": _TO_HOST},
    _ZERO3,
    _ZERO3 | {"offload_optimizer": _TO_HOST, "offload_param": _TO_HOST},
)


class Choice(NamedTuple):
    """A layout, with its memory and the seconds of a step."""

    changes: Changes
    memory: Memory
    seconds: float


def fastest(job: Job) -> Choice | None:
    """Return the fastest layout that fits and trains on the same packs in each step, or None.

    Among layouts that are about equally fast, the one with the fewest changes wins.
    """
    own_size = job.options.parallel.sequence_parallel_size
    engines = list(_engines(job))
    savers = list(_savers(job))
    choices: list[Choice] = []
    best_seconds = math.inf
    sizes_without_gain = 0
    for size, modes in groupby(_modes(job), key=lambda mode: mode["sequence_parallel_size"]):
        if sizes_without_gain >= _SIZES_WITHOUT_GAIN and size != own_size:
            continue
        found: list[Choice] = []
        for mode, engine in product(modes, engines):
            found += _fitting_choices(job, {**mode, **engine}, savers)
        seconds = min((choice.seconds for choice in found), default=math.inf)
        if seconds < best_seconds:
            best_seconds = seconds
            sizes_without_gain = 0
        elif choices:
            sizes_without_gain += 1
        choices += found
    near_equals = [choice for choice in choices if choice.seconds <= _WORTH_A_CHANGE * best_seconds]
    return min(near_equals, key=lambda choice: (len(choice.changes), choice.seconds), default=None)


def _fitting_choices(job: Job, layout: Changes, savers: Sequence[Changes]) -> Iterator[Choice]:
    """Yield the layout with the first few sets of savers under which it fits."""
    with_all_savers = job.changed(layout).changed(_all_savers(job))
    if Memory(with_all_savers).peak.total > job.cluster.usable_bytes:
        return
    candidates = (_differences(job, {**layout, **saving}) for saving in savers)
    fitting = (changes for changes in candidates if can_fit(job.changed(changes)))
    for changes in islice(fitting, _SAVERS_TIMED):
        memory = Memory(as_run(job.changed(changes)))
        yield Choice(changes, memory, seconds_per_step(memory))


def longest_sample(job: Job) -> int:
    """Return the longest sample that fits with the job's layout and the savers that the run would turn on, or 0."""

    def overflows(length: int) -> bool:
        samples = EqualSamples.under(job.options, length, has_shorter_ones=job.workload.is_uneven)
        return not can_fit(replace(job, workload=samples))

    lengths = range(_LENGTH_STEP, _MAX_LENGTH, _LENGTH_STEP)
    fitting_count = bisect_left(lengths, True, key=overflows)
    return fitting_count * _LENGTH_STEP


def longest_reach(job: Job) -> tuple[int, Changes]:
    """Return the longest sample that fits with any layout, and that layout."""
    largest_groups = list(_groupings(job, [1]))[-1]
    longest: dict[int, Changes] = {}
    for changes in _layouts_with(job, largest_groups):
        longest.setdefault(longest_sample(job.changed(changes)), changes)
    length = max(longest)
    return length, longest[length]


def other_methods(job: Job) -> Iterator[Changes]:
    """Yield the first way of training fewer or smaller weights with which some layout fits, if there is one."""
    for changes, other in _lighter_methods(job):
        if _can_fit_somehow(other):
            yield changes
            return


def remedies(job: Job, *, for_activations: bool = True) -> Iterator[tuple[Changes, Job]]:
    """Yield the steps that lower the estimated peak, the cheapest first, each with the job after all steps so far."""
    steps = list(_for_activations(job)) if for_activations else []
    if job.cluster.ranks > 1 and not engine_model(job).shards_weights:
        sharding = [changes for changes in _engines(job) if engine_model(job.changed(changes)).shards_weights]
        steps += sharding[:1]
    steps.append({"dp_replicate_size": 1})
    for step in steps:
        changes = _differences(job, step)
        after = job.changed(changes)
        if _helps(job, after):
            job = after
            yield changes, job
    for changes, after in islice(_lighter_methods(job), 1):
        if _helps(job, after):
            yield changes, after


def _helps(before: Job, after: Job) -> bool:
    """Return whether a change lowers the peak enough to be advised, without overfilling the host."""
    memory = Memory(after)
    fits_host = memory.offloaded <= max(after.cluster.usable_host_bytes, Memory(before).offloaded)
    return fits_host and memory.peak.total < _WORTH_ADVISING * Memory(before).peak.total


def _lighter_methods(job: Job) -> Iterator[tuple[Changes, Job]]:
    """Yield LoRA and then QLoRA, as far as the job does not use them yet."""
    methods: list[Changes] = []
    if job.options.run.finetuning_type != "lora":
        methods.append({"finetuning_type": "lora"})
    if not job.model.quantised_bytes:
        whole_weights = (
            {"deepspeed": False, "fsdp": False, **_PLAIN_SHARDING} if engine_model(job).shards_weights else {}
        )
        methods.append(_differences(job, {"finetuning_type": "lora", "quantization_bit": 4, **whole_weights}))
    for changes in methods:
        other = job.changed(changes)
        vocabulary = Vocabulary(job.model.vocabulary, job.model.has_new_tokens)
        model = skeleton_of(job.model.config, other.options, vocabulary, with_indexers=job.support.unfreezes_indexers)
        yield changes, replace(other, model=model)


def _can_fit_somehow(job: Job) -> bool:
    for grouping in reversed(list(_groupings(job, [1]))):  # the largest groups are the likeliest to fit
        if any(can_fit(job.changed(changes)) for changes in _layouts_with(job, grouping)):
            return True
    return False


def _layouts_with(job: Job, grouping: Changes) -> Iterator[Changes]:
    """Yield the grouping with every engine and every set of savers."""
    for engine, savers in product(_engines(job), _savers(job)):
        yield _differences(job, {**grouping, **engine, **savers})


def _for_activations(job: Job) -> Iterator[Changes]:
    """Yield the changes that may lower the memory of activations, the cheapest first."""
    size = job.options.parallel.sequence_parallel_size
    if job.options.model.activation_budget_gib:
        yield {"activation_budget_gib": 0}
    yield {"disable_gradient_checkpointing": False}
    yield {"per_device_train_batch_size": 1, "gradient_accumulation_steps": job.packs_per_step // job.batching.groups}
    for grouping in _groupings(job, [1]):
        if grouping["sequence_parallel_size"] > size:
            yield grouping
            break
    yield {"tiled_mlp": job.can_tile}
    if job.uses_gpu and not job.offloads_checkpoints:
        yield {"use_unsloth_gc": True}
    if job.is_shardable:
        yield {"keep_attention_results": False}
    yield {"balance_across_groups": False}


def _sizes(job: Job) -> list[int]:
    """Return the sizes of a group that are worth trying, in rising order."""
    if not job.is_shardable:
        return [1]
    ranks = job.cluster.ranks
    parallel = job.options.parallel
    step = parallel.ulysses_size or 1
    sizes = [size for size in range(step, ranks + 1, step) if ranks % size == 0]
    if len(sizes) <= _MAX_SIZES:
        return sizes
    # Take the first size from each power of two on. Its neighbours have much the same memory and speed.
    spaced = {next(size for size in sizes if size >= 2**power) for power in range(ranks.bit_length())}
    return sorted(spaced | {parallel.sequence_parallel_size, ranks})


def _groupings(job: Job, batch_sizes: Sequence[int]) -> Iterator[dict[str, int]]:
    """Yield the group sizes and batch sizes that keep the number of packs in a step, by rising group size."""
    for size, batch in product(_sizes(job), dict.fromkeys(batch_sizes)):
        accumulation, rest = divmod(job.packs_per_step, batch * job.cluster.ranks // size)
        if not rest:
            yield {
                "sequence_parallel_size": size,
                "per_device_train_batch_size": batch,
                "gradient_accumulation_steps": accumulation,
            }


def _modes(job: Job) -> Iterator[Changes]:
    """Yield each grouping with the job's own mode of attention, and with the hybrid mode."""
    for grouping in _groupings(job, [job.batching.batch_size, 1]):
        yield grouping
        if grouping["sequence_parallel_size"] > 1 and job.options.parallel.sequence_parallel_mode != "hybrid":
            yield {**grouping, "sequence_parallel_mode": "hybrid"}


def _engines(job: Job) -> Iterator[Changes]:
    """Yield the job's own engine, and then the others that `train` would accept here."""
    yield {}
    ddp: Changes = {"deepspeed": False, "fsdp": False, "fsdp_config": None, **_PLAIN_SHARDING}
    deepspeed = job.deepspeed or {}
    others = []
    if all(deepspeed.get(key, "auto") == "auto" for key in _DEEPSPEED_RECIPE):
        others.append(ddp)
        if job.cluster.ranks > 1:
            others += [{**ddp, "fsdp": True, **sharding} for sharding in _shardings(job)]
    if find_spec("deepspeed") and not job.options.trainer.optim.endswith(("layerwise", "lomo")):
        others += [{**ddp, "deepspeed": deepspeed | {"zero_optimization": zero}} for zero in _ZEROS]
    for changes in others:
        other = job.changed(changes)
        if not any(engine_problems(engine_model(other), job.model.config, other.options, job.support.teacher)):
            yield changes


def _shardings(job: Job) -> Iterator[Changes]:
    """Yield the ways in which FSDP2 may spread the weights, beginning with the plain one.

    Only the edges of a machine change the speed of the links. So a replica takes all ranks or one machine, and the
    experts go to as many ranks as can share them within a machine, or within the replica.
    """
    cluster = job.cluster
    sharing = job.expert_sharing
    replica_sizes = [size for size in (cluster.ranks, cluster.local_ranks) if size > 1 and cluster.ranks % size == 0]
    for replica_ranks in dict.fromkeys(replica_sizes):
        in_machine = max(sharing.sizes(math.gcd(replica_ranks, cluster.local_ranks)))
        for size in sorted({1, in_machine, max(sharing.sizes(replica_ranks))}):
            yield {"expert_parallel_size": size, "dp_replicate_size": cluster.ranks // replica_ranks}


def _savers(job: Job) -> Iterator[Changes]:
    """Yield the job's own settings, and then every mixture of the savers that the run would not choose by itself."""
    yield {}
    basis = _differences(job, _CHECKPOINTING)
    checkpointing = job.changed(basis)
    names = [name for name in usable_savers(checkpointing) if name not in open_savers(checkpointing)]
    if not (basis or names):
        return
    names.reverse()  # so that the slowest savers come last
    off_and_on = [(not SAVERS[name], SAVERS[name]) for name in names]
    for values in product(*off_and_on):
        yield {**basis, **dict(zip(names, values, strict=True))}


def _all_savers(job: Job) -> Changes:
    savers = {name: SAVERS[name] for name in usable_savers(job.changed(_CHECKPOINTING))}
    return {**_CHECKPOINTING, **savers}


def _differences(job: Job, changes: Changes) -> Changes:
    """Return the changes that the job does not have yet, with any change to its DeepSpeed config that they need."""
    values = job.options.by_name()
    found = {}
    for name, value in changes.items():
        is_off_already = value is False and not values[name]
        if value != values[name] and not is_off_already:
            found[name] = value
    if "per_device_train_batch_size" in found or "gradient_accumulation_steps" in found:
        config = job.changed(found).deepspeed or {}
        fixed_keys = [key for key in _DEEPSPEED_BATCH if config.get(key, "auto") != "auto"]
        if fixed_keys:
            found["deepspeed"] = config | dict.fromkeys(fixed_keys, "auto")
    return found
