"""Momentum and the root-of-squares family, with Optax's arguments, defaults and numbers."""

from typing import Any

from optx import rules
from optx.base.checks import Scalar, ScalarOrSchedule, StateDtype
from optx.base.trees import Mask
from optx.base.values import Transformation, transformation
from optx.engine import RuleState, optimizer


@transformation
def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    *,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """Gradient descent, with optional heavy-ball or Nesterov momentum.

        b ← momentum·b + g
        p ← p - lr·b, or p - lr·(g + momentum·b) with `nesterov`

    From Sutskever et al., "On the importance of initialization and momentum in deep learning"
    (2013). `accumulator_dtype` stores b in that dtype, rounded to nearest.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.sgd(0.1)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.2  0.4]
    """
    rule = rules.momentum(momentum, nesterov, accumulator_dtype=accumulator_dtype)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        lazy=lazy,
        state_dtype=state_dtype,
    )


@transformation
def adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: Scalar = 0.1,
    eps: ScalarOrSchedule = 1e-7,
    *,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """Adagrad, from Duchi et al., "Adaptive Subgradient Methods" (2011).

        s ← s + |g|², from `initial_accumulator_value`
        p ← p - lr·g / √(s + eps)

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.adagrad(0.1)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.099  0.1  ]
    """
    rule = rules.adagrad(initial_accumulator_value, eps)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        lazy=lazy,
        state_dtype=state_dtype,
    )


@transformation
def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """RMSProp, from Tieleman and Hinton's lecture 6.5 (2012).

        v ← decay·v + (1 - decay)·|g|², from `initial_scale`
        x = lr·g / √(v + eps), or lr·g / (√v + eps) without `eps_in_sqrt`
        p ← p - x, with x passed through `sgd`'s momentum buffer if there is `momentum`

    `centered` subtracts from v the square of the same average of g (Graves, 2013).
    `bias_correction` divides both averages by 1 - decay^t.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.rmsprop(0.1)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.316  0.316]
    """
    rule = rules.rmsprop(
        decay, eps, initial_scale, eps_in_sqrt, centered, momentum, nesterov, bias_correction
    )
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        lazy=lazy,
        state_dtype=state_dtype,
    )


@transformation
def adadelta(
    learning_rate: ScalarOrSchedule | None = None,
    rho: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-6,
    weight_decay: ScalarOrSchedule | None = 0.0,
    weight_decay_mask: Mask | None = None,
    *,
    mask: Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """Adadelta, from Zeiler, "ADADELTA: An Adaptive Learning Rate Method" (2012).

        v ← rho·v + (1 - rho)·|g|²
        d = g·√((u + eps) / (v + eps))
        u ← rho·u + (1 - rho)·|d|²
        p ← p - lr·d

    The paper's rule is `learning_rate=1.0`. As in Optax, None returns d with its sign unflipped,
    for a rate later in a chain. `weight_decay_mask` is Optax's name for `mask`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.adadelta(1.0)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.003  0.003]
    """
    if weight_decay_mask is not None:
        if mask is not None:
            raise ValueError("mask and weight_decay_mask are the same argument; pass only one.")
        mask = weight_decay_mask
    rule = rules.adadelta(rho, eps)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        lazy=lazy,
        state_dtype=state_dtype,
    )
