"""How to get the matrices out of a leaf, and back into it."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

IN, OUT, STACK = "in", "out", "stack"


@dataclasses.dataclass(frozen=True)
class View:
    """A leaf as a stack of matrices, whose rows are the inputs or outputs, whichever come first.

    Attributes:
        axes: What each axis of the leaf counts: "in", "out" or "stack".
        parts: The number of matrices that lie side by side along the outputs.
    """

    axes: tuple[str, ...]
    parts: int = 1

    @property
    def stack_axes(self) -> tuple[int, ...]:
        """The axes of the leaf that count matrices."""
        return tuple(i for i, axis in enumerate(self.axes) if axis == STACK)

    def shape(self, leaf_shape: Sequence[int]) -> tuple[int, int, int]:
        """The number of matrices, and the rows and columns of each."""
        sizes, groups = self._grouped(leaf_shape)
        count, rows, columns = (math.prod(sizes[axis] for axis in group) for group in groups)
        return count, rows, columns

    def split(self, x: jax.Array) -> jax.Array:
        """The matrices of `x`, as one array of rank 3."""
        sizes, groups = self._grouped(x.shape)
        order = [axis for group in groups for axis in group]
        return x.reshape(sizes).transpose(order).reshape(self.shape(x.shape))

    def join(self, stack: jax.Array, shape: Sequence[int]) -> jax.Array:
        """The leaf of `shape` whose matrices are `stack`."""
        sizes, groups = self._grouped(shape)
        order = [axis for group in groups for axis in group]
        moved = stack.reshape([sizes[axis] for axis in order])
        return moved.transpose(np.argsort(order).tolist()).reshape(shape)

    def _grouped(self, shape: Sequence[int]) -> tuple[list[int], list[list[int]]]:
        """The shape with an axis for the parts, and its axes of matrices, rows and columns."""
        sizes, axes = list(shape), list(self.axes)
        if self.parts > 1:
            first = axes.index(OUT)
            sizes[first : first + 1] = self.parts, sizes[first] // self.parts
            axes.insert(first, STACK)
        outputs_first = IN in axes and axes.index(OUT) < axes.index(IN)
        roles = (STACK, OUT, IN) if outputs_first else (STACK, IN, OUT)
        return sizes, [[i for i, axis in enumerate(axes) if axis == role] for role in roles]
