"""The optimizers of the `adabound` package for PyTorch (Luo et al., 2019)."""

from optx.base import checks
from optx.base.checks import ScalarOrSchedule
from optx.base.masks import Mask
from optx.base.values import Transformation, transformation
from optx.compat.arguments import Betas
from optx.compat.torch.scheduler import Scheduler, cycled_betas
from optx.engine.transform import Decay
from optx.optimizers._adabound import adabound_optimizer

__all__ = ["AdaBound", "AdaBoundW"]


@transformation
def AdaBound(
    lr: ScalarOrSchedule = 1e-3,
    betas: Betas = (0.9, 0.999),
    final_lr: ScalarOrSchedule = 0.1,
    gamma: ScalarOrSchedule = 1e-3,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0,
    amsbound: bool = False,
    *,
    mask: Mask | None = None,
) -> Transformation:
    """p ← p - m·clip(lr·√c2/c1 / (√v + eps), F·(1 - 1/(gamma·t + 1)), F·(1 + 1/(gamma·t))).

    m and v are Adam's averages, of g + weight_decay·p, and c = 1 - beta^t. F = final_lr·lr/lr₀,
    where lr₀ is the base rate of a `compat.torch` scheduler, or any other schedule's first value.
    `amsbound` uses the running maximum of v.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import adabound
        >>> tx, params = adabound.AdaBound(lr=0.5), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.5, 0.5]
    """
    return _optimizer(lr, betas, final_lr, gamma, eps, weight_decay, mask, amsbound, "coupled")


@transformation
def AdaBoundW(
    lr: ScalarOrSchedule = 1e-3,
    betas: Betas = (0.9, 0.999),
    final_lr: ScalarOrSchedule = 0.1,
    gamma: ScalarOrSchedule = 1e-3,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0,
    amsbound: bool = False,
    *,
    mask: Mask | None = None,
) -> Transformation:
    """The step of `AdaBound` on g alone, less weight_decay·p. The rate doesn't scale the decay.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import adabound
        >>> tx, params = adabound.AdaBoundW(lr=0.5, weight_decay=0.1), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.6, 0.7]
    """
    return _optimizer(lr, betas, final_lr, gamma, eps, weight_decay, mask, amsbound, "unscaled")


def _optimizer(
    lr: ScalarOrSchedule,
    betas: Betas,
    final_lr: ScalarOrSchedule,
    gamma: ScalarOrSchedule,
    eps: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule,
    mask: Mask | None,
    amsbound: bool,
    decay: Decay,
) -> Transformation:
    return adabound_optimizer(
        checks.scheduled("lr", lr),
        lr.lr if isinstance(lr, Scheduler) else None,
        (final_lr, *cycled_betas(lr, betas), checks.scheduled("gamma", gamma, "(0, 1)"), eps),
        amsbound,
        "lr is 0; pass a positive rate, or a warm-up as torch.LambdaLR(peak, factor)",
        weight_decay=checks.scheduled("weight_decay", weight_decay),
        mask=mask,
        decay=decay,
    )
