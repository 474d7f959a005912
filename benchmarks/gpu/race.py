"""Whole steps against TRL, LLaMA-Factory and Unsloth, on lengths that change with every step.

A part runs one setting of one trainer, and stores its figures. Each trainer's best setting counts.
"""

import json
import random
import socket
import zlib
from datetime import date
from functools import partial

from benchmarks.gpu.setting import CARD, FOLDER, REHEARSAL, K, config_of, train
from benchmarks.harness import LLAMA_FACTORY, OURS, ROOT, TRL, UNSLOTH

_SOURCE = zlib.crc32(b"".join(path.read_bytes() for path in sorted(ROOT.glob("src/**/*.py"))))
RESULTS = FOLDER / f"{date.today()}-{socket.gethostname()}-{_SOURCE:x}"  # only these are fit to be compared
WARM_UP = 4
TIMED = {"32k": 6, "varied": 16}  # steps of one length take alike
LENGTHS = {"32k": (31 * K + 1, 32 * K), "varied": (2 * K, 32 * K)}
CASES = [(model, lengths) for model in ("1.7b", "8b") for lengths in LENGTHS]
# Dense bfloat16, in TFLOP/s. The first match counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "A100": 312}

_TRL = TRL.with_settings(use_liger_kernel=not REHEARSAL)
_LLAMA_FACTORY = LLAMA_FACTORY.with_settings(enable_liger_kernel=not REHEARSAL, flash_attn="auto")
SETTINGS = {
    "ours": {"default": OURS._replace(ranks=1)},
    "trl": {
        "checkpointed": _TRL,
        "selective": _TRL.with_settings(activation_checkpointing_kwargs={"selective": True}),
        "kept": _TRL.with_settings(activation_checkpointing=False),
        "fa3": _TRL.with_settings(attention="kernels-community/flash-attn3"),
    },
    "llama-factory": {
        "checkpointed": _LLAMA_FACTORY,
        "kept": _LLAMA_FACTORY.with_settings(disable_gradient_checkpointing=True),
    },
    "unsloth": {
        name: UNSLOTH.with_settings(use_gradient_checkpointing=value)
        for name, value in (("offloaded", "unsloth"), ("checkpointed", True), ("kept", False))
    },
}


def model_flops(model, length):
    """Without recomputation. A weight costs 6 a token, or 4 if it is frozen, and causal attention 6 LWT^2."""
    config = config_of(model)
    query_width, key_width = (
        heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads)
    )
    of_layer = config.hidden_size * (2 * query_width + 2 * key_width + 3 * config.intermediate_size)
    weights = config.num_hidden_layers * of_layer + config.vocab_size * config.hidden_size
    return (6 if model == "1.7b" else 4) * weights * length + 6 * config.num_hidden_layers * query_width * length**2


def run_part(model, kind, trainer, setting):
    RESULTS.mkdir(parents=True, exist_ok=True)
    path = RESULTS / f"{model}-{kind}-{trainer}-{setting}.json"
    path.unlink(missing_ok=True)
    if REHEARSAL and (trainer == "unsloth" or setting == "fa3"):
        print("  It cannot start without a GPU.")
        return
    draws = random.Random(0)
    lengths = [draws.randint(*LENGTHS[kind]) for _ in range(WARM_UP + TIMED[kind])]
    if result := train(SETTINGS[trainer][setting], model, lengths):
        timed, seconds = lengths[WARM_UP:], sum(result.seconds[WARM_UP:])
        figures = {
            "setting": setting,
            "speed": sum(timed) / seconds,
            "gib": result.peak / 1024,
            "loss": result.losses[0],
        }
        figures["tflops"] = sum(model_flops(model, length) for length in timed) / seconds / 1e12
        path.write_text(json.dumps(figures))
        print(f"  {figures['speed']:,.0f} tokens a second")


def report():
    peak = next((tflops for name, tflops in PEAKS.items() if name in CARD), None)
    for model, kind in CASES:
        stored = {
            trainer: [json.loads(path.read_text()) for path in RESULTS.glob(f"{model}-{kind}-{trainer}-*.json")]
            for trainer in SETTINGS
        }
        best = {trainer: max(runs, key=lambda run: run["speed"]) for trainer, runs in stored.items() if runs}
        if not best:
            continue
        print(f"\n{f'Qwen3-{model.upper()}, {kind}':30}{'tokens/s':>10}{'MFU':>14}{'peak GiB':>10}{'first loss':>12}")
        for trainer, run in best.items():
            use = f"{run['tflops'] / peak:.1%}" if peak else f"{run['tflops']:.1f} TFLOP/s"
            name = f"{trainer}, {run['setting']}"
            print(f"{name:30}{run['speed']:>10,.0f}{use:>14}{run['gib']:>10.1f}{run['loss']:>12.3f}")
        if (ours := best.pop("ours", None)) and best:
            missing = "".join(f", without {trainer}" for trainer, runs in stored.items() if not runs)
            agree = all(abs(run["loss"] - ours["loss"]) < 0.005 * ours["loss"] for run in best.values())
            ratio = f"{ours['speed'] / max(run['speed'] for run in best.values()):.2f}x"
            print(f"Against the fastest peer{missing}: {ratio if agree else 'the losses disagree'}")


PARTS = {
    f"{model}-{kind}-{trainer}-{setting}": partial(run_part, model, kind, trainer, setting)
    for model, kind in CASES
    for trainer, settings in SETTINGS.items()
    for setting in settings
}
