"""Skip a step whose gradient holds NaN or Inf."""

import re
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optx.arrays.norms import all_finite, entries
from optx.arrays.sharding import zero_count
from optx.base import checks
from optx.base.traits import any_part, declare_own
from optx.base.values import Transformation, transformation
from optx.engine.gates import Gate
from optx.engine.gradients import line_up
from optx.wrappers import inner


def guard_traits(skipped_norm: Any) -> dict[str, Any]:
    """The traits of a state that counts skips. `skipped_norm(state)` is the last skipped norm."""

    def revise(state: Any, inside: dict[str, Any]) -> dict[str, Any]:
        # A clip inside was held still, so it would report the last good step's norm.
        return {
            key: jnp.where(state.skipped_in_a_row > 0, skipped_norm(state), value)
            if re.fullmatch(r"(.*/)?grad_norm(_\d+)?", key)
            else value
            for key, value in inside.items()
        }

    return {
        "gated": True,
        "inner": ("inner",),
        "metrics": lambda state: {
            "skipped": state.skipped,
            "skipped_in_a_row": state.skipped_in_a_row,
        },
        "revise": revise,
        "stepped": lambda state: state.skipped_in_a_row == 0,
    }


@declare_own(**guard_traits(lambda state: jnp.nan))
class SkipState(NamedTuple):
    """Steps skipped in all and since the last good one, and the inner state."""

    skipped: jax.Array
    skipped_in_a_row: jax.Array
    inner: Any


@transformation
def skip_nonfinite(
    tx: optax.GradientTransformation, axis_name: Hashable | None = None
) -> Transformation[SkipState]:
    """On a gradient with NaN or Inf, return zero updates and leave the inner state as it was.

    It never gives up and applies a bad step; watch `skipped` and `skipped_in_a_row` in
    `optx.metrics` to decide when to stop a run.

    Args:
        tx: Any transformation.
        axis_name: Inside `shard_map` or `pmap`, the axis or axes whose shards must all agree.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.skip_nonfinite(optx.adam(0.1))
        >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(params))
        >>> print(updates, optx.metrics(state)["skipped"], optx.metrics(state)["step"])
        [0. 0.] 1 0
    """
    tx = checks.init_and_update("tx", tx)

    def init(params: Any) -> SkipState:
        return SkipState(zero_count(params), zero_count(params), inner.init(tx, params))

    def update(
        updates: Any, state: SkipState, params: Any = None, **extra: Any
    ) -> tuple[Any, SkipState]:
        inner.check_state(state, SkipState, "skip_nonfinite")
        finite = all_finite(judged(updates, state, params, extra), axis_name)
        return run_if(finite, tx, updates, state, params, extra)

    return Transformation(init, update)


def judged(updates: Any, state: Any, params: Any, extra: dict[str, Any]) -> list[jax.Array]:
    """The arrays of the gradient, as a clip inside would read them."""
    paired = None if any_part(state, "own_shapes") else params
    leaves, _ = line_up(Gate.of(extra).without_missing(updates), paired)
    return [entries(leaf.grad) for leaf in leaves if leaf.grad is not None]


def run_if(
    good: jax.Array, tx: Any, updates: Any, state: Any, params: Any, extra: dict[str, Any]
) -> tuple[Any, Any]:
    """Take the step if it is `good`, and count it as skipped otherwise."""
    gate = Gate.of(extra).narrowed(keep=good)
    updates, inner_state = inner.run(tx, updates, state.inner, params, extra, gate)
    return updates, state._replace(
        skipped=jnp.where(good, state.skipped, optax.safe_increment(state.skipped)),
        skipped_in_a_row=jnp.where(good, 0, optax.safe_increment(state.skipped_in_a_row)),
        inner=inner_state,
    )
