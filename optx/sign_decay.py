"""Schedules that fade the sign term of AddSign and PowerSign (Bello et al., 2017).

Each maps the 0-based step k to a factor f. With T = `decay_steps`, s = min(k, T).
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optx.base import checks, values

__all__ = ["cosine", "linear", "restart"]


@values.schedule
def linear(decay_steps: float) -> checks.Schedule:
    """f = 1 - s/T.

    Examples:
        >>> import optx
        >>> [float(optx.sign_decay.linear(4)(k)) for k in (0, 1, 4, 9)]
        [1.0, 0.75, 0.0, 0.0]
    """
    return _decay(lambda s, total: (total - s) / total, decay_steps, 1, None)


@values.schedule
def cosine(
    decay_steps: float, num_periods: float = 0.5, zero_after: float | None = None
) -> checks.Schedule:
    """f = (1 + cos(2π·n·s/T)) / 2 with n = `num_periods`, and 0 once n·s/T ≥ `zero_after`.

    Examples:
        >>> import optx
        >>> [round(float(optx.sign_decay.cosine(4)(k)), 3) for k in (0, 1, 2, 4)]
        [1.0, 0.854, 0.5, 0.0]
    """
    return _decay(
        lambda ns, total: (1 + jnp.cos(2 * jnp.pi * ns / total)) / 2,
        decay_steps,
        num_periods,
        zero_after,
    )


@values.schedule
def restart(
    decay_steps: float, num_periods: float = 1, zero_after: float | None = None
) -> checks.Schedule:
    """f = (1 + cos(π·((n·s) mod T)/T)) / 2 with n = `num_periods`, and 0 once n·s/T ≥ `zero_after`.

    As in TensorFlow, a whole n returns f to 1 at step T and keeps it there; `zero_after=n` ends
    at 0 instead.

    Examples:
        >>> import optx
        >>> [round(float(optx.sign_decay.restart(4, 2)(k)), 3) for k in range(6)]
        [1.0, 0.5, 1.0, 0.5, 1.0, 1.0]
    """
    return _decay(
        lambda ns, total: (1 + jnp.cos(jnp.pi * (ns % total) / total)) / 2,
        decay_steps,
        num_periods,
        zero_after,
    )


def _decay(
    curve: Callable[[jax.Array, Any], jax.Array],
    decay_steps: float,
    num_periods: float,
    zero_after: float | None,
) -> checks.Schedule:
    total = checks.number("decay_steps", decay_steps, "(0, inf)")
    periods = checks.number("num_periods", num_periods, "(0, inf)")
    end = jnp.inf if zero_after is None else checks.number("zero_after", zero_after)

    def schedule(count: Any) -> jax.Array:
        progress = periods * jnp.minimum(jnp.asarray(count, float), total)
        return jnp.where(progress >= end * total, 0.0, curve(progress, total))

    return schedule
