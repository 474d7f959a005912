"""What a run may do with a model. checks/support.py finds it out."""

from typing import NamedTuple

from transformers import PreTrainedConfig


class Teacher(NamedTuple):
    """A frozen model that runs on every shard before the trained one does."""

    config: PreTrainedConfig
    support: "Support"


class Support(NamedTuple):
    """How a run can train a model."""

    is_shardable: bool
    """Whether it can use our attention. If not, it runs on its stock attention, one sample at a time."""
    is_tested: bool
    """Whether our tests run this very code."""
    can_share: bool
    """Whether sequences could continue one copy of the start that they have in common."""
    shares_prefixes: bool
    """Whether they can, and the options ask for it."""
    sharing_notice: str
    """A warning that they cannot, to be logged later if the data turns out to have common starts."""
    aux_loss_coef: float
    """The weight of the experts' balancing loss."""
    trains_tower: bool = False
    """Whether it has a vision tower that is trained."""
    unfreezes_indexers: bool = False
    """Whether the indexers count as trained, like the rest of the language model. Only an old run resumes so."""
    teacher: Teacher | None = None
    """The model that it is distilled from. What is said above about sharing then holds for both."""
