"""The two maxima that set an 8-bit scale, in the form that each compiler takes in one pass.

The results are the same everywhere. In another's form, a compiler stores the whole input first.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from optx.arrays.sharding import is_local, partitioned, spec_of


def peak_exponents(words: jax.Array, axes: tuple[int, ...]) -> list[jax.Array]:
    """The largest exponents over `axes`, at the even and at the odd places along the longest.

    `words` are the int32 bits of float32 magnitudes. A negative one counts as zero.
    """
    along, local = max(axes, key=lambda axis: words.shape[axis]), is_local(words)

    def by_parity(x: jax.Array) -> list[jax.Array]:
        odd = lax.broadcasted_iota(jnp.int32, x.shape, along) & 1 == 1
        halves = jnp.where(odd, 0, x), jnp.where(odd, x, 0)
        return [half.max(axes, keepdims=True, initial=0) for half in halves]

    def directly(words: jax.Array) -> list[jax.Array]:
        return [peak >> 23 for peak in by_parity(words)]

    def on_gpu(words: jax.Array) -> list[jax.Array]:
        # Many lanes of about 64 elements keep a GPU busy. On a mesh they must divide the shards.
        most = max(words.shape[along] // 64, 2)
        lanes = 2 ** (most.bit_length() - 1) if local else max(math.gcd(most, 2**30), 2)
        return directly(_by_lane(words, along, lanes))

    def on_cpu(words: jax.Array) -> list[jax.Array]:
        return [peak.astype(jnp.int32) for peak in by_parity(_folded(words, along))]

    def peaks(words: jax.Array) -> list[jax.Array]:
        cpu = on_cpu if local else directly
        return lax.platform_dependent(words, cpu=cpu, tpu=directly, default=on_gpu)

    spec = jax.P(*(None if axis in axes else name for axis, name in enumerate(spec_of(words))))
    return partitioned(peaks, words, spec=[spec, spec])


def _by_lane(x: jax.Array, axis: int, lanes: int) -> jax.Array:
    """For each remainder by `lanes`, the maximum of the places along `axis` that have it."""
    size = x.shape[axis]
    x = jnp.pad(x, [(0, -size % lanes if other == axis else 0) for other in range(x.ndim)])
    runs = x.reshape(*x.shape[:axis], x.shape[axis] // lanes, lanes, *x.shape[axis + 1 :])
    return runs.max(axis, initial=0)


def _folded(words: jax.Array, axis: int) -> jax.Array:
    """A few exponents, with the same maxima at even and at odd places as `words`.

    A CPU fuses an elementwise maximum but not a reduction, and reduces only bytes quickly.
    """

    def exponents(words: jax.Array) -> jax.Array:
        return (jnp.maximum(words, 0) >> 23).astype(jnp.uint8)

    size, parts, lanes = words.shape[axis], 8, 32 if axis == words.ndim - 1 else 2
    even, length = size - size % 2, lanes * math.ceil(size / (parts * lanes))
    if length > even:
        return exponents(words)
    # The last parts may overlap, which changes no maximum.
    starts = sorted({min(part * length, even - length) for part in range(parts)})
    slices = (lax.slice_in_dim(words, start, start + length, axis=axis) for start in starts)
    folded = _by_lane(exponents(functools.reduce(jnp.maximum, slices)), axis, lanes)
    odd_one = lax.slice_in_dim(words, even, size, axis=axis)
    return jnp.concatenate([folded, exponents(odd_one)], axis)
