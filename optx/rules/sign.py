"""AddSign and PowerSign: step further where the gradient agrees in sign with its average."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule
from optx.engine import Rule, Slots, Step


def _options(beta: Any, sign_decay: Any) -> dict[str, Any]:
    return {
        "beta": checks.scheduled("beta", beta, "[0, 1]"),
        "f": 1.0 if sign_decay is None else checks.scheduled("sign_decay", sign_decay),
    }


def _agreement(g: Array, slots: Slots, beta: Scalar) -> Array:
    """sign(g)·sign(m) with the updated m; for complex numbers, the cosine of their angle."""
    slots.mu = beta * slots.mu + (1 - beta) * g
    return (jnp.sign(g) * jnp.sign(slots.mu).conj()).real


def addsign(
    alpha: ScalarOrSchedule = 1.0,
    beta: ScalarOrSchedule = 0.9,
    sign_decay: ScalarOrSchedule | None = None,
) -> Rule:
    """m ← beta·m + (1 - beta)·g; d = (alpha + f·sign(g)·sign(m))·g, with f the sign decay."""
    alpha = checks.scheduled("alpha", alpha)
    return Rule(_addsign, {"mu": 0.0}, scope="element", alpha=alpha, **_options(beta, sign_decay))


def _addsign(g: Array, slots: Slots, step: Step, alpha: Scalar, beta: Scalar, f: Scalar) -> Array:
    return (alpha + f * _agreement(g, slots, beta)) * g


def powersign(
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
