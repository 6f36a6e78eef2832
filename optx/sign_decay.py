"""Schedules that fade the sign term of AddSign and PowerSign.

Pass one as `sign_decay`, and the optimizer ends as plain gradient descent. Each maps the 0-based
step k to a factor f. With T = `decay_steps`, s = min(k, T). They are from Bello et al., "Neural
Optimizer Search with Reinforcement Learning" (2017), <https://arxiv.org/abs/1709.07417>.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from optx.base import checks, values

__all__ = ["cosine", "linear", "restart"]


@values.schedule
def linear(decay_steps: float) -> checks.Schedule:
    """Fade the sign term along a straight line.

        f = 1 - s/T

    Args:
        decay_steps: T, usually the length of the run.
    """
    return _decay(lambda s, total: (total - s) / total, decay_steps, 1, None)


@values.schedule
def cosine(
    decay_steps: float, num_periods: float = 0.5, zero_after: float | None = None
) -> checks.Schedule:
    """Fade the sign term along a cosine.

        f = (1 + cos(2π·n·s/T)) / 2

    Args:
        decay_steps: T, usually the length of the run.
        num_periods: n, the number of whole waves. Half a wave falls once from 1 to 0.
        zero_after: f is 0 once n·s/T reaches this.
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
    """Fade the sign term along a cosine, and bring it back at the start of each period.

        f = (1 + cos(π·((n·s) mod T)/T)) / 2

    As in TensorFlow, a whole n returns f to 1 at step T and keeps it there; `zero_after=n` ends
    at 0 instead.

    Args:
        decay_steps: T, usually the length of the run.
        num_periods: n, the number of falls.
        zero_after: f is 0 once n·s/T reaches this.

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
    curve: Callable[[jax.Array, checks.Scalar], jax.Array],
    decay_steps: float,
    num_periods: float,
    zero_after: float | None,
) -> checks.Schedule:
    total = checks.number("decay_steps", decay_steps, "(0, inf)")
    periods = checks.number("num_periods", num_periods, "(0, inf)")
    end = jnp.inf if zero_after is None else checks.number("zero_after", zero_after)

    def schedule(count: int | jax.Array) -> jax.Array:
        progress = periods * jnp.minimum(jnp.asarray(count, float), total)
        return jnp.where(progress >= end * total, 0.0, curve(progress, total))

    return schedule
