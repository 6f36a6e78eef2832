"""The engine turns a rule into a transformation. It alone knows of trees, dtypes and rows."""

from optx.engine.rule import Rule
from optx.engine.slot_access import Slots
from optx.engine.slots import Slot
from optx.engine.state import RuleState
from optx.engine.step import Step
from optx.engine.transform import optimizer, scale_by_rule

__all__ = ["Rule", "RuleState", "Slot", "Slots", "Step", "optimizer", "scale_by_rule"]
