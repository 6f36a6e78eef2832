"""Follow the eigenvectors of a matrix's row and column statistics, and rotate by them.

A side with no basis has None for it, and is left as it is.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from optx.arrays.numerics import safe_divide
from optx.engine import Slot

Sides: TypeAlias = tuple[Array | None, Array | None]
"""A square matrix for the rows, and one for the columns."""


@dataclasses.dataclass(frozen=True)
class _Side:
    """The rows (axis 0) or columns (1), which have a basis unless there are over `longest`."""

    axis: int
    longest: int

    def __call__(self, *shape: int) -> tuple[int, int] | None:
        size = shape[self.axis]
        return (size, size) if 1 < size <= self.longest and 0 not in shape else None


@dataclasses.dataclass(frozen=True)
class _Identity:
    axis: int

    def __call__(self, matrix: Array) -> Array:
        return jnp.eye(matrix.shape[self.axis], dtype=matrix.dtype)


def side_slots(longest: int) -> dict[str, Slot]:
    """The slots for both sides' factors and bases."""
    return {
        "left": Slot(shape=_Side(0, longest), joins=True),
        "right": Slot(shape=_Side(1, longest), joins=True),
        "left_basis": Slot(_Identity(0), shape=_Side(0, longest), joins=True),
        "right_basis": Slot(_Identity(1), shape=_Side(1, longest), joins=True),
    }


def rotate(x: Array, bases: Sides) -> Array:
    """Lᵀ x R, for the bases L and R."""
    left, right = bases
    x = x if left is None else left.conj().T @ x
    return x if right is None else x @ right


def unrotate(x: Array, bases: Sides) -> Array:
    """L x Rᵀ, for the bases L and R."""
    left, right = bases
    x = x if left is None else left @ x
    return x if right is None else x @ right.conj().T


def eigenvectors(factor: Array, basis: Array) -> Array:
    """The eigenvectors of `factor`, the largest eigenvalue's first, or `basis` if `eigh` fails."""
    fresh = _unbatched_on_cpu(lambda x: jnp.linalg.eigh(x)[1], _constant_unit(factor))[:, ::-1]
    return jnp.where(jnp.isfinite(fresh).all(), fresh, basis)


def refined(factor: Array, basis: Array) -> tuple[Array, Array]:
    """`basis` after one step of orthogonal iteration, and the new order of its columns.

    If the QR decomposition fails, both stay as they were.
    """
    basis = jax.lax.stop_gradient(basis)
    image = _constant_unit(factor) @ basis
    order = jnp.argsort((basis.conj() * image).real.sum(0), descending=True)
    fresh = _unbatched_on_cpu(lambda x: jnp.linalg.qr(x)[0], image[:, order])
    worked, in_place = jnp.isfinite(fresh).all(), jnp.arange(len(order), dtype=order.dtype)
    return jnp.where(worked, fresh, basis), jnp.where(worked, order, in_place)


def _unbatched_on_cpu(decompose: Callable[[Array], Array], x: Array) -> Array:
    # Under a user's own vmap, as in a sweep, jaxlib's batched LAPACK calls could deadlock.
    in_turn = jax.custom_batching.sequential_vmap(decompose)
    return jax.lax.platform_dependent(x, cpu=in_turn, default=decompose)


def _constant_unit(factor: Array) -> Array:
    # Eigenvectors have no derivative where eigenvalues repeat, as they do at low rank.
    factor = jax.lax.stop_gradient(factor)
    return safe_divide(factor, jnp.abs(factor).max())
