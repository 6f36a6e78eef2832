"""PyTorch's Adam family. `optx.compat.torch` explains the notation and the shared arguments."""

from optx import rules
from optx.base.checks import Scalar, ScalarOrSchedule
from optx.base.masks import Mask
from optx.base.values import Transformation, transformation
from optx.compat.arguments import Betas, amsgrad_form
from optx.compat.torch.preset import preset
from optx.compat.torch.scheduler import cycled_betas


@transformation
def Adam(
    lr: ScalarOrSchedule = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0,
    amsgrad: bool = False,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    decoupled_weight_decay: bool = False,
    mask: Mask | None = None,
) -> Transformation:
    """p ← p - lr·(m/c1) / (√(v/c2) + eps). `amsgrad` uses the running maximum of v.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import torch
        >>> tx, params = torch.Adam(lr=torch.StepLR(0.5, step_size=10)), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.5, 0.5]
    """
    b1, b2 = cycled_betas(lr, betas)
    rule = rules.adam(b1, b2, eps, amsgrad=amsgrad_form(amsgrad), exact_correction=True)
    return preset(rule, lr, weight_decay, mask, maximize, decoupled_weight_decay)


@transformation
def AdamW(
    lr: ScalarOrSchedule = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    mask: Mask | None = None,
) -> Transformation:
    """The step of `Adam`, less lr·weight_decay·p.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import torch
        >>> tx, params = torch.AdamW(lr=0.5, weight_decay=0.1), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.55, 0.6]
    """
    return Adam(
        lr,
        betas,
        eps,
        weight_decay,
        amsgrad,
        maximize=maximize,
        decoupled_weight_decay=True,
        mask=mask,
    )


@transformation
def Adamax(
    lr: ScalarOrSchedule = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0,
    foreach: bool | None = None,
    *,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
    mask: Mask | None = None,
) -> Transformation:
    """u ← max(beta2·u, |g| + eps); p ← p - lr·(m/c1) / u.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import torch
        >>> tx, params = torch.Adamax(lr=0.5), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.5, 0.5]
    """
    return preset(rules.adamax(*cycled_betas(lr, betas), eps), lr, weight_decay, mask, maximize)


@transformation
def NAdam(
    lr: ScalarOrSchedule = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0,
    momentum_decay: Scalar = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
    capturable: bool = False,
    differentiable: bool = False,
    mask: Mask | None = None,
) -> Transformation:
    """p ← p - lr·[µ(t+1)·m / (1 - P(t+1)) + (1 - µ(t))·g / (1 - P(t))] / (√(v/c2) + eps).

    µ(t) = beta1·(1 - 0.96^(t·momentum_decay)/2), and P(t) = µ(1)···µ(t).

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import torch
        >>> tx, params = torch.NAdam(lr=0.5), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.528, 0.528]
    """
    rule = rules.nadam(*cycled_betas(lr, betas), eps, momentum_decay)
    return preset(rule, lr, weight_decay, mask, maximize, decoupled_weight_decay)


@transformation
def RAdam(
    lr: ScalarOrSchedule = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0,
    decoupled_weight_decay: bool = False,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
    capturable: bool = False,
    differentiable: bool = False,
    mask: Mask | None = None,
) -> Transformation:
    """p ← p - lr·r·(m/c1)·√c2 / (√v + eps), or p - lr·m/c1 until v averages over 5 steps.

    `optx.rules.radam` defines the rectifier r.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import torch
        >>> tx, params = torch.RAdam(lr=0.5), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-1.5, 2.0]
    """
    rule = rules.radam(*cycled_betas(lr, betas), eps)
    return preset(rule, lr, weight_decay, mask, maximize, decoupled_weight_decay)


@transformation
def SparseAdam(
    lr: ScalarOrSchedule = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    maximize: bool = False,
) -> Transformation:
    """p ← p - lr·(m/c1)·√c2 / (√v + eps), on the rows that a sparse gradient lists.

    A dense gradient, which torch refuses, lists every row.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> from optx.compat import torch
        >>> tx, table = torch.SparseAdam(lr=0.5), jnp.ones((3, 1))
        >>> grad = optx.IndexedSlices(jnp.ones((1, 1)), jnp.array([2]), table.shape)
        >>> updates, _ = tx.update(grad, tx.init(table), table)
        >>> [round(x, 3) for x in updates.to_dense().ravel().tolist()]
        [0.0, 0.0, -0.5]
    """
    b1, b2 = cycled_betas(lr, betas)
    rule = rules.adam(b1, b2, eps, eps_before_correction=True, exact_correction=True)
    return preset(rule, lr, 0, None, maximize, lazy=True)
