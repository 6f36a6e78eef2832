"""Multiply by a constant or by the learning rate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optx.base import checks
from optx.base.numerics import real_dtype, wide_dtype, widen
from optx.base.placement import replicated, zero_count
from optx.base.rows import densified
from optx.base.values import Transformation, transformation
from optx.engine.decay import value_at
from optx.engine.gradients import line_up, scaled
from optx.pieces.stateless import leafwise


@transformation
def scale(
    step_size: checks.Scalar, bias: checks.Scalar = 0.0, bias_after_scale: bool = True
) -> Transformation:
    """g ↦ step_size·g + bias, or step_size·(g + bias) without `bias_after_scale`.

    A bias reaches every row, so it makes a sparse gradient dense.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> tx = optx.scale(2.0, bias=1.0, bias_after_scale=False)
        >>> print(tx.update(jnp.array([3.0, 5.0]), tx.init(jnp.zeros(2)))[0])
        [ 8. 12.]
    """
    step_size = checks.number("step_size", step_size, "(-inf, inf)")
    bias = checks.number("bias", bias, "(-inf, inf)")
    after = checks.flag("bias_after_scale", bias_after_scale)

    def affine(g: Any) -> Any:
        if checks.is_zero(bias):
            return scaled(g, step_size)
        g = densified(widen(g))
        shift = jnp.asarray(bias, g.dtype)
        return scaled(g, step_size) + shift if after else scaled(g + shift, step_size)

    return leafwise(affine)


class RateState(NamedTuple):
    """Steps taken, and the rate last used."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array


@transformation
def scale_by_learning_rate(
    learning_rate: checks.ScalarOrSchedule | None = None, *, flip_sign: bool = True
) -> Transformation:
    """g ↦ -lr·g: the piece that ends a chain.

    Given `params`, it turns a None or integer gradient into zeros, which `optax.apply_updates`
    needs.

    Args:
        learning_rate: A number or a schedule of the 0-based step. As in Optax, None scales nothing
            and flips no sign.
        flip_sign: Whether to negate, so that the step descends.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> tx = optx.scale_by_learning_rate(lambda step: 0.5 / (step + 1))
        >>> print(tx.update(jnp.array([2.0, 4.0]), tx.init(jnp.zeros(2)))[0])
        [-1. -2.]
    """
    flip = checks.flag("flip_sign", flip_sign) and learning_rate is not None
    rate = 1.0 if learning_rate is None else checks.scheduled("learning_rate", learning_rate)

    def update(
        updates: Any, state: RateState, params: Any = None, **extra: Any
    ) -> tuple[Any, RateState]:
        leaves, treedef = line_up(updates, params)
        now = value_at(rate, state.count)
        factor = -now if flip else now
        steps = [
            leaf.no_update()
            if leaf.grad is None
            else scaled(leaf.grad, factor).astype(leaf.grad.dtype)
            for leaf in leaves
        ]
        return treedef.unflatten(steps), _after_step(state, now)

    return Transformation(record_rate(rate).init, update)


@transformation
def record_rate(rate: checks.ScalarOrSchedule) -> Transformation:
    """Pass updates on as they are, and keep the step and the rate for `metrics`."""

    def init(params: Any) -> RateState:
        count, dtype = zero_count(params), real_dtype(wide_dtype(jax.tree.leaves(params)))
        return RateState(count, replicated(jnp.array(value_at(rate, count), dtype), params))

    def update(
        updates: Any, state: RateState, params: Any = None, **extra: Any
    ) -> tuple[Any, RateState]:
        return updates, _after_step(state, value_at(rate, state.count))

    return Transformation(init, update)


def _after_step(state: RateState, used: checks.Scalar) -> RateState:
    return RateState(optax.safe_increment(state.count), jnp.array(used, state.last_rate.dtype))
