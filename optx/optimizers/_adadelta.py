"""Adadelta: scale the gradient by the ratio of recent steps to recent gradients."""

from jax import Array

from optx.arrays.numerics import abs_sq, safe_divide, safe_sqrt
from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule, StateDtype
from optx.base.masks import Mask
from optx.base.values import Transformation, transformation
from optx.engine import Rule, RuleState, Slot, Slots, Step, optimizer, scale_by_rule
from optx.optimizers.aliases import either


def adadelta_rule(rho: ScalarOrSchedule = 0.9, eps: ScalarOrSchedule = 1e-6) -> Rule:
    """v ← rho·v + (1 - rho)·g²; d = g·√((u + eps) / (v + eps)); u ← rho·u + (1 - rho)·d²."""
    return Rule(
        _adadelta,
        {"e_g": Slot(nonnegative=True), "e_x": Slot(nonnegative=True)},
        scope="element",
        rho=checks.scheduled("rho", rho, "[0, 1]"),
        eps=checks.scheduled("eps", eps),
    )


def _adadelta(g: Array, slots: Slots, step: Step, rho: Scalar, eps: Scalar) -> Array:
    slots.e_g = rho * slots.e_g + (1 - rho) * abs_sq(g)
    v = slots.e_g + eps
    slots.e_x = rho * slots.e_x + (1 - rho) * safe_divide(abs_sq(g), v) * (slots.e_x + eps)
    # The line above, solved for (old u + eps) / v. Reading only the new u lets XLA overwrite the
    # old one in place instead of keeping a copy.
    root_u, root_v = safe_sqrt(slots.e_x + rho * eps), safe_sqrt(rho * v + (1 - rho) * abs_sq(g))
    return safe_divide(g * root_u, root_v)


@transformation
def adadelta(
    learning_rate: ScalarOrSchedule | None = None,
    rho: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-6,
    weight_decay: ScalarOrSchedule | None = 0.0,
    weight_decay_mask: Mask | None = None,
    *,
    mask: Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """Adadelta, from Zeiler, "ADADELTA: An Adaptive Learning Rate Method" (2012).

        v ← rho·v + (1 - rho)·|g|²
        d = g·√((u + eps) / (v + eps))
        u ← rho·u + (1 - rho)·|d|²
        p ← p - lr·d

    The paper's rule is `learning_rate=1.0`. As in Optax, None returns d with its sign unflipped,
    for a rate later in a chain. `weight_decay_mask` is Optax's name for `mask`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.adadelta(1.0)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.003  0.003]
    """
    mask = either(mask=mask, weight_decay_mask=weight_decay_mask)
    rule = adadelta_rule(rho, eps)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        lazy=lazy,
        state_dtype=state_dtype,
    )


@transformation
def scale_by_adadelta(
    rho: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-6,
    *,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """d = g·√((u + eps) / (v + eps)); see `adadelta`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.scale_by_adadelta()
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [ 0.003 -0.003]
    """
    rule = adadelta_rule(rho, eps)
    return scale_by_rule(rule, lazy=lazy, state_dtype=state_dtype)
