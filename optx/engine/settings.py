"""An optimizer's settings, and what they mean for each leaf."""

import dataclasses
from typing import Any

import numpy as np

from optx.base import checks, masks
from optx.engine.layout import Treatment
from optx.engine.rule import ByLeaf, Rule
from optx.engine.views import Layers
from optx.model import matrices, stacks


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """The checked arguments of `optx.optimizer`."""

    rule: Rule
    learning_rate: checks.ScalarOrSchedule | None
    weight_decay: checks.ScalarOrSchedule | None
    mask: Any
    decay: str
    lazy: bool
    state_dtype: np.dtype | None
    shared_count: bool
    stacked: masks.Patterns | None
    matrices: matrices.Overrides | None
    cautious: bool
    cautious_decay: bool

    def treatments(self, params: Any, positions: list[int]) -> dict[int, Treatment]:
        """The treatment of the leaves of `params` at `positions`."""
        rule = self.rule
        plain = Treatment(rule, None, False, self.lazy, self.state_dtype)
        if rule.scope != "matrix" and self.stacked is None:
            return dict.fromkeys(positions, plain)
        stacked = [axis is not None for axis in stacks.layer_axes(self.stacked, params)]
        if rule.scope != "matrix":
            view = Layers() if rule.scope == "tensor" else None
            layers = plain._replace(view=view, stacked=True)
            return {i: layers if stacked[i] else plain for i in positions}
        views = matrices.views(
            params, stacked=self.stacked, matrices=self.matrices, others=bool(rule.otherwise)
        )
        return {
            i: plain._replace(rule=rule.otherwise or rule, stacked=stacked[i])
            if views[i] is None
            else plain._replace(view=views[i], stacked=stacked[i], lazy=False)
            for i in positions
        }

    def flags(self, params: Any) -> dict[str, list[bool]]:
        """Each leaf's value of each of the rule's `ByLeaf` hyperparameters."""
        return {
            name: masks.selected(value.mask, params, name)
            for name, value in self.rule.hyperparameters.items()
            if isinstance(value, ByLeaf)
        }
