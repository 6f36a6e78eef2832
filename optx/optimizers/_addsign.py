"""AddSign and PowerSign: step further where the gradient agrees in sign with its average."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from optx.arrays.numerics import alignment
from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule, StateDtype
from optx.base.masks import Mask
from optx.base.values import Transformation, transformation
from optx.engine import Rule, RuleState, Slots, Step, optimizer, scale_by_rule


def _options(beta: Any, sign_decay: Any) -> dict[str, Any]:
    return {
        "beta": checks.scheduled("beta", beta, "[0, 1]"),
        "f": 1.0 if sign_decay is None else checks.scheduled("sign_decay", sign_decay),
    }


def _agreement(g: Array, slots: Slots, beta: Scalar) -> Array:
    """sign(g)·sign(m) with the updated m."""
    slots.mu = beta * slots.mu + (1 - beta) * g
    return alignment(g, slots.mu)


def addsign_rule(
    alpha: ScalarOrSchedule = 1.0,
    beta: ScalarOrSchedule = 0.9,
    sign_decay: ScalarOrSchedule | None = None,
) -> Rule:
    """m ← beta·m + (1 - beta)·g; d = (alpha + f·sign(g)·sign(m))·g, with f the sign decay."""
    alpha = checks.scheduled("alpha", alpha)
    return Rule(_addsign, {"mu": 0.0}, scope="element", alpha=alpha, **_options(beta, sign_decay))


def _addsign(g: Array, slots: Slots, step: Step, alpha: Scalar, beta: Scalar, f: Scalar) -> Array:
    return (alpha + f * _agreement(g, slots, beta)) * g


@transformation
def addsign(
    learning_rate: ScalarOrSchedule,
    alpha: ScalarOrSchedule = 1.0,
    beta: ScalarOrSchedule = 0.9,
    sign_decay: ScalarOrSchedule | None = None,
    *,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """AddSign, from Bello et al., "Neural Optimizer Search with Reinforcement Learning" (2017).

        m ← beta·m + (1 - beta)·g
        p ← p - lr·(alpha + f·sign(g)·sign(m))·g

    f is `sign_decay` at the 0-based step: one of `optx.sign_decay`, any schedule, or 1 for None.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.addsign(0.1)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.4  0.8]
    """
    rule = addsign_rule(alpha, beta, sign_decay)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        lazy=lazy,
        state_dtype=state_dtype,
    )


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
    rule = addsign_rule(alpha, beta, sign_decay)
    return scale_by_rule(rule, lazy=lazy, state_dtype=state_dtype)


def powersign_rule(
    base: ScalarOrSchedule = math.e,
    beta: ScalarOrSchedule = 0.9,
    sign_decay: ScalarOrSchedule | None = None,
) -> Rule:
    """m ← beta·m + (1 - beta)·g; d = base^(f·sign(g)·sign(m))·g, with f the sign decay."""
    base = checks.scheduled("base", base, "(0, inf)")
    return Rule(_powersign, {"mu": 0.0}, scope="element", base=base, **_options(beta, sign_decay))


def _powersign(g: Array, slots: Slots, step: Step, base: Scalar, beta: Scalar, f: Scalar) -> Array:
    a = _agreement(g, slots, beta)  # The power has only three values, so compute each once.
    return jnp.where(a > 0, base**f, jnp.where(a < 0, base**-f, 1)) * g


@transformation
def powersign(
    learning_rate: ScalarOrSchedule,
    base: ScalarOrSchedule = math.e,
    beta: ScalarOrSchedule = 0.9,
    sign_decay: ScalarOrSchedule | None = None,
    *,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """PowerSign, from the same paper as `addsign`, and with the same m and f.

        p ← p - lr·base^(f·sign(g)·sign(m))·g

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.powersign(0.1)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.544  1.087]
    """
    rule = powersign_rule(base, beta, sign_decay)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        lazy=lazy,
        state_dtype=state_dtype,
    )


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
    rule = powersign_rule(base, beta, sign_decay)
    return scale_by_rule(rule, lazy=lazy, state_dtype=state_dtype)
