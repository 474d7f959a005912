"""How busy the cards are in a run's first steps, as `inspect` and `plan` report it."""

from dataclasses import replace
from typing import NamedTuple, Self

from llamafactory_sp.data.batching.counting import Tally, count_steps, first_steps
from llamafactory_sp.data.batching.dealer import Dealer
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import StepSampler
from llamafactory_sp.sharding.rings import Rings


class Busy(NamedTuple):
    as_run: Tally
    with_fixed_groups: Tally | None
    """The same steps without balancing. It is None if the run does not balance them either."""

    @classmethod
    def of(cls, packs: Packs, sampler: StepSampler, dealer: Dealer, rings: Rings) -> Self:
        """Count the first steps. The sampler must have at least one."""
        steps = first_steps(packs, sampler)
        as_run = count_steps(packs, steps, dealer, rings)
        if not dealer.balancer:
            return cls(as_run, None)
        return cls(as_run, count_steps(packs, steps, replace(dealer, balancer=None), rings))

    def sentence(self) -> str:
        share = f"The cards are busy {self.as_run.busy_share:.0%} of the time"
        if not self.with_fixed_groups:
            return f"{share}."
        return f"{share}, against {self.with_fixed_groups.busy_share:.0%} with fixed groups."
