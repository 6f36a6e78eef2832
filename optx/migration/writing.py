"""Replace the arrays of a fresh state one at a time, each on the devices where `init` put it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.tree_util import Partial

from optx.migration import nested
from optx.migration.portable import Held, decoded, host
from optx.storage import formats
from optx.storage.formats import Stored

# Optax's slots that a rule divides by, and the slots whose start needs no correction.
_OPTAX_DIVISORS = {"nu", "v", "v_row", "v_col"}
_SOUND_AT_THE_START = {"sum_of_squares", "row_squares", "e_g", "e_x", "nu_max"}


@dataclasses.dataclass(eq=False)
class Cell:
    """Stands in for one array of the new state, so that reading the state tells where to write."""

    array: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.array)

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    def set(self, value: Any) -> None:
        """Hold a copy of `value`, with the old dtype and placement."""
        like = self.array
        if not isinstance(value, jax.Array):
            value = np.asarray(value).astype(like.dtype)
        elif value.dtype != like.dtype:
            value = value.astype(like.dtype)
        if _is_placed(like):
            self.array = jax.device_put(value, like.sharding, may_alias=False)
        elif _is_placed(value):  # It must stay free to follow its parameter to any device.
            self.array = jnp.array(host(value))
        else:
            self.array = jnp.array(value)


def _is_placed(array: Any) -> bool:
    return isinstance(array, jax.Array) and array.committed


def in_cells(state: Any) -> Any:
    """`state` with a `Cell` for each array."""
    return jax.tree.map(lambda x: Cell(jnp.asarray(x)) if nested.is_array(x) else x, state)


def contents(cells: Any) -> Any:
    """The inverse of `in_cells`."""
    return jax.tree.map(lambda x: x.array if isinstance(x, Cell) else x, cells)


class Move(NamedTuple):
    """An old slot, and the new one that takes it."""

    name: str
    old: Held
    new: Held

    @property
    def is_divisor(self) -> bool:
        """Whether new rows start at the largest value of the old ones.

        A zero, under a bias correction that has long since run out, would make outsized steps.
        """
        declared = self.new.nonnegative and self.name not in _SOUND_AT_THE_START
        return declared or self.name in _OPTAX_DIVISORS


def write(moves: list[Move]) -> None:
    """Make the moves. Only one leaf or packed buffer is decoded at a time."""
    by_array: dict[Cell, list[Move]] = {}
    for move in moves:
        by_array.setdefault(move.new.stored.values, []).append(move)
    for own in by_array.values():
        old, cells = own[0].old, own[0].new.stored
        whole = old.offset is None and own[0].new.offset is None
        if whole and old.decode is decoded and _layout(old.stored) == _layout(cells):
            stored = old.stored
        else:
            places = tuple(_Place(x.new.offset, x.new.shape, x.is_divisor) for x in own)
            job = Partial(_Filler(places), contents(cells), [x.old.lazy() for x in own])
            stored = computed(job, cells.values.array, placed_like=contents(cells))
        jax.tree.map(Cell.set, cells, stored)
        jax.block_until_ready(contents(cells))  # Or the inputs of many leaves would queue up.


def _layout(stored: Stored) -> Any:
    return [(k, x.shape, x.dtype) for k, x in sorted({"": stored.values, **stored.scales}.items())]


class _Place(NamedTuple):
    offset: int | None
    shape: tuple[int, ...]
    is_divisor: bool


@dataclasses.dataclass(frozen=True)
class _Filler:
    places: tuple[_Place, ...]

    def __call__(self, fresh: Stored, olds: list[Callable[[], jax.Array]]) -> Stored:
        x = decoded(fresh)
        for (offset, shape, is_divisor), old in zip(self.places, olds, strict=True):
            span = ... if offset is None else slice(offset, offset + math.prod(shape))
            values = old() if jnp.iscomplexobj(x) else old().real
            slot = _grown(values.astype(x.dtype), x[span].reshape(shape), is_divisor)
            x = slot if offset is None else x.at[span].set(slot.ravel())
        return formats.format_of(fresh).encode(x, fresh, formats.to_nearest)


def _grown(old: jax.Array, fresh: jax.Array, is_divisor: bool) -> jax.Array:
    if old.size == fresh.size:
        return old.reshape(fresh.shape)
    axis = int(np.argmax(np.not_equal(old.shape, fresh.shape)))
    added = jax.lax.slice_in_dim(fresh, old.shape[axis], None, axis=axis)
    if is_divisor and old.size:
        top = old.max(axis, keepdims=True)
        added = jnp.broadcast_to(jnp.where(top == 0, top.max(), top), added.shape)
    return jnp.concatenate([old, added], axis)


def computed(job: Partial, like: Any, placed_like: Any = None) -> Any:
    """`job()` on the devices of the array `like`, with its inputs split as that is."""
    if not _is_placed(like):
        return _run(jax.tree.map(lambda x: host(x) if _is_placed(x) else x, job))
    if not isinstance(like.sharding, NamedSharding):
        return _run(jax.device_put(job, next(iter(like.devices()))))
    # Automatic axes, since an explicit one refuses to slice or join along itself.
    given = like.sharding.mesh
    mesh = Mesh(given.devices, given.axis_names, (AxisType.Auto,) * len(given.axis_names))

    def split(x: Any) -> jax.Array:
        spec = like.sharding.spec if np.ndim(x) == like.ndim else ()
        parts = (math.prod(mesh.shape[name] for name in jax.tree.leaves(axes)) for axes in spec)
        fits = (
            a if n % k == 0 else None for a, n, k in zip(spec, np.shape(x), parts, strict=False)
        )
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*fits)))

    job = jax.tree.map(split, job)
    placed = jax.tree.map(lambda x: NamedSharding(mesh, x.sharding.spec), placed_like)
    with jax.set_mesh(mesh):
        return jax.jit(_call, out_shardings=placed)(job)


def _call(job: Partial) -> Any:
    return job()


_run = jax.jit(_call)
