"""The names under which states of format 1 were pickled."""

from optx.wrappers.accumulation import AccumulateState
from optx.wrappers.grouping import GroupsState
from optx.wrappers.packing import PackState
from optx.wrappers.rounding import RoundingState
from optx.wrappers.skipping import SkipState

__all__ = ["AccumulateState", "GroupsState", "PackState", "RoundingState", "SkipState"]
