"""Adam, AdamW and AMSGrad, with Optax's arguments, defaults and numbers."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from optx.arrays.numerics import over_eps, safe_sqrt
from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule, StateDtype, checked_dtype
from optx.base.masks import Mask, Patterns
from optx.base.values import Transformation, transformation
from optx.engine import Rule, RuleState, Slots, Step, optimizer, scale_by_rule
from optx.optimizers._sgd import FLOAT_DTYPES
from optx.optimizers.moving_averages import (
    adam_slots,
    average,
    first_moment,
    gain,
    moment_options,
    running_max,
)


def adam_rule(
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    amsgrad: str | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    eps_before_correction: bool = False,
    exact_correction: bool = False,
) -> Rule:
    """d = (m/c1) / (√(v/c2 + eps_root) + eps), with c = 1 - b^t.

    Args:
        nesterov: Use b1·m/c1(t+1) + (1 - b1)·g/c1(t) for m/c1.
        amsgrad: Use the running maximum of v/c2 (`"corrected"`), or of v itself (`"raw"`).
        bias_correction_mu: Whether to divide by c1.
        bias_correction_nu: Whether to divide by c2.
        eps_before_correction: Divide by (√v + eps)/√c2, as TensorFlow does.
        exact_correction: Compute c to full precision, as frameworks do that hold b in float64.
            Otherwise b is rounded to the slots' precision first, as in Optax.
    """
    mu_dtype = checked_dtype("mu_dtype", mu_dtype, FLOAT_DTYPES)
    return Rule(
        adam_direction,
        adam_slots(mu_dtype, amsgrad, bias_correction_mu, bias_correction_nu),
        scope="element",
        **moment_options(b1, b2, eps),
        eps_root=checks.scheduled("eps_root", eps_root),
        nesterov=checks.flag("nesterov", nesterov),
        amsgrad=checks.choice("amsgrad", amsgrad, (None, "corrected", "raw")),
        correct_mu=checks.flag("bias_correction_mu", bias_correction_mu),
        correct_nu=checks.flag("bias_correction_nu", bias_correction_nu),
        eps_before_correction=checks.flag("eps_before_correction", eps_before_correction),
        exact_correction=checks.flag("exact_correction", exact_correction),
    )


def adam_direction(
    g: Array,
    slots: Slots,
    step: Step,
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    eps_root: Scalar = 0.0,
    nesterov: bool = False,
    amsgrad: str | None = None,
    correct_mu: bool = True,
    correct_nu: bool = True,
    eps_before_correction: bool = False,
    exact_correction: bool = False,
) -> Array:
    def gain1(ahead: int) -> Scalar:
        return gain(step, b1, exact_correction, ahead) if correct_mu else 1

    average(g, slots, b1, b2)
    m = first_moment(g, slots, b1, nesterov, gain1)
    gain2 = gain(step, b2, exact_correction) if correct_nu else 1
    v = (running_max(slots, slots.nu) if amsgrad == "raw" else slots.nu) * gain2
    if amsgrad == "corrected":
        v = running_max(slots, v)
    if eps_before_correction:
        eps = eps * jnp.sqrt(gain2)
    return over_eps(m, safe_sqrt(v if checks.is_zero(eps_root) else v + eps_root), eps)


@transformation
def adam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """Adam, from Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015).

        m ← b1·m + (1 - b1)·g        m̂ = m / (1 - b1^t)
        v ← b2·v + (1 - b2)·|g|²     v̂ = v / (1 - b2^t)
        p ← p - lr·m̂ / (√(v̂ + eps_root) + eps)

    With `nesterov`, m̂ = b1·m / (1 - b1^(t+1)) + (1 - b1)·g / (1 - b1^t). `mu_dtype` stores m in
    that dtype, rounded to nearest.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.adam(0.1)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.1  0.1]
    """
    rule = adam_rule(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        lazy=lazy,
        state_dtype=state_dtype,
    )


@transformation
def adamw(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule | None = 1e-4,
    mask: Mask | None = None,
    *,
    nesterov: bool = False,
    lazy: bool = False,
    state_dtype: StateDtype = None,
    cautious: bool = False,
    cautious_decay: bool = False,
    stacked: Patterns | None = None,
) -> Transformation[RuleState]:
    """`adam` with decoupled weight decay.

        p ← p - lr·(m̂ / (√(v̂ + eps_root) + eps) + weight_decay·p)

    From Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (2019).

    `optx.optimizer` describes `cautious` and `cautious_decay`. Only `cautious` needs `stacked`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.adamw(0.1, weight_decay=0.5)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.15  0.05]
    """
    rule = adam_rule(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        decay="decoupled",
        lazy=lazy,
        state_dtype=state_dtype,
        stacked=stacked,
        cautious=cautious,
        cautious_decay=cautious_decay,
    )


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
    rule = adam_rule(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return scale_by_rule(rule, lazy=lazy, state_dtype=state_dtype)


@transformation
def amsgrad(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """AMSGrad: `adam` whose denominator never shrinks.

        w ← max(w, v̂)
        p ← p - lr·m̂ / (√(w + eps_root) + eps)

    With both bias corrections off this is the rule in Reddi et al., "On the Convergence of Adam
    and Beyond" (2018). PyTorch and Keras take the maximum before the correction; see `compat`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.amsgrad(0.1)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.1  0.1]
    """
    rule = adam_rule(
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        amsgrad="corrected",
        bias_correction_mu=bias_correction_mu,
        bias_correction_nu=bias_correction_nu,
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
    rule = adam_rule(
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
