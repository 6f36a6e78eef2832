"""What only format 1 has: its 8-bit code, and packed buffers that don't say what they hold."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx.arrays.numerics import dtype_of, wide_dtype
from optx.base import masks, trees
from optx.migration import nested
from optx.storage.formats import Stored
from optx.wrappers.buffers import Entry

_LEAVES_A_BUFFER = 32


def decoded_bytes(stored: Stored) -> jax.Array:
    """A logarithmic code of each value's ratio to a power of two that its block shares."""
    codes, exponents = stored.values.astype(jnp.int32), stored.scales["blocks"].astype(jnp.int32)
    top = 127 if stored.values.dtype == jnp.int8 else 255
    depth = top - jnp.abs(codes)  # In sixteenths of an octave, and in quarters past the middle.
    depth = jnp.maximum(depth, 4 * depth - 3 * ((top + 1) // 2))
    ratio = jnp.sign(codes).astype(jnp.float32) * _from_bits((127 << 23) - (depth << 19))
    scales = jnp.repeat(_from_bits(exponents << 23), codes.shape[-1] // exponents.shape[-1], -1)
    return ratio * scales


def _from_bits(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def scales_at(scales: dict[str, Any], place: int, is_sure: bool, path: str, codes: Any) -> Any:
    """The scales of `codes`, which are kept under their leaf's `place` among the trained ones."""
    blocks: Any = scales.get(str(place))
    fits = np.ndim(blocks) == codes.ndim and not np.any(np.mod(codes.shape, np.shape(blocks)))
    if not (is_sure and fits):
        raise ValueError(
            f"The old state has 8-bit codes at {trees.show(path)}, but which scales are theirs is "
            "unclear, since format 1 keeps them by position. First migrate it with the params that "
            "it was saved with, and then migrate that state to the new ones."
        )
    return blocks


def is_bare_pack(node: Any, inner: Any) -> bool:
    """Whether a restored `count` and `inner` are format 1's pack under NNX, and not groups."""
    marks = {"leaf_counts", "micro_step", "skipped", "inner", "inner_state", "inner_opt_state"}
    keys = nested.fields(inner).keys()
    is_state = bool(keys & marks) or all(map(str.isdecimal, keys))
    return (
        isinstance(node, Mapping)
        and is_state
        and any("buffers/" in x for x in nested.arrays(inner))
    )


def group_members(name: str, names: Iterable[str], paths: list[str]) -> list[list[str]]:
    """The leaves that a group may have had. The state keeps its patterns, but not their order."""

    def matched(group: str) -> set[str]:
        try:
            flags = masks.matches("groups", [x for x in group.split(",") if x], paths)
        except ValueError:
            return set()
        return set(itertools.compress(paths, flags))

    own = set(paths) if name == "default" else matched(name)
    alone = own.difference(*(matched(other) for other in names if other not in (name, "default")))
    return [[path for path in paths if path in members] for members in (alone, own)]


def unpacked(
    shapes: Mapping[str, tuple[int, ...]],
    params: Mapping[str, Any],
    scopes: list[list[str]],
    packed_now: frozenset[str],
) -> tuple[list[Entry], dict[str, str]]:
    """Where each packed leaf lies, and each `whole/<index>`'s path, in arrays of these `shapes`.

    It tries each of `scopes` as the leaves that pack was given, until the shapes come out right.
    """
    held = sorted(shapes, key=lambda key: int(key.partition("/")[2]))
    buffers = [shapes[key] for key in held if key.startswith("buffers/")]
    whole = [key for key in held if key.startswith("whole/")]
    whole_shapes = [shapes[key] for key in whole]
    by_shape = {path for path, x in params.items() if np.shape(x) not in whole_shapes}
    for packed, scope in itertools.product((by_shape, packed_now), scopes):
        rest = [path for path in scope if path not in packed]
        if [np.shape(params[path]) for path in rest] != whole_shapes:
            continue
        for dtype in (dtype_of, lambda x: wide_dtype([x])):  # Inside kahan, pack saw float32.
            keys = {p: (dtype(params[p]).name, np.shape(params[p])) for p in scope if p in packed}
            entries = list(_entries(keys))
            ends = {entry.buffer: (entry.offset + math.prod(entry.shape),) for entry in entries}
            if list(ends.values()) == buffers:
                return entries, dict(zip(whole, rest, strict=True))
    raise ValueError(
        "The old state has buffers of pack in format 1, which don't record their leaves, and these "
        "params don't fill them. First migrate it to the recipe and the params that it was saved "
        "with, and then migrate that state to the new ones."
    )


def _entries(keys: Mapping[str, tuple[str, tuple[int, ...]]]) -> Iterator[Entry]:
    buffers = []
    for _, same_dtype in itertools.groupby(
        sorted(keys, key=keys.__getitem__), lambda p: keys[p][0]
    ):
        run = list(same_dtype)
        buffers += [run[i : i + _LEAVES_A_BUFFER] for i in range(0, len(run), _LEAVES_A_BUFFER)]
    for buffer, paths in enumerate(buffers):
        offset = 0
        for path in paths:
            yield Entry(buffer, offset, keys[path][1], path)
            offset += math.prod(keys[path][1])
