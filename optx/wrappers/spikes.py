"""Skip a step whose gradient norm or loss is far above its recent run."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optx.arrays.fences import fenced
from optx.arrays.norms import norm
from optx.arrays.sharding import replicated, zero_count
from optx.base import checks
from optx.base.traits import declare_own
from optx.base.values import Transformation, transformation
from optx.engine import extras
from optx.wrappers import inner
from optx.wrappers.skipping import guard_traits, judged, run_if

_WARM_UP = 5  # Values to see before any is judged.
_WINDOW = 64
_LEAST_NORM_RISE = math.log(2)
_LEAST_LOSS_RISE = 0.25


class Level(NamedTuple):
    """The recent run of a number."""

    seen: jax.Array
    mean: jax.Array
    spread: jax.Array
    """Twice the mean excess over `mean`. Unlike a deviation, it isn't widened by a steady fall."""

    def limit(self, threshold: Any, least_rise: Any) -> jax.Array:
        """The most that isn't a spike."""
        rise = jnp.maximum(threshold * self.spread, least_rise)
        return jnp.where(self.seen >= _WARM_UP, self.mean + rise, jnp.inf)

    def after(self, x: jax.Array, limit: jax.Array, restart: jax.Array) -> "Level":
        """The run with `x` in it, if that is finite. A spike counts as the limit that it broke."""
        seen = jnp.where(restart & (x > limit), 1, jnp.minimum(self.seen + 1, _WINDOW))
        first, weight = seen == 1, 1 / seen.astype(jnp.float32)
        rise = jnp.minimum(x, limit) - self.mean
        new = Level(
            seen,
            jnp.where(first, x, self.mean + weight * rise),
            jnp.where(first, 0, self.spread + weight * (2 * jnp.maximum(rise, 0) - self.spread)),
        )
        return jax.tree.map(lambda new, old: jnp.where(jnp.isfinite(x), new, old), new, self)


_TRAITS = guard_traits(lambda state: state.grad_norm)


def _revise(state: Any, inside: dict[str, Any]) -> dict[str, Any]:
    return {"grad_norm": state.grad_norm} | _TRAITS["revise"](state, inside)


@declare_own(**_TRAITS | {"revise": _revise})
class SpikesState(NamedTuple):
    """Skips in all and since the last good step, the last norm, two runs, and the inner state."""

    skipped: jax.Array
    skipped_in_a_row: jax.Array
    grad_norm: jax.Array
    log_norm: Level
    loss: Level
    inner: Any


@transformation
def skip_spikes(
    tx: optax.GradientTransformation,
    threshold: checks.Scalar = 6.0,
    patience: int = 10,
    axis_name: Hashable | None = None,
) -> Transformation[SpikesState]:
    """Skip a step, as `skip_nonfinite` does, if it isn't finite or is far above the recent ones.

        x is a spike if x > mean + max(threshold·spread, least)

    x is the logarithm of the gradient's norm, and also the loss if you pass `update(..., loss=x)`.
    The mean and the spread, a mean deviation, cover about the last 64 steps. The least rise is a
    doubling of the norm, or a quarter of the loss. The first five steps aren't judged.

    Args:
        tx: Any transformation. Put clipping inside, so that the norm is seen as it came.
        threshold: How many spreads above the mean a spike lies.
        patience: After this many skips in a row, a finite value is taken as the new level.
        axis_name: Inside `shard_map` or `pmap`, the axis or axes whose shards must all agree.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> tx = optx.skip_spikes(optx.sgd(1.0))
        >>> state = tx.init(jnp.zeros(1))
        >>> for size in [1.0, 1.2, 0.9, 1.1, 1.0, 50.0]:
        ...     updates, state = tx.update(jnp.array([size]), state)
        >>> print(updates, optx.metrics(state)["skipped"], optx.metrics(state)["grad_norm"])
        [0.] 1 50.0
    """
    tx = checks.init_and_update("tx", tx)
    threshold = checks.number("threshold", threshold, "(0, inf)")
    patience = checks.whole("patience", patience)

    def init(params: Any) -> SpikesState:
        def zero() -> jax.Array:
            return replicated(jnp.zeros((), jnp.float32), params)

        def level() -> Level:
            return Level(zero_count(params), zero(), zero())

        counts = zero_count(params), zero_count(params)
        return SpikesState(*counts, zero(), level(), level(), inner.init(tx, params))

    def update(
        updates: Any, state: SpikesState, params: Any = None, **extra: Any
    ) -> tuple[Any, SpikesState]:
        inner.check_state(state, SpikesState, "skip_spikes")
        size = norm(judged(updates, state, params, extra), axis_name)
        size = jax.lax.stop_gradient(size).astype(jnp.float32)
        lasting = state.skipped_in_a_row >= patience
        spreads = jnp.asarray(threshold, jnp.float32)
        limit = state.log_norm.limit(spreads, _LEAST_NORM_RISE)
        good = jnp.isfinite(size) & (lasting | (jnp.log(size) <= limit))
        log_norm = state.log_norm.after(jnp.log(size), limit, lasting)
        state = state._replace(grad_norm=size, log_norm=log_norm)
        if (loss := extras.keyword(extra, "loss")) is not None:
            loss = _checked_loss(loss, axis_name)
            limit = state.loss.limit(spreads, _LEAST_LOSS_RISE * jnp.abs(state.loss.mean))
            good &= jnp.isfinite(loss) & (lasting | (loss <= limit))
            state = state._replace(loss=state.loss.after(loss, limit, lasting))
        return run_if(fenced(good), tx, updates, state, params, extra)

    return Transformation(init, update)


def _checked_loss(loss: Any, axis_name: Hashable | None) -> jax.Array:
    loss = jax.lax.stop_gradient(jnp.asarray(loss, jnp.float32))
    if loss.shape != ():
        raise TypeError(f"loss is an array of shape {loss.shape}; pass one number, its mean say.")
    return loss if axis_name is None else jax.lax.pmean(loss, axis_name)
