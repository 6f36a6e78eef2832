"""What a torch scheduler shares with its optimizer: the base rate, and perhaps the momentum."""

import dataclasses
from typing import Any

from jax import Array

from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule, Schedule
from optx.base.values import Value, schedule
from optx.compat.arguments import beta, differs, pair, refuse


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Scheduler(Value):
    """A rate schedule, with what a torch scheduler also shares with its optimizer."""

    rate: Schedule
    lr: Scalar
    """The optimizer's rate before the scheduler touched it."""
    momentum_curve: Schedule | None = None
    own_lr: Scalar | None = None
    """The base rate of a scheduler that sets one itself, in place of `lr`."""

    def __call__(self, step: Any) -> Array:
        return self.rate(step)

    @property
    def momentum(self) -> Schedule | None:
        """The schedule that replaces the optimizer's momentum or first beta, if there is one."""
        return None if self.momentum_curve is None else momentum_of(self)


@schedule
def momentum_of(scheduler: Scheduler) -> Any:
    """A cyclical scheduler's momentum, as a value of its own."""
    return scheduler.momentum_curve


def base_rate(lr: Any, last_epoch: int) -> Scalar:
    """The checked base rate of a scheduler that starts from the beginning."""
    if differs(last_epoch, -1):
        remedy = "restore the optimizer's state instead, or use lambda k: schedule(k + steps_done)"
        refuse("last_epoch", last_epoch, "but a schedule has no state to resume", remedy)
    return checks.number("lr", lr)


def cycled(lr: Any, momentum: Any) -> Any:
    """The momentum schedule that `lr` carries, or else `momentum`."""
    return lr.momentum if isinstance(lr, Scheduler) and lr.momentum is not None else momentum


def cycled_betas(lr: Any, betas: Any) -> tuple[ScalarOrSchedule, ScalarOrSchedule]:
    """The checked `betas`, with the first replaced where `lr` carries a momentum schedule."""
    first, second = pair("betas", betas, "(0.9, 0.999)")
    return cycled(lr, beta("betas[0]", first)), beta("betas[1]", second)


def refuse_cycling(lr: Any, name: str) -> None:
    """Refuse a momentum schedule in `lr`, for the optimizer `name`, which has none to replace."""
    if cycled(lr, None) is not None:
        remedy = "pass cycle_momentum=False to the scheduler"
        refuse("cycle_momentum", True, f"but {name} has no momentum", remedy)
