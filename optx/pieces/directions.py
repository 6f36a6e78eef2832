"""Each rule as a piece: its direction d, with no rate, decay or change of sign.

Arguments are those of the optimizer of the same name, which gives the equations in full.
"""

import math
from typing import Any

from optx import rules
from optx.base.checks import Scalar, ScalarOrSchedule, StateDtype
from optx.base.values import Transformation, transformation
from optx.engine import RuleState, scale_by_rule


@transformation
def scale_by_momentum(
    momentum: ScalarOrSchedule | None = 0.9,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    *,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """d = b, where b ← momentum·b + g; see `sgd`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.scale_by_momentum()
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [ 2. -4.]
    """
    rule = rules.momentum(momentum, nesterov, accumulator_dtype=accumulator_dtype)
    return scale_by_rule(rule, lazy=lazy, state_dtype=state_dtype)


@transformation
def scale_by_adam(
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """d = m̂ / (√v̂ + eps); see `adam`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.scale_by_adam()
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [ 1. -1.]
    """
    rule = rules.adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return scale_by_rule(rule, lazy=lazy, state_dtype=state_dtype)


@transformation
def scale_by_amsgrad(
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """d = m̂ / (√max(v̂) + eps); see `amsgrad`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.scale_by_amsgrad()
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [ 1. -1.]
    """
    rule = rules.adam(
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        amsgrad="corrected",
        bias_correction_mu=bias_correction_mu,
        bias_correction_nu=bias_correction_nu,
    )
    return scale_by_rule(rule, lazy=lazy, state_dtype=state_dtype)


@transformation
def scale_by_adadelta(
    rho: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-6,
    *,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """d = g·√((u + eps) / (v + eps)); see `adadelta`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.scale_by_adadelta()
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [ 0.003 -0.003]
    """
    rule = rules.adadelta(rho, eps)
    return scale_by_rule(rule, lazy=lazy, state_dtype=state_dtype)


@transformation
def scale_by_adagrad(
    initial_accumulator_value: Scalar = 0.1,
    eps: ScalarOrSchedule = 1e-7,
    *,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """d = g / √(Σg² + eps); see `adagrad`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.scale_by_adagrad()
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [ 0.988 -0.997]
    """
    rule = rules.adagrad(initial_accumulator_value, eps)
    return scale_by_rule(rule, lazy=lazy, state_dtype=state_dtype)


@transformation
def scale_by_rmsprop(
    decay: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """d = g / √(v + eps); see `rmsprop`. Here the rate stays outside any momentum.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.scale_by_rmsprop()
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [ 3.162 -3.162]
    """
    rule = rules.rmsprop(
        decay, eps, initial_scale, eps_in_sqrt, centered, momentum, nesterov, bias_correction
    )
    return scale_by_rule(rule, lazy=lazy, state_dtype=state_dtype)


@transformation
def scale_by_addsign(
    alpha: ScalarOrSchedule = 1.0,
    beta: ScalarOrSchedule = 0.9,
    sign_decay: ScalarOrSchedule | None = None,
    *,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """d = (alpha + f·sign(g)·sign(m))·g; see `addsign`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.scale_by_addsign()
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [ 4. -8.]
    """
    rule = rules.addsign(alpha, beta, sign_decay)
    return scale_by_rule(rule, lazy=lazy, state_dtype=state_dtype)


@transformation
def scale_by_powersign(
    base: ScalarOrSchedule = math.e,
    beta: ScalarOrSchedule = 0.9,
    sign_decay: ScalarOrSchedule | None = None,
    *,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """d = base^(f·sign(g)·sign(m))·g; see `powersign`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.scale_by_powersign()
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [  5.437 -10.873]
    """
    rule = rules.powersign(base, beta, sign_decay)
    return scale_by_rule(rule, lazy=lazy, state_dtype=state_dtype)


@transformation
def scale_by_adabound(
    base_learning_rate: Scalar,
    final_lr: ScalarOrSchedule = 0.1,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    gamma: ScalarOrSchedule = 1e-3,
    eps: ScalarOrSchedule = 1e-8,
    amsbound: bool = False,
    *,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """d = m·clip(√c2/c1 / (√v + eps), lower/base, upper/base); see `adabound`.

    The bounds are those for a rate of `base_learning_rate`. A rate further on scales them with it.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.scale_by_adabound(0.1)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [ 1. -1.]
    """
    rule = rules.adabound(base_learning_rate, final_lr, b1, b2, gamma, eps, amsbound)
    return scale_by_rule(rule, lazy=lazy, state_dtype=state_dtype)
