"""Read a hyperparameter that may be a schedule."""

from typing import Any

import jax
import jax.numpy as jnp

from optx.arrays.numerics import is_inexact


def value_at(value: Any, count: jax.Array) -> Any:
    """A number as it is, or a schedule's value at the 0-based step `count`."""
    if not callable(value):
        return value
    # Schedules mix the integer count with floats, which strict promotion would refuse.
    with jax.numpy_dtype_promotion("standard"):
        result = jnp.asarray(value(count))
    if result.shape != ():
        raise ValueError(f"The schedule {value!r} gave shape {result.shape}; return one number.")
    return result if is_inexact(result) else result.astype(jnp.float32)
