"""What a teacher adds to a card's memory: its weights, its own pass, and what that leaves for the student's head."""

from collections.abc import Iterator

from llamafactory_sp.training.estimate.activations import Activations
from llamafactory_sp.training.estimate.engines import engine_model
from llamafactory_sp.training.estimate.job import Job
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
        yield in_head.plus(self.soft_targets, Usage(activations=activations.hidden_state), around)
