"""How a slot is held between steps. Rules never see a format; the engine reads through it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx.base.noise import round_to
from optx.base.placement import is_local, partitioned, spec_of


class Stored(NamedTuple):
    """One slot of one leaf: values in the leaf's shape and, in some formats, arrays beside them."""

    values: jax.Array
    scales: dict[str, jax.Array]


class Format(Protocol):
    """A way to store a slot. `like` gives the layout: the slot as it was, or its shapes."""

    def encode(self, x: jax.Array, like: Stored, bits: Callable[[], jax.Array]) -> Stored: ...

    def decode(self, stored: Stored, dtype: np.dtype) -> jax.Array: ...


class Plain:
    """An ordinary array, rounded to nearest."""

    def encode(self, x: jax.Array, like: Stored, bits: Callable[[], jax.Array]) -> Stored:
        return Stored(x.astype(like.values.dtype), {})

    def decode(self, stored: Stored, dtype: np.dtype) -> jax.Array:
        return stored.values.astype(dtype)


class StochasticBFloat16(Plain):
    """bfloat16, rounded stochastically: to nearest, a value times 0.999 would never move."""

    def encode(self, x: jax.Array, like: Stored, bits: Callable[[], jax.Array]) -> Stored:
        return Stored(
            round_to(x.astype(jnp.float32), jnp.bfloat16, bits()).astype(jnp.bfloat16), {}
        )


class BFloat16Bits:
    """The same values held as uint16, for slots that are written a few rows at a time.

    To scatter into bfloat16, JAX 0.10's CPU back end converts the whole table and back.
    """

    def encode(self, x: jax.Array, like: Stored, bits: Callable[[], jax.Array]) -> Stored:
        x = lax.stop_gradient(x).astype(jnp.float32)
        words = lax.bitcast_convert_type(round_to(x, jnp.bfloat16, bits()), jnp.uint32) >> 16
        return Stored(jnp.where(jnp.isnan(x), 0x7FC0, words.astype(jnp.uint16)), {})

    def decode(self, stored: Stored, dtype: np.dtype) -> jax.Array:
        words = stored.values.astype(jnp.uint32) << 16
        return lax.bitcast_convert_type(words, jnp.float32).astype(dtype)


_ONE = 0x3F800000  # The bits of float32 1.0.
_STEP = 19  # Keeping four mantissa bits gives 16 codes an octave.


@dataclasses.dataclass(frozen=True)
class BlockInt8:
    """A byte an element: a logarithmic code of its ratio to its block's scale.

    The bits of a float32 are a piecewise-linear logarithm, so coding takes only integer steps.
    Half of the codes lie 16 to an octave below the scale and the rest 4 to an octave, which spans
    2**-20 with a sign and 2**-40, the square of that, without. Rounding is stochastic. Below the
    range a signed value becomes zero and a nonnegative one the smallest code, so a ratio like
    Adam's m/√v can only shrink there.
    """

    signed: bool

    @property
    def _top(self) -> int:
        return 127 if self.signed else 255

    @property
    def _knee(self) -> int:
        return (self._top + 1) // 2 << _STEP

    def encode(self, x: jax.Array, like: Stored, bits: Callable[[], jax.Array]) -> Stored:
        x = lax.stop_gradient(x).astype(jnp.float32)
        layout = like.scales["blocks"]
        scales = _block_scales(jnp.abs(x), layout)
        top = _spread(scales.astype(jnp.int32) << 23, x)
        depth = jnp.maximum(top - lax.bitcast_convert_type(jnp.abs(x), jnp.int32), 0)
        depth = jnp.minimum(depth, (depth + 3 * self._knee) >> 2)
        level = self._top - ((depth + (bits() >> (32 - _STEP)).astype(jnp.int32)) >> _STEP)
        # End on an 8-bit select: XLA would redo a final cast from the old codes, and copy them.
        if self.signed:
            codes = jnp.maximum(level, 0).astype(jnp.int8)
            return Stored(jnp.where(x < 0, -codes, codes), {"blocks": scales})
        return Stored(
            jnp.where(x == 0, 0, jnp.maximum(level, 1).astype(jnp.uint8)), {"blocks": scales}
        )

    def decode(self, stored: Stored, dtype: np.dtype) -> jax.Array:
        codes = stored.values.astype(jnp.int32)
        scales = stored.scales["blocks"]
        depth = (self._top - jnp.abs(codes)) << _STEP
        depth = jnp.maximum(depth, 4 * depth - 3 * self._knee)
        ratio = jnp.where(codes == 0, 0, lax.bitcast_convert_type(_ONE - depth, jnp.float32))
        ratio = jnp.where(codes < 0, -ratio, ratio) if self.signed else ratio
        return (ratio * _spread(_power(scales), ratio)).astype(dtype)


def _block_scales(magnitudes: jax.Array, like: Any) -> jax.Array:
    """The float32 exponent of the power of two at or above each block's maximum.

    The maximum itself would move the grid of codes a little on every step, and all the values
    would drift as they were rounded again.
    """
    shape, fold = magnitudes.shape, is_local(magnitudes)
    whole_axes = tuple(axis for axis in range(len(shape) - 1) if like.shape[axis] != shape[axis])

    def maxima(x: jax.Array) -> jax.Array:
        # Nonnegative floats order as their bits do, with NaN on top.
        blocks = lax.bitcast_convert_type(x, jnp.int32).reshape(*shape[:-1], like.shape[-1], -1)
        if fold:  # XLA's CPU reduce writes its whole input to memory; an elementwise max doesn't.
            parts = jnp.split(blocks, math.gcd(blocks.shape[-1], 8), axis=-1)
            blocks = functools.reduce(jnp.maximum, parts)
        top = blocks.max(-1).max(whole_axes, keepdims=True)
        # 254 is the largest finite exponent, and 255 stands for Inf and NaN.
        exponent = jnp.minimum((top >> 23) + ((top & 0x7FFFFF) != 0).astype(jnp.int32), 254)
        return jnp.where(top >= 0x7F800000, 255, exponent.astype(jnp.uint8))

    spec = (
        axis if like.shape[i] == shape[i] else None for i, axis in enumerate(spec_of(magnitudes))
    )
    return partitioned(maxima, magnitudes, spec=tuple(spec))


def _power(exponents: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(exponents.astype(jnp.int32) << 23, jnp.float32)


def _spread(scales: jax.Array, like: jax.Array) -> jax.Array:
    """Each block's scale at each of its elements."""
    shape = like.shape
    blocks = (*shape[:-1], scales.shape[-1], shape[-1] // scales.shape[-1])
    return partitioned(
        lambda scales: jnp.broadcast_to(scales[..., None], blocks).reshape(shape),
        scales,
        spec=spec_of(like),
    )


def format_of(stored: Stored, stochastic: bool = True) -> Format:
    """The format that holds `stored`, which its dtype tells."""
    if stored.scales:
        return BlockInt8(signed=stored.values.dtype == jnp.int8)
    if stored.values.dtype == jnp.uint16:
        return BFloat16Bits()
    return StochasticBFloat16() if stochastic and stored.values.dtype == jnp.bfloat16 else Plain()


def layout(shape: tuple[int, ...], dtype: Any, *, signed: bool, by_row: bool) -> Stored:
    """The shapes and dtypes that hold a slot of `shape` as `dtype`; `by_row` keeps rows apart."""
    abstract: Any = jax.ShapeDtypeStruct
    if dtype == jnp.int8 and math.prod(shape) < 4096:  # Biases and norms: little to save.
        dtype = jnp.float32
    if dtype == jnp.int8 and by_row and math.prod(shape[1:]) == 1:  # A scale would double a row.
        dtype = jnp.bfloat16
    if dtype != jnp.int8:
        return Stored(
            abstract(shape, jnp.uint16 if by_row and dtype == jnp.bfloat16 else dtype), {}
        )
    codes = abstract(shape, jnp.int8 if signed else jnp.uint8)
    return Stored(codes, {"blocks": abstract(_block_grid(shape, by_row), jnp.uint8)})


def _block_grid(shape: tuple[int, ...], by_row: bool) -> tuple[int, ...]:
    """How many blocks lie along each axis."""
    # A power of two of equal blocks needs no padding, and lines up with the usual shard counts.
    blocks = 1
    while shape[-1] % (2 * blocks) == 0 and shape[-1] // (2 * blocks) >= 256:
        blocks *= 2
    grid = [*shape[:-1], blocks]
    for axis in range(len(shape) - 2, 0, -1):  # A short last axis takes in the ones before it.
        if math.prod(shape[axis + 1 :]) < 128:
            grid[axis] = 1
    if len(shape) > 1 and math.prod(shape[1:]) < 24 and not by_row:
        return (1, *shape[1:])  # Rows too short to pay for a scale each: one a column.
    return tuple(grid)
