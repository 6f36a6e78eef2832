"""Step a large leaf a few layers at a time, so that the temporaries don't grow with its depth.

Each *round* reads a window of the leaf's arrays, steps it, and writes it back in place, with the
update over the gradient. Slots in host memory visit the device only for their round.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optx.arrays import jax_names, rounding
from optx.arrays.sharding import placed_like, to_device
from optx.engine.step_leaf import Arrays, Stepped

ELEMENTS = 2**23
"""About how much a device steps at once. Products of this size already keep a GPU busy."""


class Window(NamedTuple):
    """How one axis of a leaf is walked.

    The axis is read as `runs` runs of `length`, and each round takes `width` from every run. An
    axis that is split among as many devices as divide `runs` therefore stays where it is.
    """

    axis: int
    runs: int
    length: int
    width: int

    @property
    def rounds(self) -> int:
        return math.ceil(self.length / self.width)


def windows(shape: Sequence[int], runs: Mapping[int, int], most: int) -> list[Window]:
    """Windows for the axes in `runs` that hold `most` of their indices together, if they can."""
    room, found = max(most // math.prod(runs.values()), 1), []
    for axis, count in runs.items():
        length = shape[axis] // count
        if length > room:
            found.append(Window(axis, count, length, math.ceil(length / math.ceil(length / room))))
        room = max(room // max(length, 1), 1)
    return found


def in_rounds(
    step: Callable[[Arrays], Stepped],
    leaf: Arrays,
    walk: list[Window],
    counts: Mapping[int, int],
    own_shapes: set[str],
) -> Stepped:
    """`step(leaf)`, window by window.

    The slots named in `own_shapes` are one number, or stacks with a row for each of `counts`.
    """
    shape = leaf.grad.shape

    def cutter(name: str | None, x: jax.Array) -> _Cutter:
        if name not in own_shapes:
            return _Cutter(x.shape, x.shape, [(w.axis, w) for w in walk if x.ndim])
        seen = (*counts.values(), *x.shape[1:]) if x.ndim else ()
        return _Cutter(x.shape, seen, [(list(counts).index(w.axis), w) for w in walk if x.ndim])

    whole = cutter(None, leaf.grad)
    cutters = {k: jax.tree.map(functools.partial(cutter, k), x) for k, x in leaf.stored.items()}

    def each(method: Callable[..., Any], *trees: Any) -> Any:
        return jax.tree.map(method, cutters, *trees)

    def one_round(number: jax.Array, carry: Stepped) -> Stepped:
        grad, stored = carry
        turns = jnp.unravel_index(number, [w.rounds for w in walk])
        at = dict(zip(walk, turns, strict=True))
        places = rounding.places(shape)
        for w in walk:
            along = _Cutter((shape[w.axis],), (shape[w.axis],), [(0, w)])
            places[w.axis] = along.read(along.open(places[w.axis]), at)
        part = leaf._replace(
            grad=whole.read(grad, at),
            param=None if leaf.param is None else whole.read(whole.open(leaf.param), at),
            stored=each(lambda c, x, old: c.read(x if c.cuts else old, at), stored, leaf.stored),
            places=places,
        )
        update, new = step(part)
        stored = each(lambda c, x, old, new: c.write(x, old, new, at), stored, part.stored, new)
        return whole.write(grad, part.grad, update, at), stored

    # If the gradient has to be kept, a GPU makes all leaves' plain copies at the very start.
    spent = jnp.where(lax.optimization_barrier(True), leaf.grad, 0)
    carry = whole.open(spent), each(_Cutter.open, leaf.stored)
    update, stored = lax.fori_loop(0, math.prod(w.rounds for w in walk), one_round, carry)
    return whole.close(update), each(_Cutter.close, stored)


class _Cutter:
    """Reads and writes the windows of one array of `shape`, whose axes are those of `seen`."""

    def __init__(
        self, shape: tuple[int, ...], seen: tuple[int, ...], cuts: list[tuple[int, Window]]
    ) -> None:
        self.shape, self.seen, self.cuts = shape, seen, dict(cuts)

    def open(self, x: jax.Array) -> jax.Array:
        """`x` with an axis for the runs before each one that is walked."""
        return x.reshape(self._by_axis(lambda w: (w.runs, w.length), lambda size: (size,)))

    def close(self, x: jax.Array) -> jax.Array:
        return x.reshape(self.shape)

    def read(self, x: jax.Array, at: Mapping[Window, jax.Array]) -> jax.Array:
        if not self.cuts:
            return to_device(x)
        part = lax.dynamic_slice(x, self._starts(at), self._sizes, allow_negative_indices=False)
        shape = self._by_axis(lambda w: (w.runs * w.width,), lambda size: (size,))
        if self.seen != self.shape:
            shape = [-1, *self.shape[1:]]
        return self._pinned(to_device(part)).reshape(shape)

    def write(
        self, x: jax.Array, old: jax.Array, new: jax.Array, at: Mapping[Window, jax.Array]
    ) -> jax.Array:
        if not self.cuts:
            return placed_like(new, x)
        old, new = old.reshape(self._sizes), new.astype(x.dtype).reshape(self._sizes)
        for extra, (axis, w) in enumerate(sorted(self.cuts.items()), 1):
            if w.length % w.width:  # The last window reaches back over some that are done.
                index = _start(w, at) + lax.broadcasted_iota(at[w].dtype, new.shape, axis + extra)
                new = jnp.where(index >= at[w] * w.width, new, old)
        starts = self._starts(at)
        return lax.dynamic_update_slice(
            x, placed_like(self._pinned(new), x), starts, allow_negative_indices=False
        )

    def _pinned(self, part: jax.Array) -> jax.Array:
        """A GPU would transpose the whole leaf to bring the axis that is walked to the front."""
        if set(self.cuts) == {0}:
            return part
        return lax.platform_dependent(
            part, cpu=lambda x: x, tpu=lambda x: x, default=jax_names.row_major
        )

    @property
    def _sizes(self) -> list[int]:
        return self._by_axis(lambda w: (w.runs, w.width), lambda size: (size,))

    def _starts(self, at: Mapping[Window, jax.Array]) -> list[jax.Array]:
        zero = jnp.zeros((), next(iter(at.values())).dtype)
        return self._by_axis(lambda w: (zero, _start(w, at)), lambda size: (zero,))

    def _by_axis(self, walked: Callable[[Window], Any], other: Callable[[int], Any]) -> list[Any]:
        sizes = enumerate(self.seen)
        parts = (walked(self.cuts[i]) if i in self.cuts else other(size) for i, size in sizes)
        return [x for part in parts for x in part]


def _start(w: Window, at: Mapping[Window, jax.Array]) -> jax.Array:
    return jnp.minimum(at[w] * w.width, w.length - w.width)
