"""The memory that an optimizer needs, judged by its name."""

from llamafactory_sp.training.estimate.job import FLOAT32_BYTES

_ADAM_STATES = 2
_STATES = {
    "sgd": 0,
    "adafactor": 0,
    "lomo": 0,
    "galore": 0.25,
    "apollo": 0.25,
    "ademamix": 3,
    "lion": 1,
    "adagrad": 1,
    "rmsprop": 1,
}
"""The values of state for each weight, by a part of the optimizer's name."""
_STATE_VALUE_BYTES = {"8bit": 1, "4bit": 0.5, "32bit": FLOAT32_BYTES}


def state_bytes(optimizer: str, weight_bytes: float) -> float:
    """Return the bytes of state for one weight. The state has the weight's dtype, unless the name says otherwise."""
    states = next((count for word, count in _STATES.items() if word in optimizer), _ADAM_STATES)
    value_bytes = next((size for word, size in _STATE_VALUE_BYTES.items() if word in optimizer), weight_bytes)
    return states * value_bytes


def temporary_values(optimizer: str, values: float, largest_tensor: float, *, on_gpu: bool) -> float:
    """Return how many values a step allocates for a moment.

    Only unfused AdamW counts. torch steps all its tensors at once on a GPU, and one after another on the CPU.
    """
    if optimizer != "adamw_torch":
        return 0
    return values if on_gpu else 2 * largest_tensor
