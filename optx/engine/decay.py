"""Weight decay's arguments and schedules, shared by the engine and the pieces."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx.base import trees
from optx.base.numerics import is_inexact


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


def check_mask(mask: Any, weight_decay: Any, *hyperparameters: Any) -> None:
    """Refuse a mask that has no decay to act on, or that was mistaken for a schedule."""
    if mask is not None and weight_decay is None:
        raise ValueError("mask selects the leaves to decay, but weight_decay is None; pass both.")
    injected = any(isinstance(x, jax.Array) for x in (weight_decay, *hyperparameters))
    if injected and isinstance(mask, bool | np.bool_ | jax.Array):
        raise ValueError(
            f"mask is the single value {mask}, which is what optax.inject_hyperparams makes of a "
            "mask function: it calls it as a schedule. Pass static_args='mask', or use patterns; "
            "to decay every leaf, leave mask out."
        )


def decays_at(mask: Any, params: Any) -> Callable[[int], bool]:
    """Whether a position's leaf decays. Without `params` all do, so that their lack is reported."""
    taken = None if mask is None or params is None else trees.selected(mask, params)
    return lambda position: taken is None or taken[position]
