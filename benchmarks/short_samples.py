"""Samples of under 512 tokens: one group of two ranks, against two data-parallel ranks."""

from statistics import median

from benchmarks.harness import OURS, check_losses, run, sample, short_lengths

if __name__ == "__main__":
    lengths = short_lengths(2048) * 2
    steps = [[sample(length, length // 2) for length in lengths] for _ in range(6)]
    seconds = {1: [], 2: []}
    for _ in range(2):  # taking turns exposes both to the same drift in the machine's speed
        results = {size: run(OURS.with_settings(sequence_parallel_size=size), steps) for size in seconds}
        check_losses(results)
        for size, result in results.items():
            seconds[size] += result.seconds[1:]
    plain, grouped = map(median, seconds.values())
    print(f"Short samples: {plain:.2f} s a step at P = 1, {grouped:.2f} s at P = 2, throughput {plain / grouped:.2f}x")
