"""Keras's learning-rate schedules, as functions of the 0-based step k."""

from collections.abc import Iterable

import jax.numpy as jnp
import optax
from jax import Array

from optx.base import checks
from optx.base.checks import Scalar, Schedule
from optx.base.values import schedule
from optx.compat import curves
from optx.compat.arguments import listed, refuse


@schedule
def ExponentialDecay(
    initial_learning_rate: Scalar,
    decay_steps: float,
    decay_rate: Scalar,
    staircase: bool = False,
    name: str = "ExponentialDecay",
) -> Schedule:
    """Multiply the rate by a fixed factor over each span of steps.

        initial_learning_rate·decay_rate^(k/decay_steps)

    Args:
        decay_steps: The span.
        decay_rate: The factor.
        staircase: Whether to round the exponent down.
    """
    start = checks.number("initial_learning_rate", initial_learning_rate)
    total = checks.number("decay_steps", decay_steps, "(0, inf)")
    base = checks.number("decay_rate", decay_rate)
    divide = jnp.floor_divide if checks.flag("staircase", staircase) else jnp.divide
    return curves.of_step(lambda k: start * curves.power(base, divide(k, total)))


@schedule
def PiecewiseConstantDecay(
    boundaries: Iterable[float], values: Iterable[Scalar], name: str = "PiecewiseConstant"
) -> Schedule:
    """A table of rates.

    Args:
        boundaries: The last step of each rate but the final one.
        values: The rates, one more than the boundaries and at most 100,000.
    """
    marks, rates = _numbers("boundaries", boundaries), _numbers("values", values)
    if len(rates) != len(marks) + 1:
        refuse("values", rates, f"with {len(marks)} boundaries", "pass one more than that")
    if marks != sorted(marks):
        refuse("boundaries", marks, "which is out of order", "sort it")
    return curves.of_step(lambda k: curves.level(k, marks, rates, side="left"))


@schedule
def PolynomialDecay(
    initial_learning_rate: Scalar,
    decay_steps: float,
    end_learning_rate: Scalar = 1e-4,
    power: Scalar = 1.0,
    cycle: bool = False,
    name: str = "PolynomialDecay",
) -> Schedule:
    """Bring the rate down to an end value along a power, and hold it there.

        end + (initial - end)·(1 - k/T)^power

    Args:
        decay_steps: T.
        end_learning_rate: The end value.
        power: 1 is a straight line.
        cycle: Whether T is instead the first multiple of `decay_steps` that k hasn't passed.
    """
    start = checks.number("initial_learning_rate", initial_learning_rate)
    end = checks.number("end_learning_rate", end_learning_rate)
    total = checks.number("decay_steps", decay_steps, "(0, inf)")
    power, cycle = checks.number("power", power), checks.flag("cycle", cycle)

    def curve(k: Array) -> Array:
        horizon = total * jnp.maximum(-(-k // total), 1) if cycle else total
        return curves.polynomial(start, end, k, horizon, power)

    return curves.of_step(curve)


@schedule
def CosineDecay(
    initial_learning_rate: Scalar,
    decay_steps: float,
    alpha: Scalar = 0.0,
    name: str = "CosineDecay",
    warmup_target: Scalar | None = None,
    warmup_steps: int = 0,
) -> Schedule:
    """Half a cosine down from a peak, after an optional warm-up.

    Args:
        decay_steps: The steps of the fall. The rate then holds.
        alpha: The last rate, as a share of the peak.
        warmup_target: The peak, reached along a line. None starts at the peak,
            `initial_learning_rate`.
        warmup_steps: The steps to the peak. As in Keras, they count only with a `warmup_target`.

    Examples:
        >>> from optx.compat import keras
        >>> schedule = keras.CosineDecay(0.0, 2, warmup_target=1.0, warmup_steps=2)
        >>> [round(float(schedule(k)), 3) for k in range(6)]
        [0.0, 0.5, 1.0, 0.5, 0.0, 0.0]
    """
    start = checks.number("initial_learning_rate", initial_learning_rate)
    total = checks.number("decay_steps", decay_steps, "(0, inf)")
    alpha, warmup = checks.number("alpha", alpha), checks.number("warmup_steps", warmup_steps)
    peak = start if warmup_target is None else checks.number("warmup_target", warmup_target)

    def decay(k: Array) -> Array:
        return curves.cosine(peak, alpha * peak, jnp.minimum(k / total, 1))

    if warmup_target is None or checks.is_zero(warmup):
        return curves.of_step(decay)
    stages = [lambda k: curves.linear(start, peak, k / warmup), decay]
    return curves.of_step(optax.join_schedules(stages, [warmup]))


@schedule
def CosineDecayRestarts(
    initial_learning_rate: Scalar,
    first_decay_steps: float,
    t_mul: float = 2.0,
    m_mul: Scalar = 1.0,
    alpha: Scalar = 0.0,
    name: str = "SGDRDecay",
) -> Schedule:
    """Half a cosine down, again and again.

        initial_learning_rate·(alpha + (1 - alpha)·m_mul^i·(1 + cos(π·x))/2)

    x is the progress through cycle i.

    Args:
        first_decay_steps: The steps of the first cycle.
        t_mul: Each cycle is this many times as long as the last.
        m_mul: Each cycle is this many times as high as the last.
        alpha: The lowest rate, as a share of the first.
    """
    start = checks.number("initial_learning_rate", initial_learning_rate)
    first = checks.number("first_decay_steps", first_decay_steps, "(0, inf)")
    growth = float(checks.number("t_mul", t_mul, "(0, inf)"))
    shrink, alpha = checks.number("m_mul", m_mul), checks.number("alpha", alpha)

    def curve(k: Array) -> Array:
        index, progress = curves.restarts(k, first, growth)
        height = curves.cosine(curves.power(shrink, index), 0.0, progress)
        return start * (alpha + (1 - alpha) * height)

    return curves.of_step(curve)


def _numbers(name: str, values: Iterable[Scalar]) -> list[Scalar]:
    return [checks.number(f"{name}[{i}]", value) for i, value in enumerate(listed(name, values))]
