"""How a leaf is cut into what a rule of each scope sees."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol

import jax


class View(Protocol):
    """A leaf as a stack of arrays, each of which is one `g` for the rule."""

    @property
    def stack_axes(self) -> tuple[int, ...]: ...

    def shape(self, leaf_shape: Sequence[int]) -> tuple[int, ...]: ...

    def split(self, x: jax.Array) -> jax.Array: ...

    def join(self, stack: jax.Array, shape: Sequence[int]) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class Layers:
    """Each index of the first axis."""

    stack_axes = (0,)

    def shape(self, leaf_shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(leaf_shape)

    def split(self, x: jax.Array) -> jax.Array:
        return x

    def join(self, stack: jax.Array, shape: Sequence[int]) -> jax.Array:
        return stack


def as_rows(shape: Sequence[int]) -> tuple[int, int]:
    """The matrix that a row rule sees in a leaf of `shape`."""
    return (shape[0] if shape else 1), math.prod(shape[1:])
