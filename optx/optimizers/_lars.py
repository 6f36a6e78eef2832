"""LARS: momentum in which each tensor takes a step in proportion to its own norm."""

from typing import Any

from jax import Array

from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule, StateDtype
from optx.base.masks import Mask, Patterns
from optx.base.values import Transformation, transformation
from optx.engine import Rule, RuleState, Slots, Step, optimizer
from optx.engine.rule import ByLeaf
from optx.optimizers._lamb import trusted
from optx.optimizers._sgd import momentum_options, trace_slot, with_momentum
from optx.optimizers.aliases import either


def lars_rule(
    trust_coefficient: ScalarOrSchedule = 0.001,
    eps: ScalarOrSchedule = 0.0,
    trust_ratio_mask: Mask | None = None,
    momentum: ScalarOrSchedule | None = 0.9,
    nesterov: bool = False,
) -> Rule:
    """b ← momentum·b + lr·g·trust_coefficient·‖p‖/(‖g‖ + eps), with the ratio only in the mask."""
    if isinstance(trust_ratio_mask, Array):
        raise ValueError(
            "trust_ratio_mask is one array, which is what optax.inject_hyperparams makes of a mask "
            "function. Pass static_args='trust_ratio_mask', or use patterns."
        )
    return Rule(
        _lars,
        {} if momentum is None else {"trace": trace_slot(rate_inside=True)},
        scope="tensor",
        applies_rate=True,
        coefficient=checks.scheduled("trust_coefficient", trust_coefficient),
        eps=checks.scheduled("eps", eps),
        trust_ratio_mask=True if trust_ratio_mask is None else ByLeaf(trust_ratio_mask),
        **momentum_options(momentum, nesterov, rate_inside=True),
    )


def _lars(
    g: Array,
    slots: Slots,
    step: Step,
    coefficient: Scalar,
    eps: Scalar,
    trust_ratio_mask: bool,
    **momentum: Any,
) -> Array:
    w = trusted(g, step.param, coefficient, eps) if trust_ratio_mask else g
    return with_momentum(w, slots, step, **momentum)


@transformation
def lars(
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule | None = 0.0,
    weight_decay_mask: Mask | None = True,
    trust_coefficient: ScalarOrSchedule = 0.001,
    eps: ScalarOrSchedule = 0.0,
    trust_ratio_mask: Mask | None = True,
    momentum: ScalarOrSchedule | None = 0.9,
    nesterov: bool = False,
    *,
    mask: Mask | None = None,
    state_dtype: StateDtype = None,
    stacked: Patterns | None = None,
) -> Transformation[RuleState]:
    """LARS, from You et al., "Large Batch Training of Convolutional Networks" (2017).

        w = g + weight_decay·p
        b ← momentum·b + lr·w·trust_coefficient·‖p‖/(‖w‖ + eps)
        p ← p - b

    The whole ratio is 1 if either norm is 0, and for the leaves outside `trust_ratio_mask`. Each
    layer of a `stacked` leaf has its own norms. `weight_decay_mask` is Optax's name for `mask`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.array([6.0, 8.0]), optx.lars(10.0)
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.06  0.08]
    """
    decayed, adapted = (None if x is True else x for x in (weight_decay_mask, trust_ratio_mask))
    return optimizer(
        lars_rule(trust_coefficient, eps, adapted, momentum, nesterov),
        learning_rate,
        weight_decay=weight_decay,
        mask=either(mask=mask, weight_decay_mask=decayed),
        state_dtype=state_dtype,
        stacked=stacked,
    )
