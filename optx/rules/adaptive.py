"""Rules that divide the gradient by a root of its past squares: Adagrad, RMSProp and Adadelta."""

from typing import Any

from jax import Array

from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule
from optx.base.numerics import abs_sq, over_eps, safe_divide, safe_sqrt
from optx.engine import Rule, Slot, Slots, Step
from optx.rules.heavy_ball import momentum_options, with_momentum


def _over_root(g: Array, square: Array, eps: Scalar, eps_in_sqrt: bool) -> Array:
    if eps_in_sqrt:
        return safe_divide(g, safe_sqrt(square + eps))
    return over_eps(g, safe_sqrt(square), eps)


def adagrad(
    initial_accumulator_value: Scalar = 0.1,
    eps: ScalarOrSchedule = 1e-7,
    *,
    eps_in_sqrt: bool = True,
    lr_decay: ScalarOrSchedule = 0.0,
) -> Rule:
    """s ← s + g²; d = g / √(s + eps) / (1 + (t - 1)·lr_decay), or with eps outside the root."""
    initial = checks.number("initial_accumulator_value", initial_accumulator_value)
    return Rule(
        _adagrad,
        {"sum_of_squares": Slot(initial, nonnegative=True)},
        scope="element",
        eps=checks.scheduled("eps", eps),
        eps_in_sqrt=checks.flag("eps_in_sqrt", eps_in_sqrt),
        lr_decay=checks.scheduled("lr_decay", lr_decay),
    )


def _adagrad(
    g: Array, slots: Slots, step: Step, eps: Scalar, eps_in_sqrt: bool, lr_decay: Scalar
) -> Array:
    slots.sum_of_squares += abs_sq(g)
    d = _over_root(g, slots.sum_of_squares, eps, eps_in_sqrt)
    if checks.is_zero(lr_decay):
        return d
    return d * step.of_count(lambda t: 1 / (1 + (t - 1) * lr_decay))


def rmsprop(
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
        slots if momentum is None else {**slots, "trace": Slot()},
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
    return with_momentum(_over_root(g, square, eps, eps_in_sqrt), slots, step, **momentum)


def adadelta(rho: ScalarOrSchedule = 0.9, eps: ScalarOrSchedule = 1e-6) -> Rule:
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
