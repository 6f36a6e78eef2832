"""PaddleOCR's five optimizers, with the keys that it reads and its own defaults.

Each gives the numbers of its namesake in `compat.paddle`. Those keep to Paddle's signatures, so
these go to the same rules directly, to offer `mask`, `lazy` and `state_dtype` as well.
"""

from optx import engine, wrappers
from optx.base import masks
from optx.base.checks import ScalarOrSchedule, StateDtype
from optx.base.values import Transformation, transformation
from optx.compat import shared_rules
from optx.engine.transform import Decay


@transformation
def Momentum(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule | None = None,
    mask: masks.Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation:
    """Heavy-ball momentum, with the rate outside the velocity."""
    rule = shared_rules.momentum(momentum)
    return _optimizer(rule, learning_rate, weight_decay, mask, lazy, state_dtype)


@transformation
def Adam(
    learning_rate: ScalarOrSchedule,
    beta1: ScalarOrSchedule = 0.9,
    beta2: ScalarOrSchedule = 0.999,
    epsilon: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule | None = None,
    mask: masks.Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation:
    """Adam, with the decay added to the gradient."""
    rule = shared_rules.paddle_adam(beta1, beta2, epsilon)
    return _optimizer(rule, learning_rate, weight_decay, mask, lazy, state_dtype)


@transformation
def AdamW(
    learning_rate: ScalarOrSchedule,
    beta1: ScalarOrSchedule = 0.9,
    beta2: ScalarOrSchedule = 0.999,
    epsilon: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.01,
    multi_precision: bool = False,
    mask: masks.Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation:
    """Adam with decoupled decay. `kahan` stands in for the master weights of `multi_precision`."""
    rule = shared_rules.paddle_adam(beta1, beta2, epsilon)
    tx = _optimizer(rule, learning_rate, weight_decay, mask, lazy, state_dtype, "decoupled")
    return wrappers.kahan(tx) if multi_precision else tx


@transformation
def Adadelta(
    learning_rate: ScalarOrSchedule,
    epsilon: ScalarOrSchedule = 1e-8,
    rho: ScalarOrSchedule = 0.95,
    weight_decay: ScalarOrSchedule | None = None,
    mask: masks.Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation:
    """Adadelta, times the rate."""
    rule = shared_rules.adadelta(rho, epsilon)
    return _optimizer(rule, learning_rate, weight_decay, mask, lazy, state_dtype)


@transformation
def RMSProp(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule = 0.0,
    rho: ScalarOrSchedule = 0.95,
    epsilon: ScalarOrSchedule = 1e-6,
    weight_decay: ScalarOrSchedule | None = None,
    mask: masks.Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation:
    """RMSProp, with epsilon inside the root and the rate inside the velocity."""
    rule = shared_rules.rmsprop(rho, epsilon, momentum)
    return _optimizer(rule, learning_rate, weight_decay, mask, lazy, state_dtype)


OPTIMIZERS = (Adam, AdamW, Momentum, Adadelta, RMSProp)


def _optimizer(
    rule: engine.Rule,
    rate: ScalarOrSchedule,
    wd: ScalarOrSchedule | None,
    mask: masks.Mask | None,
    lazy: bool,
    dtype: StateDtype,
    decay: Decay = "coupled",
) -> Transformation:
    return engine.optimizer(
        rule,
        rate,
        weight_decay=wd,
        mask=mask,
        decay=decay,
        lazy=lazy,
        state_dtype=dtype,
        rounding="nearest",
    )
