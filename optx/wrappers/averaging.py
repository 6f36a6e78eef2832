"""A moving average of the weights. It is a rule, so the engine stores, shards and gates it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from optx.arrays.rounding import round_to
from optx.base import checks, traits
from optx.base.values import Transformation, transformation
from optx.engine import Rule, RuleState, Slot, Slots, Step, gates, scale_by_rule
from optx.engine.gates import Gate
from optx.engine.gradients import line_up, require_params
from optx.wrappers import inner


def _evaluate(state: Any, params: Any) -> Any:
    return traits.evaluated(state.average, params)


@traits.declare_own(gated=True, inner=("inner",), buffers=("average",), evaluate=_evaluate)
class AverageState(NamedTuple):
    """The inner state, and that of the averaging rule, whose slot is `weights`."""

    inner: Any
    average: RuleState


@transformation
def average_weights(
    tx: optax.GradientTransformation,
    decay: checks.ScalarOrSchedule,
    *,
    state_dtype: checks.StateDtype = None,
) -> Transformation[AverageState]:
    """Keep a moving average of the weights, which `optx.eval_params` returns.

        a ← decay·a + (1 - decay)·(p + u), from the initial weights

    From Polyak and Juditsky, "Acceleration of Stochastic Approximation by Averaging" (1992). The
    updates u are those of `tx`, and nothing may change them afterwards. The average advances once
    a real step, whether `accumulate` and the guards are inside it or outside. Round a schedule-free
    optimizer it averages the trained point y, and `eval_params` no longer gives x.

    Args:
        tx: A complete optimizer.
        decay: A number, or a schedule of the 0-based real step.
        state_dtype: How the average is stored: None (at least float32) or `"bfloat16"`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(1), optx.average_weights(optx.sgd(1.0), decay=0.5)
        >>> updates, state = tx.update(jnp.array([-2.0]), tx.init(params), params)
        >>> print(params + updates, optx.eval_params(state, params + updates))
        [3.] [2.]
    """
    tx = checks.init_and_update("tx", tx)
    decay = checks.scheduled("decay", decay, "[0, 1]")
    if state_dtype in ("int8", jnp.int8):
        raise ValueError("state_dtype is 'int8', too coarse for weights; pass 'bfloat16' or None.")
    slots = {"weights": Slot(jnp.asarray)}
    rule = Rule(_average, slots, scope="element", evaluate=_averaged, decay=decay)
    averaging = scale_by_rule(rule, state_dtype=state_dtype)

    def init(params: Any) -> AverageState:
        return AverageState(inner.init(tx, params, "average_weights"), averaging.init(params))

    def update(
        updates: Any, state: AverageState, params: Any = None, **extra: Any
    ) -> tuple[Any, AverageState]:
        inner.check_state(state, AverageState, "average_weights")
        leaves, places = line_up(updates, params)
        for leaf in leaves:
            if leaf.grad is not None:
                require_params(leaf, "average_weights")
        updates, new = inner.run(tx, updates, state.inner, params, extra)
        steps, gate = inner.moved_leaves(leaves, places.flatten(updates), new, Gate.of(extra))
        gated = {gates.KEYWORD: gate.narrowed(keep=traits.stepped(new))}
        _, average = averaging.update(places.unflatten(steps), state.average, params, **gated)
        return updates, AverageState(new, average)

    return Transformation(init, update)


def _average(update: Array, slots: Slots, step: Step, decay: checks.Scalar) -> Array:
    weight = step.param + update
    if step.param_dtype.itemsize < 4:
        weight = round_to(weight, step.param_dtype)
    slots.weights += (1 - decay) * (weight - slots.weights)
    return update


def _averaged(param: Array, weights: Array) -> Array:
    return weights
