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
    """PyTorch's Adam.

        p ← p - lr·(m/c1) / (√(v/c2) + eps)

    Args:
        betas: The decays of m and v.
        eps: Keeps the denominator above zero.
        amsgrad: Whether to use the running maximum of v.
        decoupled_weight_decay: Whether to decay as `AdamW` does.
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
    """`Adam` with decoupled weight decay: each step also takes off lr·weight_decay·p.

    The arguments are those of `Adam`.

    Examples:
        A zero gradient leaves only the decay, whose default is 100 times Optax's.

        >>> import jax.numpy as jnp
        >>> from optx.compat import torch
        >>> tx, params = torch.AdamW(lr=1.0), jnp.ones(1)
        >>> print(tx.update(jnp.zeros(1), tx.init(params), params)[0])
        [-0.01]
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
    """Adam with a fading maximum of |g| as its denominator.

        u ← max(betas[1]·u, |g| + eps)
        p ← p - lr·(m/c1) / u

    Args:
        betas: The decays of m and u.
        eps: Keeps the denominator above zero.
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
    """Adam with Nesterov's momentum, warmed up as in Dozat's paper.

        µ(t) = betas[0]·(1 - 0.96^(t·momentum_decay)/2), and P(t) = µ(1)···µ(t)
        p ← p - lr·[µ(t+1)·m / (1 - P(t+1)) + (1 - µ(t))·g / (1 - P(t))] / (√(v/c2) + eps)

    Args:
        betas: The decays of m and v.
        eps: Keeps the denominator above zero.
        momentum_decay: How fast µ rises to `betas[0]`.
        decoupled_weight_decay: Whether to decay as `AdamW` does.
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
    """Rectified Adam, which needs no warm-up.

        p ← p - lr·r·(m/c1)·√c2 / (√v + eps), or p - lr·m/c1 until v averages over 5 steps

    `optx.radam` defines the rectifier r.

    Args:
        betas: The decays of m and v.
        eps: Keeps the denominator above zero.
        decoupled_weight_decay: Whether to decay as `AdamW` does.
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
    """Adam on only the rows that a sparse gradient lists, for embedding tables.

        p ← p - lr·(m/c1)·√c2 / (√v + eps)

    A dense gradient, which torch refuses, lists every row. The arguments are those of `Adam`.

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
