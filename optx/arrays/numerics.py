"""Dtypes, and arithmetic that stays finite at zero in both value and gradient."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def is_inexact(x: Any) -> bool:
    """Whether `x` is a real or complex floating-point array or number."""
    if hasattr(x, "dtype") and hasattr(x, "shape"):
        return bool(jnp.issubdtype(x.dtype, jnp.inexact))
    return isinstance(x, float | complex)


def is_half(x: Any) -> bool:
    """Whether `x` is a floating-point array narrower than float32."""
    return is_inexact(x) and dtype_of(x).itemsize < 4


def dtype_of(x: Any) -> np.dtype:
    """The dtype that JAX gives `x`."""
    if isinstance(x, jax.Array):
        return x.dtype
    return jax.dtypes.canonicalize_dtype(x.dtype if hasattr(x, "dtype") else type(x))


def wide_dtype(values: Iterable[Any]) -> np.dtype:
    """The dtype to compute in: float32, or wider where one of `values` is."""
    dtypes = {dtype_of(x) for x in values if is_inexact(x) and not is_half(x)}
    return np.result_type(np.float32, *dtypes)


def real_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype of the magnitude of a `dtype` number."""
    return np.dtype(jnp.finfo(dtype).dtype)


def widen(x: Any) -> Any:
    """`x` in at least float32."""
    return x.astype(jnp.float32) if is_half(x) else x


def abs_sq(x: jax.Array) -> jax.Array:
    """|x|², which is real for complex `x`."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def alignment(a: jax.Array, b: jax.Array) -> jax.Array:
    """sign(a)·sign(b), which a·b could lose to underflow; for complex numbers, a cosine."""
    return (jnp.sign(a) * jnp.sign(b).conj()).real


@jax.custom_jvp
def safe_sqrt(x: jax.Array) -> jax.Array:
    """√x, with slope 0 instead of infinity at 0."""
    return jnp.sqrt(x)


safe_sqrt.defjvps(lambda tangent, root, x: safe_divide(tangent, 2 * root))


def safe_divide(x: Any, y: Any) -> jax.Array:
    """x / y, and 0 where `y` is 0."""
    return x / jnp.where(y == 0, jnp.inf, y)


def over_eps(x: jax.Array, y: jax.Array, eps: Any) -> jax.Array:
    """x / (y + eps) for a nonnegative `y`, guarded only if `eps` might be 0."""
    return x / (y + eps) if isinstance(eps, float) and eps > 1e-30 else safe_divide(x, y + eps)
