"""PyTorch's optimizers that look at whole matrices: Adafactor and Muon."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from optx import rules
from optx.arrays.numerics import is_inexact
from optx.base import checks, trees
from optx.base.checks import Scalar, ScalarOrSchedule
from optx.base.masks import Mask
from optx.base.values import Transformation, transformation
from optx.compat.arguments import pair
from optx.compat.torch.preset import preset
from optx.compat.torch.scheduler import cycled, refuse_cycling


@transformation
def Adafactor(
    lr: ScalarOrSchedule = 1e-2,
    beta2_decay: Scalar = -0.8,
    eps: Sequence[Scalar | None] = (None, 1e-3),
    d: Scalar = 1.0,
    weight_decay: ScalarOrSchedule = 0.0,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
    mask: Mask | None = None,
) -> Transformation:
    """p ← p - min(lr, 1/√t)·max(eps[1], rms(p))·u / max(1, rms(u)/d) - lr·weight_decay·p.

    u = g / max(√V, eps[0]), where V averages g² with the decay 1 - t^beta2_decay and is factored
    over the last two axes. An `eps[0]` of None is float32's epsilon, or float64's for such leaves.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import torch
        >>> tx, params = torch.Adafactor(lr=0.5), jnp.array([2.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-1.0, 1.0]
    """
    refuse_cycling(lr, "Adafactor")
    floor, least_scale = pair("eps", eps, "(None, 1e-3)")
    rule = rules.adafactor(
        -checks.number("beta2_decay", beta2_decay, "(-inf, 0]"),
        0.0,
        checks.number("d", d, "[1, inf]"),
        checks.number("eps[1]", least_scale),
        axes="last",
        min_dim_size_to_factor=0,
        floor="dtype" if floor is None else checks.number("eps[0]", floor),
        relative_step=True,
    )
    return preset(rule, lr, weight_decay, mask, maximize, decoupled_weight_decay=True)


@transformation
def Muon(
    lr: ScalarOrSchedule = 1e-3,
    weight_decay: ScalarOrSchedule = 0.1,
    momentum: ScalarOrSchedule = 0.95,
    nesterov: bool = True,
    ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315),
    eps: Scalar = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    mask: Mask | None = None,
    transposed: bool = False,
) -> Transformation:
    """p ← p - lr·(k·orthogonalize(momentum·m + (1 - momentum)·g) + weight_decay·p).

    k = √max(1, outputs/inputs), or 0.2·√max(outputs, inputs) if `adjust_lr_fn` is
    `"match_rms_adamw"`. A leaf is read as torch stores it, (outputs, inputs); for Flax's kernels,
    which are (inputs, outputs), pass `transposed=True`. As in torch, every leaf must be a matrix,
    so give the others to `AdamW` with `optx.groups`. torch orthogonalizes in bfloat16, and the two
    agree only as far as its rounding allows.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import torch
        >>> tx, params = torch.Muon(lr=1.0), jnp.zeros((2, 2))
        >>> updates, _ = tx.update(jnp.diag(jnp.array([3.0, -4.0])), tx.init(params), params)
        >>> [round(x, 1) for x in jnp.diag(updates).tolist()]
        [-0.7, 1.1]
    """
    checks.choice("adjust_lr_fn", adjust_lr_fn, (None, "original", "match_rms_adamw"))
    if not isinstance(ns_coefficients, Sequence) or len(ns_coefficients) != 3:
        raise TypeError(f"ns_coefficients is {ns_coefficients!r}; pass three numbers (a, b, c).")
    outputs = "columns" if checks.flag("transposed", transposed) else "rows"
    rule = rules.muon(
        cycled(lr, checks.scheduled("momentum", momentum, "[0, 1)")),
        nesterov=nesterov,
        quintics=[ns_coefficients] * checks.whole("ns_steps", ns_steps, 0),
        eps=eps,
        scale="rms" if adjust_lr_fn == "match_rms_adamw" else outputs,
    )
    tx = preset(rule, lr, weight_decay, mask, maximize=False, decoupled_weight_decay=True)

    def init(params: Any) -> Any:
        for path, leaf in zip(*trees.flatten(params)[:2], strict=True):
            if is_inexact(leaf) and np.ndim(leaf) != 2:
                raise ValueError(
                    f"torch's Muon takes only matrices, but {trees.show(path)} has the shape "
                    f"{np.shape(leaf)}; give it to AdamW with optx.groups, or use optx.muon."
                )
        return tx.init(params)

    return Transformation(init, tx.update)
