"""MegEngine's optimizers. They are PyTorch's, but for some defaults and Adagrad's epsilon.

m and v are moving averages of g and g², and c = 1 - beta^t, where t counts a leaf's own gradients.
`weight_decay` adds weight_decay·p to g, except in `AdamW`.
"""

from optx import rules
from optx.base.checks import ScalarOrSchedule
from optx.base.masks import Mask
from optx.base.values import Transformation, transformation
from optx.compat import torch
from optx.compat.arguments import Betas
from optx.compat.torch.preset import preset

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW"]


@transformation
def SGD(
    lr: ScalarOrSchedule,
    momentum: ScalarOrSchedule = 0.0,
    nesterov: bool = False,
    weight_decay: ScalarOrSchedule = 0.0,
    *,
    mask: Mask | None = None,
) -> Transformation:
    """Gradient descent, with optional momentum.

        b ← momentum·b + g
        p ← p - lr·b, or p - lr·(g + momentum·b) with `nesterov`

    Args:
        momentum: The decay of b.
        nesterov: Whether to use Nesterov's momentum.
    """
    return torch.SGD(lr, momentum, weight_decay=weight_decay, nesterov=nesterov, mask=mask)


@transformation
def Adam(
    lr: ScalarOrSchedule,
    betas: Betas = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    *,
    mask: Mask | None = None,
) -> Transformation:
    """PyTorch's Adam, with no default rate.

        p ← p - lr·(m/c1) / (√(v/c2) + eps)

    Args:
        betas: The decays of m and v.
        eps: Keeps the denominator above zero.
    """
    return torch.Adam(lr, betas, eps, weight_decay, mask=mask)


@transformation
def AdamW(
    lr: ScalarOrSchedule,
    betas: Betas = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-2,
    *,
    mask: Mask | None = None,
) -> Transformation:
    """`Adam` with decoupled weight decay: each step also takes off lr·weight_decay·p.

    The arguments are those of `Adam`.
    """
    return torch.AdamW(lr, betas, eps, weight_decay, mask=mask)


@transformation
def Adadelta(
    lr: ScalarOrSchedule = 1.0,
    rho: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-6,
    weight_decay: ScalarOrSchedule = 0.0,
    *,
    mask: Mask | None = None,
) -> Transformation:
    """Adadelta as published.

        d = g·√((u + eps) / (v + eps)), where u averages past d²
        p ← p - lr·d

    Args:
        rho: The decay of the averages.
        eps: Keeps the denominator above zero.
    """
    return torch.Adadelta(lr, rho, eps, weight_decay, mask=mask)


@transformation
def Adagrad(
    lr: ScalarOrSchedule = 1e-2,
    lr_decay: ScalarOrSchedule = 0.0,
    eps: ScalarOrSchedule = 1e-10,
    weight_decay: ScalarOrSchedule = 0.0,
    *,
    mask: Mask | None = None,
) -> Transformation:
    """Adagrad with `eps` inside the root, where PyTorch has it outside.

        s ← s + g²
        p ← p - lr/(1 + (t - 1)·lr_decay)·g / √(s + eps)

    Args:
        lr_decay: How fast the rate falls with t.
        eps: Keeps the denominator above zero.

    Examples:
        That damps a small gradient, on which PyTorch would step by the whole rate.

        >>> import jax.numpy as jnp
        >>> from optx.compat import megengine
        >>> tx, params = megengine.Adagrad(lr=1.0), jnp.zeros(())
        >>> print(f"{tx.update(jnp.array(1e-6), tx.init(params), params)[0]:.1f}")
        -0.1
    """
    return preset(
        rules.adagrad(0.0, eps, lr_decay=lr_decay), lr, weight_decay, mask, maximize=False
    )
