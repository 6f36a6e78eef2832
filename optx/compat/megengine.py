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
    """b ← momentum·b + g; p ← p - lr·b, or p - lr·(g + momentum·b) with `nesterov`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import megengine
        >>> tx, params = megengine.SGD(lr=0.5, momentum=0.9), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-1.5, 2.0]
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
    """p ← p - lr·(m/c1) / (√(v/c2) + eps).

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import megengine
        >>> tx, params = megengine.Adam(lr=0.5), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.5, 0.5]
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
    """The step of `Adam`, less lr·weight_decay·p.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import megengine
        >>> tx, params = megengine.AdamW(lr=0.5, weight_decay=0.1), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.55, 0.6]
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
    """p ← p - lr·d, with d = g·√((u + eps) / (v + eps)) and u the average of past d².

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import megengine
        >>> tx, params = megengine.Adadelta(), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.003, 0.003]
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
    """s ← s + g²; p ← p - lr/(1 + (t - 1)·lr_decay)·g / √(s + eps).

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import megengine
        >>> tx, params = megengine.Adagrad(lr=0.5), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.5, 0.5]
    """
    return preset(
        rules.adagrad(0.0, eps, lr_decay=lr_decay), lr, weight_decay, mask, maximize=False
    )
