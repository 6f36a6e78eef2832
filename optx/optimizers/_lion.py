"""Lion: steps of one size, along the sign of a blend of the gradient and its average."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule, StateDtype, checked_dtype
from optx.base.masks import Mask, Patterns
from optx.base.values import Transformation, transformation
from optx.engine import Rule, RuleState, Slot, Slots, Step, optimizer
from optx.optimizers._sgd import FLOAT_DTYPES


def lion_rule(
    b1: ScalarOrSchedule = 0.9, b2: ScalarOrSchedule = 0.99, mu_dtype: Any = None
) -> Rule:
    """d = sign(b1·m + (1 - b1)·g); then m ← b2·m + (1 - b2)·g."""
    return Rule(
        _lion,
        {"mu": Slot(dtype=checked_dtype("mu_dtype", mu_dtype, FLOAT_DTYPES))},
        scope="element",
        b1=checks.scheduled("b1", b1, "[0, 1]"),
        b2=checks.scheduled("b2", b2, "[0, 1]"),
    )


def _lion(g: Array, slots: Slots, step: Step, b1: Scalar, b2: Scalar) -> Array:
    d = jnp.sign(b1 * slots.mu + (1 - b1) * g)
    slots.mu = b2 * slots.mu + (1 - b2) * g
    return d


@transformation
def lion(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.99,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule | None = 1e-3,
    mask: Mask | None = None,
    *,
    lazy: bool = False,
    state_dtype: StateDtype = None,
    cautious: bool = False,
    cautious_decay: bool = False,
    stacked: Patterns | None = None,
) -> Transformation[RuleState]:
    """Lion, from Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023).

        p ← p - lr·(sign(b1·m + (1 - b1)·g) + weight_decay·p)
        m ← b2·m + (1 - b2)·g

    It keeps one slot to Adam's two. Start from a rate 3 to 10 times below AdamW's, and a decay as
    many times above.

    `optx.optimizer` describes `cautious` and `cautious_decay`. Only `cautious` needs `stacked`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.lion(0.1, weight_decay=0.5)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.15  0.05]
    """
    rule = lion_rule(b1, b2, mu_dtype)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        decay="decoupled",
        lazy=lazy,
        state_dtype=state_dtype,
        stacked=stacked,
        cautious=cautious,
        cautious_decay=cautious_decay,
    )
