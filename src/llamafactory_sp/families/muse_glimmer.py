"""Muse Glimmer. Its checkpoints hold a vision tower, and train on text alone."""

from llamafactory_sp.families.family import Family


class MuseGlimmer(Family):
    model_types = ("muse_glimmer",)
    is_tested = True
    keeps_logit_rule = True

    @property
    def logit_scale(self) -> float:
        return self.text.output_multiplier if self._has_logit_rule else 1
