"""PyTorch's SGD, Adadelta, Adagrad and RMSprop."""

from optx import rules
from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule
from optx.base.masks import Mask
from optx.base.values import Transformation, transformation
from optx.compat.arguments import differs, optional_momentum, refuse
from optx.compat.torch.preset import preset
from optx.compat.torch.scheduler import momentum_with, refuse_cycling


@transformation
def SGD(
    lr: ScalarOrSchedule = 1e-3,
    momentum: ScalarOrSchedule = 0,
    dampening: ScalarOrSchedule = 0,
    weight_decay: ScalarOrSchedule = 0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    differentiable: bool = False,
    fused: bool | None = None,
    mask: Mask | None = None,
) -> Transformation:
    """Gradient descent, with optional momentum.

        b ← momentum·b + (1 - dampening)·g
        p ← p - lr·b, or p - lr·(g + momentum·b) with `nesterov`

    Args:
        momentum: The decay of b.
        dampening: The share of g that is kept out of b, except on a leaf's first step.
        nesterov: Whether to use Nesterov's momentum.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import torch
        >>> tx, params = torch.SGD(lr=1.0, momentum=0.5, dampening=0.75), jnp.zeros(1)
        >>> state = tx.init(params)
        >>> for _ in range(2):
        ...     updates, state = tx.update(jnp.ones(1), state, params)
        ...     print(updates)
        [-1.]
        [-0.75]
    """
    inertia = momentum_with(lr, optional_momentum(momentum))
    rule = rules.momentum(inertia, nesterov, dampening=dampening)
    if nesterov and (inertia is None or differs(dampening, 0)):
        reason = f"with momentum {momentum} and dampening {dampening}"
        refuse("nesterov", nesterov, reason, "pass a positive momentum and no dampening")
    lazy = inertia is None and checks.is_zero(weight_decay)  # Other rows wouldn't move anyway.
    return preset(rule, lr, weight_decay, mask, maximize, lazy=lazy)


@transformation
def Adadelta(
    lr: ScalarOrSchedule = 1.0,
    rho: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-6,
    weight_decay: ScalarOrSchedule = 0,
    foreach: bool | None = None,
    *,
    capturable: bool = False,
    maximize: bool = False,
    differentiable: bool = False,
    mask: Mask | None = None,
) -> Transformation:
    """Adadelta as published.

        d = g·√((u + eps) / (v + eps)), where u averages past d²
        p ← p - lr·d

    Args:
        rho: The decay of the averages.
        eps: Keeps the denominator above zero.
    """
    refuse_cycling(lr, "Adadelta")
    return preset(rules.adadelta(rho, eps), lr, weight_decay, mask, maximize)


@transformation
def Adagrad(
    lr: ScalarOrSchedule = 1e-2,
    lr_decay: ScalarOrSchedule = 0,
    weight_decay: ScalarOrSchedule = 0,
    initial_accumulator_value: Scalar = 0,
    eps: ScalarOrSchedule = 1e-10,
    foreach: bool | None = None,
    *,
    maximize: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    mask: Mask | None = None,
) -> Transformation:
    """Adagrad, with `eps` outside the root and a rate that can fall.

        s ← s + g²
        p ← p - lr/(1 + (t - 1)·lr_decay)·g / (√s + eps)

    Args:
        lr_decay: How fast the rate falls with t.
        initial_accumulator_value: The first s.
        eps: Keeps the denominator above zero.
    """
    refuse_cycling(lr, "Adagrad")
    rule = rules.adagrad(initial_accumulator_value, eps, eps_in_sqrt=False, lr_decay=lr_decay)
    return preset(rule, lr, weight_decay, mask, maximize, lazy=checks.is_zero(weight_decay))


@transformation
def RMSprop(
    lr: ScalarOrSchedule = 1e-2,
    alpha: ScalarOrSchedule = 0.99,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0,
    momentum: ScalarOrSchedule = 0,
    centered: bool = False,
    capturable: bool = False,
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    *,
    mask: Mask | None = None,
) -> Transformation:
    """RMSProp, with `eps` outside the root and the rate outside the momentum.

        b ← momentum·b + g / (√v + eps)
        p ← p - lr·b

    Args:
        alpha: The decay of v and m.
        eps: Keeps the denominator above zero.
        momentum: The decay of b.
        centered: Whether to use v - m² for v.
    """
    rule = rules.rmsprop(
        checks.scheduled("alpha", alpha, "[0, 1]"),
        eps,
        eps_in_sqrt=False,
        centered=centered,
        momentum=momentum_with(lr, optional_momentum(momentum)),
        rate_inside=False,
    )
    return preset(rule, lr, weight_decay, mask, maximize)
