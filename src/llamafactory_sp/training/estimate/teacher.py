"""What a teacher adds to a card's memory: its weights, its own pass, and what that leaves for the student's head."""

from collections.abc import Iterator

from llamafactory_sp.training.estimate.activations import Activations
from llamafactory_sp.training.estimate.engines import engine_model
from llamafactory_sp.training.estimate.job import Job
from llamafactory_sp.training.estimate.layers import Layer
from llamafactory_sp.training.estimate.load import Load
from llamafactory_sp.training.estimate.tower_bytes import TowerBytes
from llamafactory_sp.training.estimate.usage import Usage


class TeacherBytes:
    """The teacher's memory for one micro-batch on the fullest rank."""

    def __init__(self, teacher_job: Job, load: Load) -> None:
        self._job = teacher_job
        self._load = load
        self.engine = engine_model(teacher_job)
        self.on_card = Usage(weights=self.engine.persistent().weights)
        self.on_host = Usage(weights=self.engine.on_host().weights)
        model = teacher_job.model
        size = teacher_job.types.compute
        head_copy = model.head_values * size if self.engine.shards_weights else 0
        self.soft_targets = Usage(weights=head_copy, head=load.labelled * model.hidden * size)
        """What stays from its pass until the student's head has run."""

    def in_pass(self) -> Iterator[Usage]:
        """Yield the usage at each point of its pass at which a peak can lie. Nothing of the student's is held yet."""
        job = self._job
        activations = Activations(job, self._load)
        layers = set(job.model.layers)
        tower = TowerBytes(job, self._load)
        ring = Usage(ring=2 * job.types.compute * activations.mixers.ring_values(layers))
        around = ring.plus(Usage(activations=activations.positions() + tower.inputs()))
        in_layers, in_head = self.engine.in_frozen_pass()
        yield in_layers.plus(Usage(activations=tower.in_forward()))
        yield in_layers.plus(activations.without_gradients(job.model), around)
        # The embeddings, the layer's input and its normalised form stay throughout a mixer.
        in_mixer: float = 2 * activations.hidden_state + activations.streams
        in_mixer += max(self._in_mixer(layer, activations) for layer in layers)
        yield in_layers.plus(Usage(activations=in_mixer), around)
        yield in_head.plus(self.soft_targets, Usage(activations=activations.hidden_state), around)

    def _in_mixer(self, layer: Layer, activations: Activations) -> float:
        """Return the peak of a layer's attention or recurrence, which exceeds that of a tiled MLP."""
        job = self._job
        attention = layer.attention
        if attention is None:
            return activations.mixers.saved(layer)
        inputs = attention.query_width + attention.key_width + attention.value_width
        values = self._load.tokens * (inputs + attention.output_width)
        for part in self._load.parts:
            if job.ulysses_size(part) > 1:  # the inputs arrive as copies, and the output goes back through three
                values += part.ring_tokens * (inputs + 3 * attention.output_width)
            else:  # the ring's partial results wait to be merged
                values += part.ring_tokens * attention.output_width * min(job.ring_steps(attention, part), 3)
        return values * job.types.compute
