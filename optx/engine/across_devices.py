"""Give each device of a mesh whole matrices of its own to work on."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from optx.arrays import jax_names
from optx.arrays.sharding import partitioned


def mesh_of(tree: Any) -> Any:
    """The mesh of several devices that `tree` is on; None if none, or inside a `shard_map`."""
    meshes = (jax_names.typed_sharding(x).mesh for x in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if mesh.size > 1 and not mesh.manual_axes), None)


def resting_spec(shape: Sequence[int], mesh: Any) -> tuple[Any, ...]:
    """How a stack of slots is kept: by whole matrices if they go round, or else by their rows."""
    axis = next((i for i, size in enumerate(shape) if size and size % mesh.size == 0), None)
    return tuple(mesh.axis_names if i == axis else None for i in range(len(shape)))


@functools.partial(jax.jit, static_argnums=0, keep_unused=True)
def made_at_rest(make: Callable[[jax.Array], jax.Array], param: jax.Array) -> jax.Array:
    """The stack of slots `make(param)`, of which no device of the mesh ever holds all."""
    mesh = mesh_of(param)
    spec = resting_spec(jax.eval_shape(lambda p: partitioned(make, p), param).shape, mesh)
    explicit = tuple((mesh.explicit_axes or None) if axes else None for axes in spec)
    return partitioned(lambda p: _constrained(make(p), mesh_of(p), spec), param, spec=explicit)


@dataclasses.dataclass(frozen=True)
class Dealer:
    """Deals the matrices of several leaves to the devices of an automatic mesh, and collects them.

    The batch is a grid with an axis for each axis of the mesh. XLA moves one mesh axis at a time
    with an all-to-all, from any sharding, but asked to move several it may gather everything.

    Attributes:
        mesh: The mesh, or None for one device.
        leaves: The number of leaves.
        count: The number of matrices in each.
        settled: The mesh axes that already divide each leaf's matrices among them.
    """

    mesh: Any
    leaves: int
    count: int
    settled: tuple[str, ...] = ()

    def deal(self, *stacks: jax.Array) -> jax.Array:
        """The grid for one stack of each leaf."""
        joined = jnp.stack(stacks, axis=1)
        each, done = joined.shape[2:], len(self.settled)
        grid = joined.reshape(*self._sizes[:done], self._real, *each)
        if missing := math.prod(self._grid[done:]) - self._real:
            grid = jnp.pad(grid, [(0, 0)] * done + [(0, missing)] + [(0, 0)] * len(each))
        grid = grid.reshape(*self._grid, *each)
        for spec in self._stages:
            grid = _constrained(grid, self.mesh, spec)
        return grid

    def map(self, fun: Callable[[Any, Any], Any], shared: Any, grids: Any) -> Any:
        """`fun(shared, batch)` on each device, for its batch of the `grids`."""
        if self.mesh is None:
            return fun(shared, grids)
        ones = (1,) * len(self._axes)

        def on_device(shared: Any, grids: Any) -> Any:
            batch = jax.tree.map(lambda x: x.reshape(x.shape[len(ones) :]), grids)
            return jax.tree.map(lambda x: x.reshape(ones + x.shape), fun(shared, batch))

        own = PartitionSpec(*self._axes)
        return jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(PartitionSpec(), own),
            out_specs=own,
            check_vma=False,
        )(shared, grids)

    def collect(self, grid: jax.Array) -> list[jax.Array]:
        """Each leaf's stack from a grid."""
        for spec in reversed(self._stages):
            grid = _constrained(grid, self.mesh, spec)
        each, done = grid.shape[len(self._grid) :], len(self.settled)
        padded = grid.reshape(*self._sizes[:done], math.prod(self._grid[done:]), *each)
        real = jax.lax.slice_in_dim(padded, 0, self._real, axis=done)
        return list(jnp.unstack(real.reshape(self.count, self.leaves, *each), axis=1))

    def for_slots(self) -> "Dealer":
        """The dealer for slots that are kept as `resting_spec` says."""
        by_matrices = self.mesh is not None and self.count % self.mesh.size == 0
        return dataclasses.replace(self, settled=self._axes) if by_matrices else self

    def rested(self, stack: jax.Array) -> jax.Array:
        """A collected stack of such slots, where it is kept."""
        if self.mesh is None:
            return stack
        return _constrained(stack, self.mesh, resting_spec(stack.shape, self.mesh))

    @property
    def _axes(self) -> tuple[str, ...]:
        if self.mesh is None:
            return ()
        wide = (axis for axis, size in self.mesh.shape.items() if size > 1)
        return self.settled + tuple(axis for axis in wide if axis not in self.settled)

    @property
    def _sizes(self) -> list[int]:
        return [self.mesh.shape[axis] for axis in self._axes]

    @property
    def _grid(self) -> tuple[int, ...]:
        return *self._sizes, math.ceil(self.leaves * self.count / math.prod(self._sizes))

    @property
    def _real(self) -> int:
        """The number of matrices, without padding, that share one index on the settled axes."""
        return self.leaves * self.count // math.prod(self._sizes[: len(self.settled)])

    @property
    def _stages(self) -> list[tuple[str | None, ...]]:
        """The grid's shardings on the way in, where the last axis of the mesh moves first.

        The first of them also keeps the devices' shares from propagating back to the parameters.
        """
        axes, done = self._axes, len(self.settled)
        waiting = range(len(axes) - done, 0, -1)
        return [(*self.settled, *[None] * n, *axes[done + n :], None) for n in waiting]


def _constrained(x: jax.Array, mesh: Any, leading: Sequence[Any]) -> jax.Array:
    """`x` with its first axes split as `leading` says, and the others as XLA sees fit."""
    spec = PartitionSpec(*leading, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - len(leading)))
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
