"""AdaBound: Adam that turns into gradient descent."""

import jax
import jax.numpy as jnp
from jax import Array

from optx.arrays import jax_names
from optx.arrays.numerics import over_eps, safe_divide, safe_sqrt
from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule, StateDtype
from optx.base.masks import Mask
from optx.base.schedules import value_at
from optx.base.values import Transformation, transformation
from optx.engine import Rule, RuleState, Slots, Step, optimizer, scale_by_rule
from optx.optimizers.moving_averages import (
    SQUARES,
    average,
    mass,
    moment_options,
    running_max,
    squares_and_max,
)


def adabound_rule(
    base_learning_rate: Scalar,
    final_lr: ScalarOrSchedule = 0.1,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    gamma: ScalarOrSchedule = 1e-3,
    eps: ScalarOrSchedule = 1e-8,
    amsbound: bool = False,
) -> Rule:
    """d = m·clip(√c2/c1 / (√v + eps), F·(1 - 1/(gamma·t + 1)), F·(1 + 1/(gamma·t))).

    F = final_lr / base_learning_rate, so lr·F is the rate that the bounds close on. `amsbound`
    uses the running maximum of v.
    """
    return Rule(
        _adabound,
        {"mu": 0.0, "nu": SQUARES, **(squares_and_max(raw=True) if amsbound else {})},
        scope="element",
        **moment_options(b1, b2, eps),
        base=checks.number("base_learning_rate", base_learning_rate, "(0, inf)"),
        final_lr=checks.scheduled("final_lr", final_lr),
        gamma=checks.scheduled("gamma", gamma, "(0, inf)"),
        amsbound=checks.flag("amsbound", amsbound),
    )


def _adabound(
    g: Array,
    slots: Slots,
    step: Step,
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    base: Scalar,
    final_lr: Scalar,
    gamma: Scalar,
    amsbound: bool,
) -> Array:
    average(g, slots, b1, b2)
    v = running_max(slots, slots.nu) if amsbound else slots.nu
    correction = step.of_count(lambda t: jnp.sqrt(mass(b2, t)) / mass(b1, t))
    final = safe_divide(final_lr, base)
    lower = step.of_count(lambda t: final * gamma * t / (gamma * t + 1))
    upper = step.of_count(lambda t: final * (1 + 1 / (gamma * t)))
    return slots.mu * jnp.clip(over_eps(correction, safe_sqrt(v), eps), lower, upper)


@transformation
def adabound(
    learning_rate: ScalarOrSchedule,
    final_lr: ScalarOrSchedule = 0.1,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    gamma: ScalarOrSchedule = 1e-3,
    eps: ScalarOrSchedule = 1e-8,
    amsbound: bool = False,
    *,
    base_learning_rate: Scalar | None = None,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """AdaBound: Adam with each element's rate held between bounds that close on `final_lr`.

        F = final_lr·lr / base_learning_rate
        r = lr·√(1 - b2^t) / (1 - b1^t) / (√v + eps)
        r ← clip(r, F·(1 - 1/(gamma·t + 1)), F·(1 + 1/(gamma·t)))
        p ← p - r·m

    From Luo et al., "Adaptive Gradient Methods with Dynamic Bound of Learning Rate" (2019), with m
    and v as in `adam`. `amsbound` uses the running maximum of v. `base_learning_rate` defaults to
    the first rate. Give it for a warm-up from 0, and for a rate that `optax.inject_hyperparams`
    changes.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.adabound(0.1)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.1  0.1]
    """
    if base_learning_rate is None:
        base_learning_rate = _first_rate(learning_rate)
    rule = adabound_rule(base_learning_rate, final_lr, b1, b2, gamma, eps, amsbound)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        lazy=lazy,
        state_dtype=state_dtype,
    )


def _first_rate(learning_rate: ScalarOrSchedule) -> Scalar:
    with jax.ensure_compile_time_eval():
        first = value_at(checks.scheduled("learning_rate", learning_rate), jnp.zeros((), jnp.int32))
        if not jax_names.is_traced(first) and first == 0:
            raise ValueError(
                "learning_rate starts at 0, and AdaBound scales its bounds by the rate over a base "
                "rate; pass base_learning_rate, usually the peak of the warm-up."
            )
    return first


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
    rule = adabound_rule(base_learning_rate, final_lr, b1, b2, gamma, eps, amsbound)
    return scale_by_rule(rule, lazy=lazy, state_dtype=state_dtype)
