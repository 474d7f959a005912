"""What a vision tower holds for one rank's images. Its layers keep their stock code, but for attention."""

from llamafactory_sp.training.estimate.job import FLOAT32_BYTES, Job
from llamafactory_sp.training.estimate.load import Load
from llamafactory_sp.training.estimate.tower import Tower


class TowerBytes:
    """The tower's activations in bytes. Every figure is 0 without images."""

    def __init__(self, job: Job, load: Load) -> None:
        self._job = job
        self._size = job.types.compute
        self._tower = job.model.tower if load.images else None
        self._features = sum(load.images)
        self._patches = 0.0
        self._patches_at_once = 0.0
        tower = self._tower
        if tower:
            self._patches = self._features * tower.patches_per_feature
            self._patches_at_once = sum(load.images[: tower.images_at_once]) * tower.patches_per_feature

    def saved(self) -> float:
        """Return what stays from its forward pass until its backward pass, which comes after the decoder's."""
        tower = self._tower
        if not tower or not (tower.is_trained or tower.projector.trained):
            return 0
        # The last norm saves its input and its result, and a projector of whole patches both sides of its activation.
        in_projector = tower.width * (2 * self._size if tower.pools else 4 * self._size + FLOAT32_BYTES)
        return self._patches * in_projector + self._saved_by_layers(tower)

    def inputs(self) -> float:
        """Return the bytes of the pixels and of the features, which stay until the decoder's forward pass ends."""
        if not self._tower:
            return 0
        pixels = self._patches * self._tower.values_per_patch * FLOAT32_BYTES
        return pixels + self._features * self._job.model.hidden * self._size

    def in_forward(self) -> float:
        tower = self._tower
        if not tower:
            return 0
        hidden_states = 4 * tower.width * self._residual_bytes(tower)
        mlp_tensors = 3 if tower.is_gated else 2
        in_mlp = mlp_tensors * tower.mlp_width * self._size + tower.width * self._size
        # The stock rotation holds float32 copies of the queries and keys, both results and two terms of the second.
        in_rotation = tower.width * 6 * FLOAT32_BYTES if tower.rotates_in_float32 else 0
        cast_pixels = tower.values_per_patch * self._size
        in_call = self._patches_at_once * (cast_pixels + hidden_states + max(in_mlp, in_rotation))
        return self.inputs() + in_call + self.saved()

    def in_backward(self) -> float:
        tower = self._tower
        if not (tower and tower.is_trained):
            return 0
        recomputed = self._saved_by_one_layer(tower) if self._job.checkpoints else 0
        mlp_gradients = 2 if tower.is_gated else 1
        gradients = mlp_gradients * tower.mlp_width * self._size + tower.width * self._residual_bytes(tower)
        return self._saved_by_layers(tower) + self._patches_at_once * (recomputed + gradients)

    def _saved_by_layers(self, tower: Tower) -> float:
        if not tower.is_trained:
            return 0
        each_layer = (
            tower.width * self._residual_bytes(tower) if self._job.checkpoints else self._saved_by_one_layer(tower)
        )
        return self._patches * (tower.values_per_patch * self._size + tower.depth * each_layer)

    def _residual_bytes(self, tower: Tower) -> int:
        """Return the bytes of a value in its residual stream, which takes the type of its weights."""
        types = self._job.types
        if tower.has_float32_residual:
            return FLOAT32_BYTES
        if not types.has_autocast_copies:
            return self._size
        return types.trained if tower.is_trained else types.frozen

    def _saved_by_one_layer(self, tower: Tower) -> float:
        """Return the bytes that a layer saves for each patch."""
        # A stock RMS norm saves a float32 copy of its input and the normalised values. A layer norm saves its input.
        saved_by_norm = FLOAT32_BYTES + self._size if tower.has_rms_norms else self._residual_bytes(tower)
        norms = 2 * tower.width * (saved_by_norm + self._size)  # with their outputs
        attention = 4 * tower.width * self._size  # the queries, keys, values and output
        mlp_tensors = 4 if tower.is_gated else 2
        return norms + attention + mlp_tensors * tower.mlp_width * self._size
