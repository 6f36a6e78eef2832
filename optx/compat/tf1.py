"""TensorFlow 1's optimizers, from `tf.train` and `tf.contrib.opt`, and its sign decays.

m and v are moving averages of g and g², and c = 1 - beta^t, where all leaves share one count t.
Pass a schedule where the graph had a tensor that depends on `global_step`. `use_locking` and
`name` have no effect.
"""

import math

from optx import engine, rules, sign_decay
from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule, Schedule
from optx.base.values import Transformation, transformation
from optx.compat import shared_rules
from optx.compat.arguments import beta, optional_momentum

__all__ = [
    "AdadeltaOptimizer",
    "AdagradOptimizer",
    "AdamOptimizer",
    "AddSignOptimizer",
    "LazyAdamOptimizer",
    "MomentumOptimizer",
    "PowerSignOptimizer",
    "RMSPropOptimizer",
    "get_cosine_decay_fn",
    "get_linear_decay_fn",
    "get_restart_decay_fn",
]

get_linear_decay_fn = sign_decay.linear
get_cosine_decay_fn = sign_decay.cosine
get_restart_decay_fn = sign_decay.restart


@transformation
def AddSignOptimizer(
    learning_rate: ScalarOrSchedule = 0.1,
    alpha: ScalarOrSchedule = 1.0,
    beta: ScalarOrSchedule = 0.9,
    sign_decay_fn: Schedule | None = None,
    use_locking: bool = False,
    name: str = "AddSignOptimizer",
) -> Transformation:
    """Gradient descent that steps further where g agrees in sign with m.

        p ← p - lr·(alpha + f·sign(g)·sign(m))·g

    Args:
        alpha: The factor on g before the sign term is added.
        beta: The decay of m.
        sign_decay_fn: f, a function of the step such as `get_linear_decay_fn(n)`, or None for 1.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import tf1
        >>> tx = tf1.AddSignOptimizer(0.5, sign_decay_fn=tf1.get_linear_decay_fn(100))
        >>> params = jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-3.0, 4.0]
    """
    return _optimizer(rules.addsign(alpha, beta, _checked_decay(sign_decay_fn)), learning_rate)


@transformation
def PowerSignOptimizer(
    learning_rate: ScalarOrSchedule = 0.1,
    base: ScalarOrSchedule = math.e,
    beta: ScalarOrSchedule = 0.9,
    sign_decay_fn: Schedule | None = None,
    use_locking: bool = False,
    name: str = "PowerSignOptimizer",
) -> Transformation:
    """`AddSignOptimizer` with a factor that never reaches zero.

        p ← p - lr·base^(f·sign(g)·sign(m))·g

    Args:
        base: The factor on g where the signs agree, and its divisor where they don't.
        beta: The decay of m.
        sign_decay_fn: f, a function of the step such as `get_linear_decay_fn(n)`, or None for 1.
    """
    return _optimizer(rules.powersign(base, beta, _checked_decay(sign_decay_fn)), learning_rate)


@transformation
def AdamOptimizer(
    learning_rate: ScalarOrSchedule = 0.001,
    beta1: ScalarOrSchedule = 0.9,
    beta2: ScalarOrSchedule = 0.999,
    epsilon: ScalarOrSchedule = 1e-8,
    use_locking: bool = False,
    name: str = "Adam",
) -> Transformation:
    """Adam, with `epsilon` added before the bias correction.

        p ← p - lr·(m/c1)·√c2 / (√v + epsilon)

    Rows that a sparse gradient omits keep moving.

    Args:
        beta1: The decay of m.
        beta2: The decay of v.
        epsilon: Keeps the denominator above zero.
    """
    return _optimizer(_adam(beta1, beta2, epsilon), learning_rate)


@transformation
def LazyAdamOptimizer(
    learning_rate: ScalarOrSchedule = 0.001,
    beta1: ScalarOrSchedule = 0.9,
    beta2: ScalarOrSchedule = 0.999,
    epsilon: ScalarOrSchedule = 1e-8,
    use_locking: bool = False,
    name: str = "Adam",
) -> Transformation:
    """Adam on only the rows that a sparse gradient lists, for embedding tables.

    The arguments are those of `AdamOptimizer`.
    """
    return _optimizer(_adam(beta1, beta2, epsilon), learning_rate, lazy=True)


@transformation
def AdagradOptimizer(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: Scalar = 0.1,
    use_locking: bool = False,
    name: str = "Adagrad",
) -> Transformation:
    """Adagrad with no epsilon.

        s ← s + g²
        p ← p - lr·g/√s

    Args:
        initial_accumulator_value: The first s, above 0.
    """
    initial = checks.number("initial_accumulator_value", initial_accumulator_value, "(0, inf)")
    return _optimizer(rules.adagrad(initial, 0.0), learning_rate, lazy=True)


@transformation
def AdadeltaOptimizer(
    learning_rate: ScalarOrSchedule = 0.001,
    rho: ScalarOrSchedule = 0.95,
    epsilon: ScalarOrSchedule = 1e-8,
    use_locking: bool = False,
    name: str = "Adadelta",
) -> Transformation:
    """Adadelta as published. A sparse gradient changes only its rows.

        d = g·√((u + epsilon) / (v + epsilon)), where u averages past d²
        p ← p - lr·d

    Args:
        rho: The decay of the averages.
        epsilon: Keeps the denominator above zero.
    """
    rule = shared_rules.adadelta(rho, epsilon)
    return _optimizer(rule, learning_rate, lazy=True)


@transformation
def RMSPropOptimizer(
    learning_rate: ScalarOrSchedule,
    decay: ScalarOrSchedule = 0.9,
    momentum: ScalarOrSchedule = 0.0,
    epsilon: ScalarOrSchedule = 1e-10,
    use_locking: bool = False,
    centered: bool = False,
    name: str = "RMSProp",
) -> Transformation:
    """RMSProp whose v starts at 1. A sparse gradient changes only its rows.

        b ← momentum·b + lr·g / √(v + epsilon)
        p ← p - b

    Args:
        decay: The decay of v and m.
        momentum: The decay of b.
        epsilon: Keeps the denominator above zero.
        centered: Whether to use v - m² for v.
    """
    epsilon, inertia = checks.scheduled("epsilon", epsilon), optional_momentum(momentum)
    rule = rules.rmsprop(decay, epsilon, initial_scale=1.0, centered=centered, momentum=inertia)
    return _optimizer(rule, learning_rate, lazy=True)


@transformation
def MomentumOptimizer(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule,
    use_locking: bool = False,
    name: str = "Momentum",
    use_nesterov: bool = False,
) -> Transformation:
    """Gradient descent with momentum. A sparse gradient changes only its rows.

        b ← momentum·b + g
        p ← p - lr·b, or p - lr·(g + momentum·b) with `use_nesterov`

    Args:
        momentum: The decay of b.
        use_nesterov: Whether to use Nesterov's momentum.
    """
    rule = shared_rules.momentum(momentum, use_nesterov)
    return _optimizer(rule, learning_rate, lazy=True)


def _adam(
    beta1: ScalarOrSchedule, beta2: ScalarOrSchedule, epsilon: ScalarOrSchedule
) -> engine.Rule:
    return rules.adam(
        beta("beta1", beta1),
        beta("beta2", beta2),
        checks.scheduled("epsilon", epsilon),
        eps_before_correction=True,
        exact_correction=True,
    )


def _checked_decay(sign_decay_fn: Schedule | None) -> ScalarOrSchedule | None:
    return None if sign_decay_fn is None else checks.scheduled("sign_decay_fn", sign_decay_fn)


def _optimizer(
    rule: engine.Rule, learning_rate: ScalarOrSchedule, lazy: bool = False
) -> Transformation:
    rate = checks.scheduled("learning_rate", learning_rate)
    return engine.optimizer(rule, rate, lazy=lazy, shared_count=True, rounding="nearest")
