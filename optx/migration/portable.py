"""The form in which any state is described: slots by name and counts, for each leaf's path.

Nothing is decoded here. A slot only points at the arrays that hold it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from optx import rules
from optx.storage import formats
from optx.storage.formats import Stored

UNKNOWN = "unknown"
"""The meaning of a slot that was restored as plain data, which doesn't record one."""
INFINITY_NORM = rules.adamax().slots["nu"].meaning
ROTATED = rules.soap().slots["nu"].meaning
LARGEST_AXES = rules.adafactor().slots["v_row"].meaning
SUMS = "window"
"""The slot in which an accumulation window keeps its gradients."""


def decoded(stored: Stored) -> jax.Array:
    """A slot in today's formats, in at least float32."""
    wide = stored.values.dtype in (jnp.float64, jnp.complex64, jnp.complex128)
    dtype = stored.values.dtype if wide else np.dtype(np.float32)
    return formats.format_of(stored).decode(stored, dtype)


@dataclasses.dataclass(frozen=True)
class Held:
    """One slot of one leaf."""

    stored: Any
    shape: tuple[int, ...]
    meaning: str | None = UNKNOWN
    decode: Callable[[Any], jax.Array] = decoded
    nonnegative: bool = False
    """Whether its `Slot` says so. Optax and plain data don't."""
    offset: int | None = None
    """Where the leaf starts, if `stored` is a buffer of several."""

    def lazy(self) -> Partial:
        """A function that gives the slot in at least float32, as a tree of what it reads."""
        whole = Partial(self.decode, self.stored)
        return whole if self.offset is None else Partial(_Cut(self.shape), whole, self.offset)

    def mapped(self, fun: Callable[..., jax.Array], *more: Any, **changes: Any) -> "Held":
        """The slot `fun(this, *more)`."""
        lazy = Partial(fun, self.lazy(), *more)
        return dataclasses.replace(self, stored=lazy, decode=_called, offset=None, **changes)


def _called(lazy: Partial) -> jax.Array:
    return lazy()


@dataclasses.dataclass(frozen=True)
class _Cut:
    shape: tuple[int, ...]

    def __call__(self, buffer: Partial, offset: jax.Array) -> jax.Array:
        size = int(np.prod(self.shape))
        return jax.lax.dynamic_slice_in_dim(buffer(), offset, size).reshape(self.shape)


class Count(NamedTuple):
    """A leaf's own count: a counter, or one entry of a vector of them."""

    array: Any
    entry: int | None = None


@dataclasses.dataclass(eq=False)
class Part:
    """What one transformation keeps, without the states that it wraps."""

    kind: str
    place: tuple[str, ...] = ()
    """The groups that it is in."""
    windows: int = 0
    """How many accumulation windows it is in."""
    native: bool = True
    leaves: dict[str, dict[str, Held]] = dataclasses.field(default_factory=dict)
    counts: dict[str, Count] = dataclasses.field(default_factory=dict)
    steps: list[Any] = dataclasses.field(default_factory=list)
    """Its counters of steps, which schedules read."""
    others: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Its other arrays, by name."""


def host(array: Any) -> np.ndarray:
    """A small array as NumPy's, even if other processes hold copies or shards of it."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        everywhere = array.sharding.update(spec=jax.sharding.PartitionSpec())  # type: ignore[attr-defined]
        array = jax.device_put(array, everywhere).addressable_data(0)
    return np.asarray(array)
