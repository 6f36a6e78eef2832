"""TensorFlow 1's optimizers, from `tf.train` and `tf.contrib.opt`, and its sign decays.

m and v are moving averages of g and g², and c = 1 - beta^t, where all leaves share one count t.
Pass a schedule where the graph had a tensor that depends on `global_step`. `use_locking` and
`name` have no effect.
"""

import math
from typing import Any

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
    """p ← p - lr·(alpha + f·sign(g)·sign(m))·g, with f = sign_decay_fn(step), or 1.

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
    """p ← p - lr·base^(f·sign(g)·sign(m))·g, with f = sign_decay_fn(step), or 1.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import tf1
        >>> tx, params = tf1.PowerSignOptimizer(0.5, base=2.0), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-3.0, 4.0]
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
    """p ← p - lr·(m/c1)·√c2 / (√v + epsilon). Rows that a sparse gradient omits keep moving.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import tf1
        >>> tx, params = tf1.AdamOptimizer(0.5), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.5, 0.5]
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
    """The step of `AdamOptimizer`, but a sparse gradient changes only its rows.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import tf1
        >>> tx, params = tf1.LazyAdamOptimizer(0.5), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.5, 0.5]
    """
    return _optimizer(_adam(beta1, beta2, epsilon), learning_rate, lazy=True)


@transformation
def AdagradOptimizer(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: Scalar = 0.1,
    use_locking: bool = False,
    name: str = "Adagrad",
) -> Transformation:
    """s ← s + g²; p ← p - lr·g/√s. There is no epsilon, so s must start above 0.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import tf1
        >>> tx, params = tf1.AdagradOptimizer(0.5), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.497, 0.498]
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
    """p ← p - lr·d, with d = g·√((u + epsilon) / (v + epsilon)) and u the average of past d².

    A sparse gradient changes only its rows.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import tf1
        >>> tx, params = tf1.AdadeltaOptimizer(1.0, epsilon=1e-4), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.045, 0.045]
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
    """b ← momentum·b + lr·g / √(v + epsilon); p ← p - b, where v starts at 1.

    `centered` uses v - m² for v. A sparse gradient changes only its rows.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import tf1
        >>> tx, params = tf1.RMSPropOptimizer(0.5), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-1.118, 1.265]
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
    """b ← momentum·b + g; p ← p - lr·b, or p - lr·(g + momentum·b) with `use_nesterov`.

    A sparse gradient changes only its rows.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import tf1
        >>> tx, params = tf1.MomentumOptimizer(0.5, 0.9), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-1.5, 2.0]
    """
    rule = shared_rules.momentum(momentum, use_nesterov)
    return _optimizer(rule, learning_rate, lazy=True)


def _adam(beta1: Any, beta2: Any, epsilon: Any) -> engine.Rule:
    return rules.adam(
        beta("beta1", beta1),
        beta("beta2", beta2),
        checks.scheduled("epsilon", epsilon),
        eps_before_correction=True,
        exact_correction=True,
    )


def _checked_decay(sign_decay_fn: Any) -> ScalarOrSchedule | None:
    return None if sign_decay_fn is None else checks.scheduled("sign_decay_fn", sign_decay_fn)


def _optimizer(rule: engine.Rule, learning_rate: Any, lazy: bool = False) -> Transformation:
    rate = checks.scheduled("learning_rate", learning_rate)
    return engine.optimizer(rule, rate, lazy=lazy, shared_count=True)
