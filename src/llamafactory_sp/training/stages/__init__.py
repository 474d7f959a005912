"""What a run trains on, and what it minimises: one file a stage."""

from llamafactory_sp.training.stages.dpo import Dpo
from llamafactory_sp.training.stages.pt import Pretraining
from llamafactory_sp.training.stages.sft import Sft

STAGES = {stage.name: stage for stage in (Sft(), Pretraining(), Dpo())}
