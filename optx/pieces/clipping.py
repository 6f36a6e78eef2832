"""Limit a gradient's values or its norm. Sparse rows are merged first, and stay sparse."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx.arrays.indexed_slices import IndexedSlices, densified, merged, take_rows
from optx.arrays.norms import entries, layer_norms, norm
from optx.arrays.numerics import real_dtype, wide_dtype, widen
from optx.arrays.sharding import replicated
from optx.base import checks, masks
from optx.base.traits import declare_own
from optx.base.values import Transformation, transformation
from optx.engine.gates import Gate
from optx.engine.gradients import Leaf, line_up, map_gradients, map_values, scaled, scaled_layers
from optx.model import stacks
from optx.pieces.stateless import NoState, by_tensor, is_empty, leafwise


@transformation
def clip(max_delta: checks.Scalar, *, min_delta: float | None = None) -> Transformation[NoState]:
    """g ↦ min(max(g, min_delta), max_delta), where `min_delta` defaults to `-max_delta`.

    A range without zero changes every row, so it makes a sparse gradient dense.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> tx = optx.clip(1.0)
        >>> print(tx.update(jnp.array([-3.0, 0.5]), tx.init(jnp.zeros(2)))[0])
        [-1.   0.5]
    """
    high = checks.number("max_delta", max_delta, "[0, inf]" if min_delta is None else "[-inf, inf]")
    low, keeps_zero = -high, True
    if min_delta is not None:
        ceiling = high if isinstance(high, float) else "inf"
        low = checks.number("min_delta", min_delta, f"[-inf, {ceiling}]")
        keeps_zero = isinstance(low, float) and isinstance(high, float) and low <= 0 <= high

    def clipped(g: Any) -> Any:
        g = merged(widen(g)) if keeps_zero else densified(widen(g))
        bounds = jnp.asarray(low, g.dtype), jnp.asarray(high, g.dtype)
        return map_values(lambda values: jnp.clip(values, *bounds), g)

    return leafwise(clipped)


@transformation
def clip_by_norm(
    max_norm: checks.Scalar,
    *,
    axis_name: Hashable | None = None,
    stacked: masks.Patterns | None = None,
) -> Transformation[NoState]:
    """g ↦ g·min(1, max_norm/‖g‖) for each tensor, with `axis_name` as in `clip_by_global_norm`.

    The leaves that the patterns `stacked` match are clipped one layer, or index of the first axis,
    at a time.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> grads, tx = [jnp.array([3.0, 4.0]), jnp.array([0.5])], optx.clip_by_norm(2.5)
        >>> print(*tx.update(grads, tx.init(grads))[0])
        [1.5 2. ] [0.5]
    """
    limit = checks.number("max_norm", max_norm, "[0, inf]")
    stacked = None if stacked is None else masks.as_patterns("stacked", stacked)

    def fit(tree: Any) -> Callable[[Leaf], Any]:
        layered = [axis is not None for axis in stacks.layer_axes(stacked, tree)]

        def clipped(leaf: Leaf) -> Any:
            g = merged(leaf.grad)
            if not layered[leaf.position]:
                return scaled(g, _shrink(norm([entries(leaf.grad)], axis_name), limit))
            factors = _shrink(_norms_by_layer(g, axis_name), limit)
            return map_values(lambda values: scaled_layers(values, factors), g)

        return clipped

    return by_tensor(fit)


@declare_own(gated=True, metrics=lambda state: {"grad_norm": state.grad_norm})
class ClipState(NamedTuple):
    """The last gradient's norm before clipping."""

    grad_norm: jax.Array


@transformation
def clip_by_global_norm(
    max_norm: checks.Scalar, axis_name: Hashable | None = None, *, eps: checks.Scalar = 0.0
) -> Transformation[ClipState]:
    """g ↦ g·min(1, max_norm/(‖g‖ + eps)), with the norm taken over all leaves.

    From Pascanu et al., "On the difficulty of training recurrent neural networks" (2013).
    `optx.metrics` reports the norm as `grad_norm`.

    Args:
        max_norm: The limit. Infinity only measures the norm.
        axis_name: Inside `shard_map` or `pmap`, the axis or axes over which the gradient is split.
            The norm is then that of all shards together. A leaf that `shard_map` knows to be
            replicated counts once; `pmap` can't tell, so leave this out after a `pmean`.
        eps: Added to the norm, as PyTorch does.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> grads, tx = jnp.array([30000, 40000], jnp.float16), optx.clip_by_global_norm(5.0)
        >>> updates, state = tx.update(grads, tx.init(grads))
        >>> print(updates, optx.metrics(state)["grad_norm"])
        [3. 4.] 50000.0
    """
    return clip_by_measure(lambda arrays: norm(arrays, axis_name), max_norm, eps)


def clip_by_measure(
    measure: Callable[[list[jax.Array]], jax.Array], max_norm: checks.Scalar, eps: checks.Scalar
) -> Transformation[ClipState]:
    """`clip_by_global_norm` with any joint norm of the leaves."""
    limit = checks.number("max_norm", max_norm, "[0, inf]")
    eps = checks.number("eps", eps)

    def init(params: Any) -> ClipState:
        dtype = real_dtype(wide_dtype(jax.tree.leaves(params)))
        return ClipState(replicated(jnp.zeros((), dtype), params))

    def update(
        updates: Any, state: ClipState, params: Any = None, **extra: Any
    ) -> tuple[Any, ClipState]:
        # A stock piece in front may have made something of a missing gradient's zeros.
        leaves, places = line_up(Gate.of(extra).without_missing(updates), params)
        size = measure([entries(leaf.grad) for leaf in leaves if leaf.grad is not None])
        factor = _shrink(size + jnp.asarray(eps, size.dtype), limit)
        clipped = map_gradients(lambda leaf: scaled(merged(leaf.grad), factor), leaves)
        if not is_empty(state):
            state = ClipState(size.astype(state.grad_norm.dtype))
        return places.unflatten(clipped), state

    return Transformation(init, update)


def _shrink(size: jax.Array, limit: checks.Scalar) -> jax.Array:
    limit = jnp.asarray(limit, size.dtype)
    within = (size <= limit) & (limit > 0)  # A tiny gradient's norm can underflow to 0.
    # Ending on the division keeps XLA from copying this into every leaf's kernel.
    return jnp.where(within, 1, limit) / jnp.where(within | (size == 0), 1, size)


def _norms_by_layer(g: Any, axis_name: Hashable | None) -> jax.Array:
    """The norm of each layer of a dense `g`, or of the layer that each merged row lies in."""
    if not isinstance(g, IndexedSlices):
        return layer_norms(g, axis_name)
    if g.depth == 1:
        return layer_norms(g.values, axis_name)
    belongs = jnp.arange(g.shape[0])[:, None] == g.layers[None]
    norms = layer_norms(jnp.where(belongs, layer_norms(g.values)[None], 0), axis_name)
    return take_rows(norms, g.layers)
