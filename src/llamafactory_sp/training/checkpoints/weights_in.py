"""Reading a checkpoint's weights into a model that an engine may have sharded."""

from dataclasses import replace
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from llamafactory_sp.config.options import ModelOptions
from llamafactory_sp.errors import UserError
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.models.loading.pretrained import load_config, load_weights
from llamafactory_sp.models.saving.form import State
from llamafactory_sp.models.tuning.expert_adapters import stack_weights
from llamafactory_sp.training.engines.engine import Engine
from llamafactory_sp.training.setup.layout import Layout


def load_saved_weights(model: Model, checkpoint: Path, layout: Layout, options: ModelOptions) -> None:
    """Read the files a tensor or a slice at a time, into the model. All ranks call this together."""
    world = layout.world
    engine = layout.engine
    weights = engine.weights_to_save(model)
    stored: State = {}
    with world.together():
        if isinstance(model, PeftModel):
            if world.rank == 0:
                stored = _read_adapter(model, weights, checkpoint)
        elif world.rank == 0 or engine.loads_slices:
            stored = _read_model(model, checkpoint, layout, options)
        if world.rank == 0:
            _check_fit(stored, weights, checkpoint, engine)
    engine.fill(weights, stored, world)


def _read_model(model: PreTrainedModel, checkpoint: Path, layout: Layout, options: ModelOptions) -> State:
    """Read through transformers, which saves some families under other names and in other shapes than it holds them."""
    options = replace(options, model_name_or_path=str(checkpoint), train_from_scratch=False)
    options = replace(options, rope_scaling=None, rope_theta=None)  # its config has them
    trained_dtypes = [weight.dtype for weight in model.parameters() if weight.requires_grad]
    dtype = max(trained_dtypes, key=lambda dtype: dtype.itemsize)
    with layout.engine.loading_whole(layout.arguments), torch.random.fork_rng([]):
        return load_weights(load_config(options, (), 0), options, dtype, lazily=True).state_dict()


def _read_adapter(model: PeftModel, weights: State, checkpoint: Path) -> State:
    """Return the adapter's tensors under the model's names.

    PEFT renames what it saves. Given numbers in place of the weights, it tells which name became which.
    """
    names = list(weights)
    stored = stack_weights(load_file(checkpoint / ADAPTER_SAFE_WEIGHTS_NAME))
    numbers = {name: torch.tensor(number) for number, name in enumerate(names)}
    renamed = get_peft_model_state_dict(model, numbers, save_embedding_layers=False)
    return {names[int(number)]: stored[name] for name, number in renamed.items() if name in stored}


def _check_fit(stored: State, weights: State, checkpoint: Path, engine: Engine) -> None:
    # By identity, since a tied weight is stored under only one of its names.
    fitting = set()
    for name, tensor in stored.items():
        if tensor.shape == engine.whole_shape(weights[name]):
            fitting.add(id(weights[name]))
    for name, weight in weights.items():
        if isinstance(weight, nn.Parameter) and id(weight) not in fitting:
            raise UserError(
                f"{checkpoint} holds no {name} of shape {list(engine.whole_shape(weight))}. "
                "Restore the model and the options that it was trained with."
            )
