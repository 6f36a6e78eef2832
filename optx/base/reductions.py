"""Norms and finiteness over many arrays, sparse or dense, local or spread over a mapped axis."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optx.base.fences import fenced
from optx.base.numerics import abs_sq, real_dtype, safe_sqrt, wide_dtype, widen
from optx.base.placement import is_local, partitioned
from optx.base.rows import IndexedSlices


def entries(x: Any) -> jax.Array:
    """The values that `x` holds, each once: duplicate sparse rows are summed."""
    return x.merged().values if isinstance(x, IndexedSlices) else x


def norm(arrays: Sequence[jax.Array], axis_name: Hashable | None = None) -> jax.Array:
    """The joint Euclidean norm of `arrays`, and of their other shards along `axis_name`."""
    dtype = real_dtype(wide_dtype(arrays))
    unit = None
    if any(x.dtype == jnp.bfloat16 for x in arrays):  # Its squares can leave float32's range.
        peaks = [jnp.abs(x).max(initial=0).astype(dtype) for x in lax.stop_gradient(list(arrays))]
        unit = jnp.clip(functools.reduce(jnp.maximum, peaks), 1e-30, 1e30)
        unit = unit if axis_name is None else lax.pmax(unit, axis_name)
    total = jnp.zeros((), dtype)
    for x in arrays:
        square = _sum_of_squares(x, unit, dtype)
        total += square if axis_name is None else square / _copies(x, axis_name)
    root = safe_sqrt(total if axis_name is None else lax.psum(total, axis_name))
    return root if unit is None else root * unit


def layer_norms(x: jax.Array, axis_name: Hashable | None = None) -> jax.Array:
    """The norm of each index of the first axis."""
    x, others = widen(x), tuple(range(1, x.ndim))
    unit = jnp.clip(jnp.abs(lax.stop_gradient(x)).max(others, initial=0), 1e-30, 1e30)
    unit = unit if axis_name is None else lax.pmax(unit, axis_name)
    total = abs_sq(x / lax.expand_dims(unit, others).astype(x.dtype)).sum(others)
    if axis_name is not None:
        total = lax.psum(total / _copies(x, axis_name), axis_name)
    return safe_sqrt(total) * unit


@functools.partial(jax.jit, static_argnums=2)
def _sum_of_squares(x: jax.Array, unit: jax.Array | None, dtype: Any) -> jax.Array:
    if jnp.iscomplexobj(x):
        return _sum_of_squares(x.real, unit, dtype) + _sum_of_squares(x.imag, unit, dtype)
    x = jnp.atleast_1d(x.astype(dtype) if unit is None else x.astype(dtype) / unit)
    # A dot reads x once, whereas XLA's CPU back end writes the squares out before it sums them.
    return partitioned(lambda x: jnp.tensordot(x, x, x.ndim, precision="highest"), x)


def _copies(x: jax.Array, axis_name: Any) -> int:
    """How many shards along `axis_name` hold this same `x`, where `shard_map` tracks that."""
    copies = 1
    for axis in axis_name if isinstance(axis_name, tuple | list) else [axis_name]:
        if axis in _varying(lax.axis_index(axis)) and axis not in _varying(x):
            copies *= lax.axis_size(axis)
    return copies


def _varying(x: jax.Array) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def all_finite(arrays: Sequence[jax.Array], axis_name: Hashable | None = None) -> jax.Array:
    """Whether no array holds NaN or Inf, on any shard along `axis_name`."""
    arrays = lax.stop_gradient(list(arrays))
    finite = jnp.isfinite(sum(map(_finite_witness, arrays), jnp.float32(0)))
    if axis_name is not None:
        finite = lax.pmin(finite.astype(jnp.int32), axis_name) == 1
    return fenced(finite)


@jax.jit
def _finite_witness(x: jax.Array) -> jax.Array:
    """A float32 scalar that is finite, and far from overflowing, only if all of `x` is finite."""

    def by_mask(x: jax.Array) -> jax.Array:
        return jnp.where(jnp.isfinite(x).all(), jnp.float32(0), jnp.nan)

    def by_dot(x: jax.Array) -> jax.Array:  # It compiles sooner, and writes no mask to memory.
        return jnp.tensordot(x, jnp.full_like(x, 2.0**-64), x.ndim)

    if x.dtype != jnp.float32 or not is_local(x):
        return by_mask(x)
    return lax.platform_dependent(x, cpu=by_dot, default=by_mask)
