"""RMSProp: divide the gradient by the root of a moving average of its squares."""

from typing import Any

from jax import Array

from optx.arrays.numerics import abs_sq, safe_divide
from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule, StateDtype
from optx.base.masks import Mask
from optx.base.values import Transformation, transformation
from optx.engine import Rule, RuleState, Slot, Slots, Step, optimizer, scale_by_rule
from optx.optimizers._adagrad import over_root
from optx.optimizers._sgd import momentum_options, trace_slot, with_momentum


def rmsprop_rule(
    decay: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    rate_inside: bool = True,
) -> Rule:
    """v ← decay·v + (1 - decay)·g²; d = g / √(v + eps), then momentum as in `rules.momentum`.

    `centered` uses v - m² for v, where m is the same average of g.
    """
    initial = Slot(checks.number("initial_scale", initial_scale), nonnegative=True)
    slots = {"mu": Slot(), "variance": initial} if centered else {"nu": initial}
    rate_inside = rate_inside and momentum is not None
    return Rule(
        _rmsprop,
        slots if momentum is None else {**slots, "trace": trace_slot(rate_inside)},
        scope="element",
        applies_rate=rate_inside,
        decay=checks.scheduled("decay", decay, "[0, 1)" if bias_correction else "[0, 1]"),
        eps=checks.scheduled("eps", eps),
        eps_in_sqrt=checks.flag("eps_in_sqrt", eps_in_sqrt),
        centered=checks.flag("centered", centered),
        bias_correction=checks.flag("bias_correction", bias_correction),
        **momentum_options(momentum, nesterov, rate_inside),
    )


def _rmsprop(
    g: Array,
    slots: Slots,
    step: Step,
    decay: Scalar,
    eps: Scalar,
    eps_in_sqrt: bool,
    centered: bool,
    bias_correction: bool,
    **momentum: Any,
) -> Array:
    if centered:
        # Welford's recurrence for v - m²/c, where c = 1 - decay^t, or 1 without bias correction.
        # The difference itself cancels and can turn negative.
        slots.mu = decay * slots.mu + (1 - decay) * g
        mean, weight = slots.mu, safe_divide(1 - decay, decay)
        if bias_correction:
            mean = step.debias(mean, decay)
            weight *= step.of_count(lambda t: safe_divide(1 - decay**t, 1 - decay ** (t - 1)))
        slots.variance = decay * slots.variance + weight * abs_sq(g - mean)
        square = slots.variance
    else:
        slots.nu = decay * slots.nu + (1 - decay) * abs_sq(g)
        square = slots.nu
    square = step.debias(square, decay) if bias_correction else square
    return with_momentum(over_root(g, square, eps, eps_in_sqrt), slots, step, **momentum)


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
    rule = rmsprop_rule(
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
    rule = rmsprop_rule(
        decay, eps, initial_scale, eps_in_sqrt, centered, momentum, nesterov, bias_correction
    )
    return scale_by_rule(rule, lazy=lazy, state_dtype=state_dtype)
