"""Which rows of a table a `gather`, `dynamic_slice` or `slice` reads."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Read(NamedTuple):
    """The rows that the gradient of a read's result belongs to."""

    indices: jax.Array
    """The table's length stands for a row whose gradient JAX drops."""
    row_axes: tuple[int, ...]
    """The axes of the result that lie within a row; the others are those of `indices`."""


def _gather(params: dict[str, Any], shape: tuple[int, ...], starts: jax.Array) -> Read | None:
    axes = params["dimension_numbers"]
    whole_rows = tuple(params["slice_sizes"]) == (1, *shape[1:])
    if not whole_rows or axes.operand_batching_dims or 0 not in axes.start_index_map:
        return None
    indices = _signed(starts[..., axes.start_index_map.index(0)], shape[0])
    if params["mode"] == lax.GatherScatterMode.CLIP:
        return Read(jnp.clip(indices, 0, shape[0] - 1), axes.offset_dims)
    # In the other modes JAX drops the gradient of a slice that is out of bounds on any axis.
    inside = (indices >= 0) & (indices < shape[0])
    for column, axis in enumerate(axes.start_index_map):
        inside = inside if axis == 0 else inside & (starts[..., column] == 0)
    return Read(jnp.where(inside, indices, shape[0]), axes.offset_dims)


def _dynamic_slice(params: dict[str, Any], shape: tuple[int, ...], *starts: Any) -> Read | None:
    count, *width = params["slice_sizes"]
    if tuple(width) != shape[1:]:
        return None
    first = jnp.clip(_signed(starts[0], shape[0]), 0, shape[0] - count)
    return Read(first + jnp.arange(count), tuple(range(1, len(shape))))


def _slice(params: dict[str, Any], shape: tuple[int, ...]) -> Read | None:
    strides = params["strides"] or (1,) * len(shape)
    rows, *others = map(range, params["start_indices"], params["limit_indices"], strides)
    if tuple(map(len, others)) != shape[1:]:
        return None
    return Read(jnp.arange(rows.start, rows.stop, rows.step), tuple(range(1, len(shape))))


def _signed(starts: Any, length: int) -> jax.Array:
    """`starts` as ints. An unsigned one that the cast would wrap round lands past the end."""
    starts = jnp.asarray(starts)
    signed = starts.astype(int)
    if jnp.issubdtype(starts.dtype, jnp.unsignedinteger):
        return jnp.where(signed < 0, length, signed)
    return signed


READERS: dict[str, Callable[..., Read | None]] = {
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "slice": _slice,
}
"""Each returns None unless the operation reads whole rows."""
