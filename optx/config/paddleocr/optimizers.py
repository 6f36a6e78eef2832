"""PaddleOCR's five optimizers, with the keys that it reads and its own defaults.

Each gives the numbers of its namesake in `compat.paddle`. Those keep to Paddle's signatures, so
these go to the same rules directly, to offer `mask`, `lazy` and `state_dtype` as well.
"""

from optx import engine, wrappers
from optx.base import masks
from optx.base.checks import ScalarOrSchedule, StateDtype
from optx.base.values import Transformation, transformation
from optx.compat import shared_rules
from optx.config.sections import Data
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
    return _optimizer(shared_rules.momentum(momentum), locals())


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
    return _optimizer(shared_rules.paddle_adam(beta1, beta2, epsilon), locals())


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
    tx = _optimizer(shared_rules.paddle_adam(beta1, beta2, epsilon), locals(), "decoupled")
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
    return _optimizer(shared_rules.adadelta(rho, epsilon), locals())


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
    return _optimizer(shared_rules.rmsprop(rho, epsilon, momentum), locals())


OPTIMIZERS = (Adam, AdamW, Momentum, Adadelta, RMSProp)


def _optimizer(rule: engine.Rule, own: dict[str, Data], decay: Decay = "coupled") -> Transformation:
    """`rule` with the shared arguments, which are among an optimizer's `own`."""
    keys = "learning_rate", "weight_decay", "mask", "lazy", "state_dtype"
    return engine.optimizer(rule, **{k: own[k] for k in keys}, decay=decay, rounding="nearest")
