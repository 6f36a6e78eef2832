"""Adam and its relatives. Those that Optax has keep its arguments, defaults and numbers."""

from typing import Any

import jax
import jax.numpy as jnp

from optx import rules
from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule, StateDtype
from optx.base.trees import Mask
from optx.base.values import Transformation, transformation
from optx.engine import RuleState, optimizer
from optx.engine.decay import value_at


@transformation
def adam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """Adam, from Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015).

        m ← b1·m + (1 - b1)·g        m̂ = m / (1 - b1^t)
        v ← b2·v + (1 - b2)·|g|²     v̂ = v / (1 - b2^t)
        p ← p - lr·m̂ / (√(v̂ + eps_root) + eps)

    With `nesterov`, m̂ = b1·m / (1 - b1^(t+1)) + (1 - b1)·g / (1 - b1^t). `mu_dtype` stores m in
    that dtype, rounded to nearest.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.adam(0.1)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.1  0.1]
    """
    rule = rules.adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        lazy=lazy,
        state_dtype=state_dtype,
    )


@transformation
def adamw(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule | None = 1e-4,
    mask: Mask | None = None,
    *,
    nesterov: bool = False,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """`adam` with decoupled weight decay.

        p ← p - lr·(m̂ / (√(v̂ + eps_root) + eps) + weight_decay·p)

    From Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (2019).

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.adamw(0.1, weight_decay=0.5)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.15  0.05]
    """
    rule = rules.adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        decay="decoupled",
        lazy=lazy,
        state_dtype=state_dtype,
    )


@transformation
def amsgrad(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """AMSGrad: `adam` whose denominator never shrinks.

        w ← max(w, v̂)
        p ← p - lr·m̂ / (√(w + eps_root) + eps)

    With both bias corrections off this is the rule in Reddi et al., "On the Convergence of Adam
    and Beyond" (2018). PyTorch and Keras take the maximum before the correction; see `compat`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.amsgrad(0.1)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.1  0.1]
    """
    rule = rules.adam(
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        amsgrad="corrected",
        bias_correction_mu=bias_correction_mu,
        bias_correction_nu=bias_correction_nu,
    )
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        lazy=lazy,
        state_dtype=state_dtype,
    )


@transformation
def adabound(
    learning_rate: ScalarOrSchedule,
    final_lr: ScalarOrSchedule = 0.1,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    gamma: ScalarOrSchedule = 1e-3,
    eps: ScalarOrSchedule = 1e-8,
    amsbound: bool = False,
    *,
    base_learning_rate: Scalar | None = None,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    lazy: bool = False,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """AdaBound: Adam with each element's rate held between bounds that close on `final_lr`.

        F = final_lr·lr / base_learning_rate
        r = lr·√(1 - b2^t) / (1 - b1^t) / (√v + eps)
        r ← clip(r, F·(1 - 1/(gamma·t + 1)), F·(1 + 1/(gamma·t)))
        p ← p - r·m

    From Luo et al., "Adaptive Gradient Methods with Dynamic Bound of Learning Rate" (2019), with m
    and v as in `adam`. `amsbound` uses the running maximum of v. `base_learning_rate` defaults to
    the first rate. Give it for a warm-up from 0, and for a rate that `optax.inject_hyperparams`
    changes.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.ones(2), optx.adabound(0.1)
        >>> updates, _ = tx.update(jnp.array([2.0, -4.0]), tx.init(params), params)
        >>> print(jnp.array_str(updates, precision=3))
        [-0.1  0.1]
    """
    if base_learning_rate is None:
        base_learning_rate = _first_rate(learning_rate)
    rule = rules.adabound(base_learning_rate, final_lr, b1, b2, gamma, eps, amsbound)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        lazy=lazy,
        state_dtype=state_dtype,
    )


def _first_rate(learning_rate: ScalarOrSchedule) -> Scalar:
    with jax.ensure_compile_time_eval():
        first = value_at(checks.scheduled("learning_rate", learning_rate), jnp.zeros((), jnp.int32))
        if not isinstance(first, jax.core.Tracer) and first == 0:
            raise ValueError(
                "learning_rate starts at 0, and AdaBound scales its bounds by the rate over a base "
                "rate; pass base_learning_rate, usually the peak of the warm-up."
            )
    return first
