"""Read optx's own keywords among the extra arguments of `update`."""

import difflib
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optx.arrays.numerics import widen
from optx.base import checks


def keyword(extra: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """The argument `name`. Optax has parts ignore unknown keywords, so warn of a near miss."""
    if extra.get(name) is not None:
        return extra[name]
    for given in difflib.get_close_matches(name, extra.keys() - {name}, cutoff=0.75):
        warnings.warn(
            f"update got {given}=, which optx doesn't read; did you mean {name}=?", stacklevel=3
        )
    return default


def number(extra: Mapping[str, Any], name: str) -> Any:
    """The nonnegative number `name`, or None."""
    value = keyword(extra, name)
    return None if value is None else checks.number(name, widen(value))


def flag(extra: Mapping[str, Any], name: str, default: bool) -> Any:
    """The truth value `name`, which may be traced."""
    value = keyword(extra, name, default)
    if not hasattr(value, "shape"):
        return checks.flag(name, value)
    if value.shape != ():
        raise TypeError(f"{name} is an array of shape {value.shape}; pass True or False.")
    return value.astype(bool) if isinstance(value, jax.Array) else bool(value)


def scaled_rate(rate: Any, extra: Mapping[str, Any]) -> Any:
    """`rate` times the step's `rate_scale`."""
    factor = number(extra, "rate_scale")
    if factor is None:
        return rate
    with jax.numpy_dtype_promotion("standard"):
        return jnp.multiply(rate, factor)
