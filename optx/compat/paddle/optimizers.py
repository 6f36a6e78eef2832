"""Paddle's optimizers. `optx.compat.paddle` explains the notation and the shared arguments."""

from collections.abc import Callable
from typing import Any

from optx import engine, rules
from optx.base import checks, masks
from optx.base.checks import Scalar, ScalarOrSchedule
from optx.base.masks import Mask
from optx.base.values import Transformation, transformation
from optx.compat import shared_rules
from optx.compat.arguments import differs, in_order, refuse
from optx.compat.paddle.pieces import Regularizer
from optx.compat.paddle.preset import Clip, Decay, checked_clip, float32_only, preset


@transformation
def SGD(
    learning_rate: ScalarOrSchedule = 0.001,
    weight_decay: Decay = None,
    grad_clip: Clip = None,
    multi_precision: bool = False,
    name: str | None = None,
    *,
    mask: Mask | None = None,
) -> Transformation:
    """p ← p - lr·g.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import paddle
        >>> tx, params = paddle.SGD(0.5, weight_decay=paddle.L1Decay(1.0)), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-2.0, 2.5]
    """
    tx = preset(rules.momentum(), learning_rate, weight_decay, mask, grad_clip, lazy_is_exact=True)
    return float32_only(tx, multi_precision=multi_precision)


@transformation
def Momentum(
    learning_rate: ScalarOrSchedule = 0.001,
    momentum: ScalarOrSchedule = 0.9,
    use_nesterov: bool = False,
    weight_decay: Decay = None,
    grad_clip: Clip = None,
    multi_precision: bool = False,
    rescale_grad: float = 1.0,
    use_multi_tensor: bool = False,
    name: str | None = None,
    *,
    mask: Mask | None = None,
) -> Transformation:
    """b ← momentum·b + g; p ← p - lr·b, or p - lr·(g + momentum·b) with `use_nesterov`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import paddle
        >>> tx = paddle.Momentum(0.5, momentum=0.5, use_nesterov=True)
        >>> params = jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-2.25, 3.0]
    """
    if differs(rescale_grad, 1):
        reason = "which Paddle itself ignores on CPU"
        refuse("rescale_grad", rescale_grad, reason, "leave it out, or chain optx.scale in front")
    rule = shared_rules.momentum(momentum, use_nesterov)
    tx = preset(rule, learning_rate, weight_decay, mask, grad_clip)
    return float32_only(tx, multi_precision=multi_precision)


@transformation
def Adam(
    learning_rate: ScalarOrSchedule = 0.001,
    beta1: ScalarOrSchedule = 0.9,
    beta2: ScalarOrSchedule = 0.999,
    epsilon: ScalarOrSchedule = 1e-8,
    weight_decay: Decay = None,
    grad_clip: Clip = None,
    lazy_mode: bool = False,
    multi_precision: bool = False,
    use_multi_tensor: bool = False,
    amsgrad: bool = False,
    name: str | None = None,
    *,
    mask: Mask | None = None,
) -> Transformation:
    """p ← p - lr·(m/c1) / (√(v/c2) + epsilon).

    `amsgrad` uses the running maximum of v. With `lazy_mode`, a sparse gradient changes only its
    rows, decay included.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import paddle
        >>> tx = paddle.Adam(0.5, grad_clip=paddle.ClipGradByNorm(1.0))
        >>> params = jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.5, 0.5]
    """
    rule = shared_rules.paddle_adam(beta1, beta2, epsilon, amsgrad)
    lazy = checks.flag("lazy_mode", lazy_mode)
    tx = preset(rule, learning_rate, weight_decay, mask, grad_clip, lazy=lazy)
    return float32_only(tx, multi_precision=multi_precision)


@transformation
def AdamW(
    learning_rate: ScalarOrSchedule = 0.001,
    beta1: ScalarOrSchedule = 0.9,
    beta2: ScalarOrSchedule = 0.999,
    epsilon: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.01,
    use_lowprecision_moment: bool = False,
    lr_ratio: None = None,
    apply_decay_param_fun: Callable[[str], bool] | None = None,
    grad_clip: Clip = None,
    lazy_mode: bool = False,
    multi_precision: bool = False,
    amsgrad: bool = False,
    name: str | None = None,
    *,
    mask: Mask | None = None,
) -> Transformation:
    """The step of `Adam`, less lr·weight_decay·p.

    `apply_decay_param_fun` gets each leaf's path, such as `"params/Dense_0/bias"`, and says whether
    it decays.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import paddle
        >>> tx, params = paddle.AdamW(0.5, weight_decay=0.1), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.55, 0.6]
    """
    if lr_ratio is not None:
        remedy = "give each rate its own optimizer with optx.groups"
        refuse("lr_ratio", lr_ratio, "but there are no Paddle parameters to call it on", remedy)
    if mask is not None and apply_decay_param_fun is not None:
        refuse("mask", mask, "and apply_decay_param_fun is given too", "keep one of them")
    if isinstance(weight_decay, Regularizer):
        raise TypeError(
            f"weight_decay is {weight_decay!r}, but AdamW's decay is decoupled; pass the "
            "coefficient itself, or use Adam."
        )
    tx = engine.optimizer(
        shared_rules.paddle_adam(beta1, beta2, epsilon, amsgrad),
        checks.scheduled("learning_rate", learning_rate),
        weight_decay=checks.scheduled("weight_decay", weight_decay),
        mask=mask if apply_decay_param_fun is None else _mask(apply_decay_param_fun),
        decay="decoupled",
        lazy=checks.flag("lazy_mode", lazy_mode),
    )
    return float32_only(
        in_order(checked_clip(grad_clip), tx),
        multi_precision=multi_precision,
        use_lowprecision_moment=use_lowprecision_moment,
    )


@transformation
def Adadelta(
    learning_rate: ScalarOrSchedule = 0.001,
    epsilon: ScalarOrSchedule = 1e-6,
    rho: ScalarOrSchedule = 0.95,
    weight_decay: Decay = None,
    grad_clip: Clip = None,
    name: str | None = None,
    *,
    mask: Mask | None = None,
) -> Transformation:
    """p ← p - lr·d, with d = g·√((u + epsilon) / (v + epsilon)) and u the average of past d².

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import paddle
        >>> tx, params = paddle.Adadelta(1.0), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.004, 0.004]
    """
    rule = shared_rules.adadelta(rho, epsilon)
    return preset(rule, learning_rate, weight_decay, mask, grad_clip)


@transformation
def Adagrad(
    learning_rate: ScalarOrSchedule,
    epsilon: ScalarOrSchedule = 1e-6,
    weight_decay: Decay = None,
    grad_clip: Clip = None,
    name: str | None = None,
    initial_accumulator_value: Scalar = 0.0,
    *,
    mask: Mask | None = None,
) -> Transformation:
    """s ← s + g²; p ← p - lr·g / (√s + epsilon).

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import paddle
        >>> tx, params = paddle.Adagrad(0.5), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.5, 0.5]
    """
    epsilon = checks.scheduled("epsilon", epsilon)
    rule = rules.adagrad(initial_accumulator_value, epsilon, eps_in_sqrt=False)
    return preset(rule, learning_rate, weight_decay, mask, grad_clip, lazy_is_exact=True)


@transformation
def RMSProp(
    learning_rate: ScalarOrSchedule,
    rho: ScalarOrSchedule = 0.95,
    epsilon: ScalarOrSchedule = 1e-6,
    momentum: ScalarOrSchedule = 0.0,
    centered: bool = False,
    weight_decay: Decay = None,
    grad_clip: Clip = None,
    name: str | None = None,
    *,
    mask: Mask | None = None,
) -> Transformation:
    """b ← momentum·b + lr·g / √(v + epsilon); p ← p - b. `centered` uses v - m² for v.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import paddle
        >>> tx, params = paddle.RMSProp(0.5, rho=0.75), jnp.array([1.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-1.0, 1.0]
    """
    rule = shared_rules.rmsprop(rho, epsilon, momentum, centered)
    return preset(rule, learning_rate, weight_decay, mask, grad_clip)


def _mask(decays: Any) -> Callable[[Any], Any]:
    if not callable(decays):
        raise TypeError(f"apply_decay_param_fun is {decays!r}; pass a function of a leaf's path.")
    return masks.mask_where(lambda path, leaf: decays(path))
