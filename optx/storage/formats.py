"""How a slot is held between steps. Rules never see a format; the engine reads through it.

A format whose integers stand for other numbers keeps a side array that is named after it. Orbax
casts what it restores to the template's dtype, but it refuses a tree that has other keys.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx.arrays.numerics import is_inexact
from optx.arrays.rounding import round_to
from optx.arrays.sharding import partitioned, sharded_like, spec_of
from optx.storage.int8 import LogCode, scales_shape

BFLOAT16_BITS = np.dtype(np.uint16)
"""As a slot's fixed dtype: `BFloat16Bits` with no side array, since it can have no other format."""


class Stored(NamedTuple):
    """One slot of one leaf: values in the leaf's shape and, in some formats, arrays beside them."""

    values: jax.Array
    scales: dict[str, jax.Array]


Bits: TypeAlias = Callable[[], jax.Array]
Keep: TypeAlias = jax.Array | None


class Format(Protocol):
    """A way to store a slot.

    `like` gives the layout: the slot as it was, or its shapes. `bits` draws the uniform uint32
    values that decide the rounding. Where `keep` is false, `x` is what `like` holds, and the
    result must be `like` bit for bit.
    """

    def encode(self, x: jax.Array, like: Stored, bits: Bits, keep: Keep = None) -> Stored: ...

    def decode(self, stored: Stored, dtype: np.dtype) -> jax.Array: ...


def to_nearest() -> jax.Array:
    """The `bits` with which every format rounds to the nearer neighbour."""
    return jnp.uint32(2**31)


class Plain:
    """An ordinary array, rounded to nearest."""

    def encode(self, x: jax.Array, like: Stored, bits: Bits, keep: Keep = None) -> Stored:
        return Stored(x.astype(like.values.dtype), {})

    def decode(self, stored: Stored, dtype: np.dtype) -> jax.Array:
        return stored.values.astype(dtype)


class StochasticBFloat16(Plain):
    """bfloat16, rounded stochastically: to nearest, a value times 0.999 would never move."""

    def encode(self, x: jax.Array, like: Stored, bits: Bits, keep: Keep = None) -> Stored:
        rounded = round_to(x.astype(jnp.float32), jnp.bfloat16, bits())
        return Stored(rounded.astype(jnp.bfloat16), {})


class BFloat16Bits:
    """The same values held as uint16, for slots that are written a few rows at a time.

    To scatter into bfloat16, JAX 0.10's CPU back end converts the whole table and back. The side
    array is a scalar that only names the format.
    """

    def encode(self, x: jax.Array, like: Stored, bits: Bits, keep: Keep = None) -> Stored:
        x = lax.stop_gradient(x).astype(jnp.float32)
        words = lax.bitcast_convert_type(round_to(x, jnp.bfloat16, bits()), jnp.uint32) >> 16
        marks = {
            name: mark if isinstance(mark, jax.Array) else jnp.zeros((), mark.dtype)
            for name, mark in like.scales.items()
        }
        return Stored(jnp.where(jnp.isnan(x), 0x7FC0, words.astype(BFLOAT16_BITS)), marks)

    def decode(self, stored: Stored, dtype: np.dtype) -> jax.Array:
        words = stored.values.astype(jnp.uint32) << 16
        return lax.bitcast_convert_type(words, jnp.float32).astype(dtype)


class Coded:
    """Logarithmic codes of the dtype `name`, which is also what their scales are called."""

    def __init__(self, name: str) -> None:
        self._name, self._code = name, LogCode(name)

    def encode(self, x: jax.Array, like: Stored, bits: Bits, keep: Keep = None) -> Stored:
        x = lax.stop_gradient(x).astype(jnp.float32)
        old = like.scales[self._name]
        scales = self._code.scales(x, old.shape)
        if keep is not None:
            scales = jnp.where(keep, scales, sharded_like(old, scales))
        codes = self._code.encode(x, scales, bits())
        # `shard_state` may split the scales along another axis than their codes.
        placed = sharded_like(scales, old) if isinstance(old, jax.Array) else scales
        return Stored(codes, {self._name: placed})

    def decode(self, stored: Stored, dtype: np.dtype) -> jax.Array:
        codes = stored.values
        scales = partitioned(
            lambda scales: jnp.broadcast_to(scales, codes.shape),
            stored.scales[self._name],
            spec=spec_of(codes),
        )
        return self._code.decode(codes, scales).astype(dtype)


_NAMED: dict[tuple[str, ...], Format] = {
    ("bfloat16",): BFloat16Bits(),
    **{(name,): Coded(name) for name in ("int8", "uint8", "int16", "uint16")},
}


def format_of(stored: Stored, stochastic: bool = True) -> Format:
    """The format that holds `stored`, which the names of its side arrays tell."""
    names, dtype = tuple(stored.scales), stored.values.dtype
    if names in _NAMED:
        return _NAMED[names]
    if not names and dtype == BFLOAT16_BITS:
        return BFloat16Bits()
    if not names and is_inexact(stored.values):
        return StochasticBFloat16() if stochastic and dtype == jnp.bfloat16 else Plain()
    raise ValueError(
        f"A slot of {dtype} with the side arrays {list(names)} is in no format of this release; "
        "convert the saved state with optx.migrate(state, tx, params)."
    )


def layout(
    shape: tuple[int, ...], dtype: Any, *, signed: bool, by_row: bool, precise: bool = False
) -> Stored:
    """The shapes and dtypes that hold a slot of `shape` as `dtype`.

    `by_row` keeps rows apart, and `precise` gives 8-bit codes a second byte.
    """
    abstract: Any = jax.ShapeDtypeStruct
    if dtype == jnp.int8 and math.prod(shape) < 4096:  # Biases and norms: little to save.
        dtype = jnp.float32
    if dtype == jnp.int8 and by_row and math.prod(shape[1:]) <= 2:  # A scale would double a row.
        dtype = jnp.bfloat16
    if dtype == jnp.int8:
        name = ("int" if signed else "uint") + ("16" if precise else "8")
        scales = abstract(scales_shape(shape, by_row), jnp.uint16)
        return Stored(abstract(shape, np.dtype(name)), {name: scales})
    if dtype == jnp.bfloat16 and by_row:
        return Stored(abstract(shape, BFLOAT16_BITS), {"bfloat16": abstract((), jnp.uint8)})
    return Stored(abstract(shape, dtype), {})
