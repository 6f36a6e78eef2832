"""Batch normalization's rule as a transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx.base import checks
from optx.base.numerics import abs_sq, is_inexact, real_dtype, safe_divide, safe_sqrt, wide_dtype
from optx.base.placement import replicated
from optx.base.rows import densified
from optx.base.values import Transformation, transformation
from optx.engine.gates import Flags, gateable
from optx.engine.gradients import leaf_count, line_up, per_leaf_shape, positions


class StandardizeState(NamedTuple):
    """Running averages, with one entry for each floating-point leaf."""

    mean: jax.Array
    variance: jax.Array


@transformation
def standardize(momentum: checks.Scalar = 0.9, eps: checks.Scalar = 1e-5) -> Transformation:
    """g ↦ (g - mean(g)) / √(var(g) + eps), over all elements of each leaf.

    From Ioffe and Szegedy, "Batch Normalization" (2015). Running averages of the mean and the
    (biased) variance start at 0 and 1 and follow `a ← momentum·a + (1 - momentum)·value`.
    `update(..., train=False)` uses them in place of the leaf's own, and leaves them alone. A sparse
    gradient becomes dense.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> grads, tx = jnp.array([1.0, 5.0]), optx.standardize(momentum=0.0, eps=0.0)
        >>> updates, state = tx.update(grads, tx.init(grads))
        >>> print(updates, tx.update(grads + 2, state, train=False)[0])
        [-1.  1.] [0. 2.]
    """
    momentum = checks.number("momentum", momentum, "[0, 1]")
    eps = checks.number("eps", eps)

    def init(params: Any) -> StandardizeState:
        trained = [leaf for leaf in jax.tree.leaves(params) if is_inexact(leaf)]
        dtype, shape = wide_dtype(trained), per_leaf_shape(len(trained))
        state = StandardizeState(jnp.zeros(shape, dtype), jnp.ones(shape, real_dtype(dtype)))
        return replicated(state, params)

    @gateable
    @jax.numpy_dtype_promotion("standard")  # Complex leaves have real variances.
    def update(
        updates: Any, state: StandardizeState, params: Any, flags: Flags, extra: Any
    ) -> tuple[Any, StandardizeState]:
        train = extra.get("train", True)
        train = train if isinstance(train, jax.Array) else checks.flag("train", train)
        leaves, treedef = line_up(updates, params)
        results, seen = [], []
        for leaf, place in zip(leaves, positions(leaves, leaf_count(state.mean)), strict=True):
            if leaf.grad is None or 0 in leaf.grad.shape:
                results.append(leaf.given)
                continue
            g = densified(leaf.grad.astype(wide_dtype([leaf.grad])))
            running_mean = state.mean[place] if jnp.iscomplexobj(g) else state.mean[place].real
            mean = jnp.where(train, g.mean(), running_mean)
            variance = jnp.where(train, abs_sq(g - mean).mean(), state.variance[place])
            results.append(safe_divide(g - mean, safe_sqrt(variance + eps)).astype(leaf.grad.dtype))
            learns = jnp.logical_and(train, flags.keep_leaf.get(leaf.path, True))
            seen.append((place, learns, mean, variance))
        if seen:
            places, learning, means, variances = map(jnp.array, zip(*seen, strict=True))

            def blend(average: jax.Array, values: jax.Array) -> jax.Array:
                old = average[places]
                new = jnp.where(learning, momentum * old + (1 - momentum) * values, old)
                return average.at[places].set(new.astype(average.dtype))

            state = StandardizeState(blend(state.mean, means), blend(state.variance, variances))
        return treedef.unflatten(results), state

    return Transformation(init, update)
