"""RMSProp and Adadelta: divide the gradient by the root of a moving average of its squares."""

from typing import Any

from jax import Array

from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule, StateDtype
from optx.base.numerics import abs_sq, safe_divide, safe_sqrt
from optx.base.trees import Mask
from optx.base.values import Transformation, transformation
from optx.engine import Rule, RuleState, Slot, Slots, Step, optimizer, scale_by_rule
from optx.optimizers.aliases import either
from optx.optimizers.heavy_ball import momentum_options, trace_slot, with_momentum
from optx.optimizers.summed_squares import over_root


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


def adadelta_rule(rho: ScalarOrSchedule = 0.9, eps: ScalarOrSchedule = 1e-6) -> Rule:
    """v ← rho·v + (1 - rho)·g²; d = g·√((u + eps) / (v + eps)); u ← rho·u + (1 - rho)·d²."""
    return Rule(
        _adadelta,
        {"e_g": Slot(nonnegative=True), "e_x": Slot(nonnegative=True)},
        scope="element",
        rho=checks.scheduled("rho", rho, "[0, 1]"),
        eps=checks.scheduled("eps", eps),
    )


def _adadelta(g: Array, slots: Slots, step: Step, rho: Scalar, eps: Scalar) -> Array:
    slots.e_g = rho * slots.e_g + (1 - rho) * abs_sq(g)
    v = slots.e_g + eps
    slots.e_x = rho * slots.e_x + (1 - rho) * safe_divide(abs_sq(g), v) * (slots.e_x + eps)
    # The line above, solved for (old u + eps) / v. Reading only the new u lets XLA overwrite the
    # old one in place instead of keeping a copy.
    root_u, root_v = safe_sqrt(slots.e_x + rho * eps), safe_sqrt(rho * v + (1 - rho) * abs_sq(g))
    return safe_divide(g * root_u, root_v)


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
    mask = either(mask=mask, weight_decay_mask=weight_decay_mask)
    rule = adadelta_rule(rho, eps)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        lazy=lazy,
        state_dtype=state_dtype,
    )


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
    rule = adadelta_rule(rho, eps)
    return scale_by_rule(rule, lazy=lazy, state_dtype=state_dtype)
