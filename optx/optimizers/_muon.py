"""Muon: momentum whose singular values are all brought near 1."""

import math
from collections.abc import Sequence
from typing import Any

from jax import Array

from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule, StateDtype, checked_dtype
from optx.base.masks import Mask, Patterns
from optx.base.values import Transformation, transformation
from optx.engine import Rule, RuleState, Slots, Step, optimizer
from optx.model.matrices import Overrides
from optx.optimizers._adam import adam_rule
from optx.optimizers.moving_averages import MOMENTUM, momentum_of
from optx.optimizers.newton_schulz import POLAR_EXPRESS, Quintic, orthogonalize

_SCALES = {
    "rms": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "rows": lambda rows, columns: math.sqrt(max(1, rows / max(columns, 1))),
    "columns": lambda rows, columns: math.sqrt(max(1, columns / max(rows, 1))),
}


def muon_rule(
    beta: ScalarOrSchedule = 0.95,
    *,
    nesterov: bool = True,
    quintics: Sequence[Sequence[float]] = POLAR_EXPRESS,
    eps: Scalar = 1e-7,
    scale: str = "rms",
    dtype: Any = None,
    otherwise: Rule | None = None,
) -> Rule:
    """m ← beta·m + (1 - beta)·g; X = beta·m + (1 - beta)·g; d = k·orthogonalize(X / max(‖X‖, eps)).

    Args:
        nesterov: Without it, X = m.
        quintics: (a, b, c) for each Newton-Schulz step X ← aX + (bR + cR²)X, with R = XXᵀ.
        scale: `"rms"` for k = 0.2·√max(rows, columns), which gives AdamW's size of step. `"rows"`
            or `"columns"` for k = √max(1, outputs/inputs), with the outputs on that axis.
        dtype: The dtype of those steps. None chooses 16 bits on accelerators only.
        otherwise: The rule for what isn't a hidden matrix. Without one, every leaf is a matrix.
    """
    dtype = checked_dtype("dtype", dtype, ("bfloat16", "float16", "float32", "float64"))
    return Rule(
        _muon,
        {"mu": MOMENTUM},
        scope="matrix",
        first=_momentum,
        otherwise=otherwise,
        coarse=dtype is None,
        beta=checks.scheduled("beta", beta, "[0, 1)"),
        nesterov=checks.flag("nesterov", nesterov),
        quintics=_checked_quintics(quintics),
        eps=checks.number("eps", eps),
        scale=checks.choice("scale", scale, _SCALES),
        dtype=dtype and dtype.name,
    )


def _checked_quintics(quintics: Any) -> tuple[Quintic, ...]:
    try:
        checked = tuple((float(a), float(b), float(c)) for a, b, c in quintics)
        if all(math.isfinite(x) for quintic in checked for x in quintic):
            return checked
    except (TypeError, ValueError):
        pass
    raise ValueError(f"quintics is {quintics!r}; pass three numbers (a, b, c) for each step.")


def _momentum(g: Array, slots: Slots, step: Step, beta: Scalar, nesterov: bool, **_: Any) -> Array:
    slots.mu = beta * slots.mu + (1 - beta) * g
    return momentum_of(g, slots, beta, nesterov)


def _muon(
    x: Array, slots: Slots, step: Step, beta: Scalar, nesterov: bool, **options: Any
) -> Array:
    return orthogonal_step(x, **options)


def orthogonal_step(x: Array, scale: str = "rms", **options: Any) -> Array:
    """k·orthogonalize(x), with k as in `muon_rule`."""
    return _SCALES[scale](*x.shape) * orthogonalize(x, **options)


@transformation
def muon(
    learning_rate: ScalarOrSchedule,
    beta: ScalarOrSchedule = 0.95,
    *,
    nesterov: bool = True,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule | None = 1e-4,
    mask: Mask | None = None,
    stacked: Patterns | None = None,
    matrices: Overrides | None = None,
    state_dtype: StateDtype = None,
) -> Transformation[RuleState]:
    """Muon, from Jordan et al. (2024), for hidden matrices, and `adamw` for the other leaves.

        m ← beta·m + (1 - beta)·g
        U S Vᵀ = beta·m + (1 - beta)·g
        p ← p - lr·(0.2·√max(rows, columns)·U Vᵀ + weight_decay·p)

    Five Newton-Schulz steps approximate U Vᵀ. The factor is from Liu et al., "Muon is Scalable for
    LLM Training" (2025), and lets AdamW's rate and decay carry over.

    Args:
        nesterov: Without it, m itself is orthogonalized.
        b1: With `b2` and `eps`, AdamW's settings for embeddings, the head, biases and norms.
        stacked: The leaves whose first axis counts layers.
        matrices: Treatments by pattern, such as `{"*/head/*": "adamw", "*/qkv/kernel": 3}`.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> params, tx = jnp.zeros((2, 2)), optx.muon(1.0)
        >>> updates, _ = tx.update(jnp.diag(jnp.array([100.0, 1.0])), tx.init(params), params)
        >>> print(jnp.array_str(jnp.diag(updates), precision=1))
        [-0.2 -0.3]
    """
    return optimizer(
        muon_rule(beta, nesterov=nesterov, otherwise=adam_rule(b1, b2, eps)),
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        decay="decoupled",
        stacked=stacked,
        matrices=matrices,
        state_dtype=state_dtype,
    )
