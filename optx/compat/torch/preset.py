"""What PyTorch's optimizers have in common."""

from optx import engine, pieces
from optx.base import checks
from optx.base.checks import ScalarOrSchedule
from optx.base.masks import Mask
from optx.base.values import Transformation
from optx.compat.arguments import in_order


def preset(
    rule: engine.Rule,
    lr: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule,
    mask: Mask | None,
    maximize: bool,
    decoupled_weight_decay: bool = False,
    lazy: bool = False,
) -> Transformation:
    """`rule` with the arguments that torch's optimizers share."""
    decoupled = checks.flag("decoupled_weight_decay", decoupled_weight_decay)
    tx = engine.optimizer(
        rule,
        checks.scheduled("lr", lr),
        weight_decay=checks.scheduled("weight_decay", weight_decay),
        mask=mask,
        decay="decoupled" if decoupled else "coupled",
        lazy=lazy,
        rounding="nearest",
    )
    return in_order(pieces.scale(-1.0) if checks.flag("maximize", maximize) else None, tx)
