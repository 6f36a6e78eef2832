"""Numbers as one-byte logarithmic codes, relative to a scale that a row or a column shares."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx.arrays.fences import fenced_bits
from optx.storage.int8_peaks import peak_exponents

# The bits of a positive float32 are a piecewise-linear logarithm, so coding takes integer steps.
_OCTAVE = 1 << 23
_INF = 255 * _OCTAVE
_SIGN = np.int32(-(2**31))


class LogCode:
    """Codes a number's height, in octaves, above the floor of its row.

    A signed byte is a sign and a level. The levels climb 16 octaves at 4 to an octave, and then 4
    more at 16 to an octave, up to the row's largest. An unsigned byte holds squares, and climbs
    twice as far. The lowest level is zero and the highest infinity. A second byte adds precision.

    An outlier would lift the floor above the rest of its row. So the lower half of the range has a
    floor of its own, which stays with the row's even or odd elements if those are all far below.
    A row's scale is a uint16 of the two floors' exponents.

    Out of range, a signed value rounds toward zero and an unsigned one away from it, so a ratio
    like Adam's m/√v can only shrink.
    """

    def __init__(self, dtype: Any) -> None:
        self.dtype = np.dtype(dtype)
        self._signed = self.dtype.kind == "i"
        self._last = int(np.iinfo(self.dtype).max)
        self._shift = 27 - 8 * self.dtype.itemsize  # The bits of a float32 that a fine level drops.
        unit = _OCTAVE if self._signed else 2 * _OCTAVE
        self._middle, self._knee, self._top = 10 * unit, 16 * unit, 20 * unit
        self._margin = 3 * unit

    def scales(self, x: jax.Array, shape: Sequence[int]) -> jax.Array:
        """The scales of float32 `x`. A row spans the axes along which `shape` is shorter."""
        axes = tuple(axis for axis in range(x.ndim) if shape[axis] != x.shape[axis])
        # Floors are powers of two, so that a value keeps its place on the grid when they move.
        # The largest stays clear of infinity's level. Inf and NaN overflow here, and move no floor.
        even, odd = peak_exponents(_magnitude(x) + (_OCTAVE + (3 << self._shift)), axes)
        larger, smaller = jnp.maximum(even, odd), jnp.minimum(even, odd)
        upper = jnp.maximum(larger - (self._top >> 23), 0)
        all_zero = smaller <= 1
        lower = jnp.where(all_zero, 255, smaller + ((self._margin - self._middle) >> 23))
        return fenced_bits((upper << 8 | jnp.clip(lower, 0, upper)).astype(jnp.uint16))

    def encode(self, x: jax.Array, scales: jax.Array, bits: jax.Array) -> jax.Array:
        """The codes of float32 `x`. Uniform uint32 `bits` round it without bias."""
        upper, lower = _floors(scales)
        word = _magnitude(x)
        height = jnp.clip(word - upper, self._middle, self._top - (1 << self._shift))
        height = jnp.minimum(height, word - lower)
        exact = jnp.maximum(height >> 2, height - self._knee // 4 * 3)
        level = (exact + (~bits >> (32 - self._shift)).astype(jnp.int32)) >> self._shift
        if self._signed:
            sign = lax.bitcast_convert_type(x, jnp.int32) >> 31 & ~self._last
            return _narrowed(jnp.maximum(level, 0) | sign, self.dtype)
        return _narrowed(jnp.where(word == 0, 0, jnp.maximum(level, 1)), self.dtype)

    def decode(self, codes: jax.Array, scales: jax.Array) -> jax.Array:
        """The float32 values of `codes`."""
        upper, lower = _floors(scales)
        codes = codes.astype(jnp.int32)
        level = (codes << self._shift) & (self._last << self._shift)
        height = jnp.minimum(level << 2, level + self._knee // 4 * 3)
        # These test the level: a GPU would count the height anew for each, and store the result.
        # What fell between the halves has the middle level, the lower half's only if signed.
        is_low = level <= self._middle // 4 if self._signed else level < self._middle // 4
        word = jnp.where(level == 0, 0, height + jnp.where(is_low, lower, upper))
        word = jnp.where(level < self._last << self._shift, word, _INF)
        return lax.bitcast_convert_type(word | codes & _SIGN if self._signed else word, jnp.float32)


def scales_shape(shape: tuple[int, ...], by_row: bool) -> tuple[int, ...]:
    """`shape` with 1 for the axes that share a scale; `by_row` keeps a table's rows apart.

    Only whole axes share one: splitting an axis is a copy on TPU, and a gather on a mesh.
    """
    if by_row:
        candidates, enough = list(range(len(shape) - 1, 0, -1)), 16
    else:
        # The longest first. A TPU is slow to spread a scale along a last axis that isn't very long.
        appeal = [*shape[:-1], math.inf if shape[-1] >= 2048 else shape[-1] / 4]
        candidates, enough = sorted(range(len(shape)), key=lambda axis: -appeal[axis]), 64
    grid = list(shape)
    for axis in candidates:
        if math.prod(shape) < enough * math.prod(grid):
            grid[axis] = 1
    return tuple(grid)


def _magnitude(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32) & ~_SIGN


def _narrowed(codes: jax.Array, dtype: np.dtype) -> jax.Array:
    """`codes` as `dtype`, in the form in which each compiler writes them over the old ones.

    A TPU copies the old codes if any operation works on bytes. A CPU does if the last is a cast.
    """

    def on_cpu(codes: jax.Array) -> jax.Array:
        return jnp.where(codes == 0, 0, codes)

    return lax.platform_dependent(codes.astype(dtype), cpu=on_cpu, default=lambda codes: codes)


def _floors(scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    scales = scales.astype(jnp.int32)
    return scales >> 8 << 23, (scales & 255) << 23
