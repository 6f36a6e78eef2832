"""Gradient descent with momentum."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule
from optx.engine import Rule, Slot, Slots, Step
from optx.engine.slots import checked_dtype

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


def momentum(
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    *,
    dampening: ScalarOrSchedule = 0.0,
    rate_inside: bool = False,
    accumulator_dtype: Any = None,
) -> Rule:
    """b ← momentum·b + (1 - dampening)·g; d = b, or g + momentum·b with `nesterov`.

    The first gradient goes in undampened. With `rate_inside`, lr·g stands for g, so that a change
    of rate doesn't rescale past steps.
    """
    dtype = checked_dtype("accumulator_dtype", accumulator_dtype, FLOAT_DTYPES)
    return Rule(
        with_momentum,
        {} if momentum is None else {"trace": Slot(dtype=dtype)},
        scope="element",
        applies_rate=rate_inside,
        **momentum_options(momentum, nesterov, rate_inside),
        dampening=checks.scheduled("dampening", dampening, "[0, 1]"),
    )


def momentum_options(momentum: Any, nesterov: bool, rate_inside: bool) -> dict[str, Any]:
    """The checked hyperparameters of a momentum buffer. At no momentum Nesterov's form is plain."""
    return {
        "momentum": None if momentum is None else checks.scheduled("momentum", momentum, "[0, 1]"),
        "nesterov": checks.flag("nesterov", nesterov),
        "rate_inside": checks.flag("rate_inside", rate_inside),
    }


def with_momentum(
    g: Array,
    slots: Slots,
    step: Step,
    momentum: Scalar | None,
    nesterov: bool,
    rate_inside: bool,
    dampening: Scalar = 0.0,
) -> Array:
    g = step.rate * g if rate_inside else g
    if momentum is None:
        return g
    weight = 1 if checks.is_zero(dampening) else jnp.where(step.count == 1, 1, 1 - dampening)
    slots.trace = momentum * slots.trace + weight * g
    return g + momentum * slots.trace if nesterov else slots.trace
