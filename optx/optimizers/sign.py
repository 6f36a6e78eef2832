"""The sign-agreement optimizers."""

import math

from optx import rules
from optx.base.checks import ScalarOrSchedule, StateDtype
from optx.base.trees import Mask
from optx.base.values import Transformation, transformation
from optx.engine import RuleState, optimizer


@transformation
def addsign(
    learning_rate: ScalarOrSchedule,
    alpha: ScalarOrSchedule = 1.0,
    beta: ScalarOrSchedule = 0.9,
    sign_decay: ScalarOrSchedule | None = None,
    *,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """AddSign, from Bello et al., "Neural Optimizer Search with Reinforcement Learning" (2017).

        m ← beta·m + (1 - beta)·g
        p ← p - lr·(alpha + f·sign(g)·sign(m))·g

    f is `sign_decay` at the 0-based step: one of `optx.sign_decay`, any schedule, or 1 for None.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.addsign(0.1)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.4  0.8]
    """
    rule = rules.addsign(alpha, beta, sign_decay)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        lazy=lazy,
        state_dtype=state_dtype,
    )


@transformation
def powersign(
    learning_rate: ScalarOrSchedule,
    base: ScalarOrSchedule = math.e,
    beta: ScalarOrSchedule = 0.9,
    sign_decay: ScalarOrSchedule | None = None,
    *,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """PowerSign, from the same paper as `addsign`, and with the same m and f.

        p ← p - lr·base^(f·sign(g)·sign(m))·g

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.powersign(0.1)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.544  1.087]
    """
    rule = rules.powersign(base, beta, sign_decay)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        lazy=lazy,
        state_dtype=state_dtype,
    )
