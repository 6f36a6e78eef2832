"""Adam and its relatives. In all of them m and v are moving averages of g and g², by b1 and b2."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule
from optx.base.numerics import abs_sq, over_eps, safe_divide, safe_sqrt
from optx.engine import Rule, Slot, Slots, Step
from optx.engine.slots import checked_dtype
from optx.rules.heavy_ball import FLOAT_DTYPES

_SQUARES = Slot(nonnegative=True)
_PRODUCT = Slot(1.0, nonnegative=True)


def _options(b1: Any, b2: Any, eps: Any) -> dict[str, Any]:
    return {
        "b1": checks.scheduled("b1", b1, "[0, 1)"),
        "b2": checks.scheduled("b2", b2, "[0, 1)"),
        "eps": checks.scheduled("eps", eps),
    }


def _average(g: Array, slots: Slots, b1: Scalar, b2: Scalar) -> None:
    slots.mu = b1 * slots.mu + (1 - b1) * g
    slots.nu = b2 * slots.nu + (1 - b2) * abs_sq(g)


def _running_max(slots: Slots, v: Array) -> Array:
    slots.nu_max = jnp.maximum(slots.nu_max, v)
    return slots.nu_max


def _log(decay: Scalar) -> Array:
    # 1 - decay is exact for a Python float, whereas float32 has already lost digits of 0.999.
    return jnp.log1p(-jnp.minimum(1 - decay, 1 - 2.0**-24))


def _mass(decay: Scalar, t: Array) -> Array:
    """1 - decay^t, without cancellation."""
    return -jnp.expm1(t * _log(decay))


def adam(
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
    slots = {"mu": Slot(dtype=checked_dtype("mu_dtype", mu_dtype, FLOAT_DTYPES)), "nu": _SQUARES}
    return Rule(
        _adam,
        {**slots, "nu_max": _SQUARES} if amsgrad else slots,
        scope="element",
        **_options(b1, b2, eps),
        eps_root=checks.scheduled("eps_root", eps_root),
        nesterov=checks.flag("nesterov", nesterov),
        amsgrad=checks.choice("amsgrad", amsgrad, (None, "corrected", "raw")),
        correct_mu=checks.flag("bias_correction_mu", bias_correction_mu),
        correct_nu=checks.flag("bias_correction_nu", bias_correction_nu),
        eps_before_correction=checks.flag("eps_before_correction", eps_before_correction),
        exact_correction=checks.flag("exact_correction", exact_correction),
    )


def _adam(
    g: Array,
    slots: Slots,
    step: Step,
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    eps_root: Scalar,
    nesterov: bool,
    amsgrad: str | None,
    correct_mu: bool,
    correct_nu: bool,
    eps_before_correction: bool,
    exact_correction: bool,
) -> Array:
    def gain(decay: Scalar, wanted: bool, ahead: int = 0) -> Scalar:
        mass = _mass if exact_correction else lambda decay, t: 1 - decay**t
        return step.of_count(lambda t: 1 / mass(decay, t + ahead if ahead else t)) if wanted else 1

    _average(g, slots, b1, b2)
    gain1, gain2 = gain(b1, correct_mu), gain(b2, correct_nu)
    m = slots.mu * gain1
    if nesterov:
        m = b1 * slots.mu * gain(b1, correct_mu, ahead=1) + (1 - b1) * g * gain1
    v = (_running_max(slots, slots.nu) if amsgrad == "raw" else slots.nu) * gain2
    if amsgrad == "corrected":
        v = _running_max(slots, v)
    if eps_before_correction:
        eps = eps * jnp.sqrt(gain2)
    return over_eps(m, safe_sqrt(v if checks.is_zero(eps_root) else v + eps_root), eps)


def adamax(
    b1: ScalarOrSchedule = 0.9, b2: ScalarOrSchedule = 0.999, eps: ScalarOrSchedule = 1e-8
) -> Rule:
    """u ← max(b2·u, |g| + eps); d = (m/c1) / u."""
    return Rule(_adamax, {"mu": 0.0, "nu": _SQUARES}, scope="element", **_options(b1, b2, eps))


def _adamax(g: Array, slots: Slots, step: Step, b1: Scalar, b2: Scalar, eps: Scalar) -> Array:
    slots.mu = b1 * slots.mu + (1 - b1) * g
    slots.nu = jnp.maximum(b2 * slots.nu, jnp.abs(g) + eps)
    return safe_divide(slots.mu * step.of_count(lambda t: 1 / _mass(b1, t)), slots.nu)


def nadam(
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    momentum_decay: Scalar = 4e-3,
) -> Rule:
    """Dozat's NAdam, with µ(t) = b1·(1 - 0.96^(t·momentum_decay)/2) and P(t) = µ(1)···µ(t).

    d = [µ(t+1)·m / (1 - P(t+1)) + (1 - µ(t))·g / (1 - P(t))] / (√(v/c2) + eps). P has a closed form
    only for a constant b1, so a schedule for b1 costs a third slot.
    """
    return Rule(
        _nadam,
        {"mu": 0.0, "nu": _SQUARES, **({"mu_product": _PRODUCT} if callable(b1) else {})},
        scope="element",
        **_options(b1, b2, eps),
        momentum_decay=checks.number("momentum_decay", momentum_decay),
        keep_product=callable(b1),
    )


def _nadam(
    g: Array,
    slots: Slots,
    step: Step,
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    momentum_decay: Scalar,
    keep_product: bool,
) -> Array:
    log_q = jnp.minimum(momentum_decay * _log(0.96), -1e-20)

    def mu(t: Array) -> Array:
        return b1 * (1 - jnp.exp(t * log_q) / 2)

    def product(t: Array) -> Array:
        # Σ log(1 - q^i/2) over i ≤ t: expand the logarithm in powers k, then sum each over i.
        k = jnp.arange(1, 54, dtype=t.dtype)
        sums = jnp.exp(k * log_q) * jnp.expm1(k * t * log_q) / jnp.expm1(k * log_q)
        return b1**t * jnp.exp(-jnp.sum(sums / (k * 2**k)))

    _average(g, slots, b1, b2)
    now, ahead = step.of_count(mu), step.of_count(lambda t: mu(t + 1))
    if keep_product:
        slots.mu_product *= now
    so_far = slots.mu_product if keep_product else step.of_count(jax.vmap(product))
    m = slots.mu * (ahead / (1 - so_far * ahead)) + g * ((1 - now) / (1 - so_far))
    return over_eps(m, safe_sqrt(slots.nu * step.of_count(lambda t: 1 / _mass(b2, t))), eps)


def radam(
    b1: ScalarOrSchedule = 0.9, b2: ScalarOrSchedule = 0.999, eps: ScalarOrSchedule = 1e-8
) -> Rule:
    """Liu et al.'s RAdam: d = r·(m/c1)·√c2 / (√v + eps) once rho(t) > 5, and m/c1 until then.

    rho(t) = rho∞ - 2t·b2^t/c2, with rho∞ = 2/(1 - b2) - 1, is the length of the average, and
    r² = (rho - 4)(rho - 2)·rho∞ / ((rho∞ - 4)(rho∞ - 2)·rho).
    """
    return Rule(_radam, {"mu": 0.0, "nu": _SQUARES}, scope="element", **_options(b1, b2, eps))


def _radam(g: Array, slots: Slots, step: Step, b1: Scalar, b2: Scalar, eps: Scalar) -> Array:
    def shortfall(x: Array) -> Array:
        """1 - x/(e^x - 1), by its series where the difference would cancel."""
        small, large = jnp.minimum(x, 0.1), jnp.clip(x, 0.1, 40)
        series = small / 2 - small**2 / 12 + small**4 / 720 - small**6 / 30240 + small**8 / 1209600
        return jnp.where(x < 0.1, series, 1 - large / jnp.expm1(large))

    def rectifier(t: Array) -> Array:
        # rho as written subtracts two numbers near 2/(1 - b2), which float32 can't resolve.
        a, limit = -_log(b2), 2 / (1 - b2) - 1
        rho = 1 + 2 * (shortfall(a * t) - shortfall(a)) / a
        ratio = safe_divide((rho - 4) * (rho - 2) * limit, (limit - 4) * (limit - 2) * rho)
        return safe_sqrt(jnp.where(rho > 5, ratio * _mass(b2, t), 0))

    _average(g, slots, b1, b2)
    m = slots.mu * step.of_count(lambda t: 1 / _mass(b1, t))
    r = step.of_count(rectifier)
    return jnp.where(r > 0, over_eps(r * m, safe_sqrt(slots.nu), eps), m)


def adabound(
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
        {"mu": 0.0, "nu": _SQUARES, **({"nu_max": _SQUARES} if amsbound else {})},
        scope="element",
        **_options(b1, b2, eps),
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
    _average(g, slots, b1, b2)
    v = _running_max(slots, slots.nu) if amsbound else slots.nu
    correction = step.of_count(lambda t: jnp.sqrt(_mass(b2, t)) / _mass(b1, t))
    final = safe_divide(final_lr, base)
    lower = step.of_count(lambda t: final * gamma * t / (gamma * t + 1))
    upper = step.of_count(lambda t: final * (1 + 1 / (gamma * t)))
    return slots.mu * jnp.clip(over_eps(correction, safe_sqrt(v), eps), lower, upper)
