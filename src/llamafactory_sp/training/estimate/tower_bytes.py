"""What a vision tower holds for one rank's images. Its layers keep their stock code, but for attention."""

from llamafactory_sp.training.estimate.job import WIDE, Job
from llamafactory_sp.training.estimate.tower import Tower
from llamafactory_sp.training.estimate.workload import Load


class TowerBytes:
    """Every figure is 0 without images."""

    def __init__(self, job: Job, load: Load) -> None:
        self._job = job
        self._size = job.types.compute
        self._tower = job.model.tower if load.images else None
        self._features = sum(load.images)
        self._patches = 0.0
        self._patches_at_once = 0.0
        if tower := self._tower:
            self._patches = self._features * tower.patches_per_feature
            self._patches_at_once = sum(load.images[: tower.images_at_once]) * tower.patches_per_feature

    def left(self) -> float:
        """Return what stays from its forward pass until its backward pass, which comes after the decoder's."""
        tower = self._tower
        if not tower or not (tower.is_trained or tower.projector.trained):
            return 0
        # The last norm saves its input and its result, and a projector of whole patches both sides of its activation.
        in_projector = tower.width * (2 * self._size if tower.pools else 4 * self._size + WIDE)
        return self._patches * in_projector + self._left_by_layers(tower)

    def inputs(self) -> float:
        """Return the bytes of the pixels and of the features, which stay until the decoder's forward pass ends."""
        if not self._tower:
            return 0
        pixels = self._patches * self._tower.values_per_patch * WIDE
        return pixels + self._features * self._job.model.hidden * self._size

    def in_forward(self) -> float:
        tower = self._tower
        if not tower:
            return 0
        hidden_states = 4 * tower.width * self._stream(tower)
        in_mlp = (2 + tower.is_gated) * tower.mlp_width * self._size + tower.width * self._size
        # The stock rotation holds float32 copies of the queries and keys, both results and two terms of the second.
        in_rotation = tower.width * 6 * WIDE * tower.rotates_in_float32
        cast_pixels = tower.values_per_patch * self._size
        in_call = self._patches_at_once * (cast_pixels + hidden_states + max(in_mlp, in_rotation))
        return self.inputs() + in_call + self.left()

    def in_backward(self) -> float:
        tower = self._tower
        if not (tower and tower.is_trained):
            return 0
        recomputed = self._saved_by_layer(tower) * self._job.checkpoints
        gradients = (1 + tower.is_gated) * tower.mlp_width * self._size + tower.width * self._stream(tower)
        return self._left_by_layers(tower) + self._patches_at_once * (recomputed + gradients)

    def _left_by_layers(self, tower: Tower) -> float:
        if not tower.is_trained:
            return 0
        each_layer = tower.width * self._stream(tower) if self._job.checkpoints else self._saved_by_layer(tower)
        return self._patches * (tower.values_per_patch * self._size + tower.depth * each_layer)

    def _stream(self, tower: Tower) -> int:
        """Return the bytes of a value in its residual stream, which takes the type of its weights."""
        types = self._job.types
        if tower.has_float32_stream:
            return WIDE
        return (types.trained if tower.is_trained else types.frozen) if types.has_autocast_copies else self._size

    def _saved_by_layer(self, tower: Tower) -> float:
        """For each patch: what two norms save and give, attention's inputs and output, and the MLP's widths."""
        # A stock RMS norm saves a float32 copy of its input and the normalised values. A layer norm saves its input.
        norms = 2 * ((WIDE + self._size if tower.has_rms_norms else self._stream(tower)) + self._size)
        return tower.width * (norms + 4 * self._size) + (4 if tower.is_gated else 2) * tower.mlp_width * self._size
