"""transformers' Adafactor."""

from collections.abc import Sequence

import jax.numpy as jnp

from optx import engine, rules
from optx.base import checks
from optx.base.checks import Scalar, ScalarOrSchedule, Schedule
from optx.base.masks import Mask
from optx.base.values import Transformation, transformation
from optx.compat import curves
from optx.compat.arguments import pair, refuse
from optx.compat.torch.matrix import factoring_as_torch
from optx.compat.torch.scheduler import refuse_cycling

_LARGEST_RATE = 1e-2
_WARMUP_SLOPE = 1e-6


@transformation
def Adafactor(
    lr: ScalarOrSchedule | None = None,
    eps: Sequence[Scalar] = (1e-30, 1e-3),
    clip_threshold: Scalar = 1.0,
    decay_rate: Scalar = -0.8,
    beta1: ScalarOrSchedule | None = None,
    weight_decay: ScalarOrSchedule = 0.0,
    scale_parameter: bool = True,
    relative_step: bool = True,
    warmup_init: bool = False,
    *,
    mask: Mask | None = None,
    as_stored: bool = False,
) -> Transformation:
    """transformers' Adafactor, which by default chooses its own rate.

        u = g/√V
        p ← p - r·u / max(1, rms(u)/clip_threshold) - r·weight_decay·p

    V averages g² + eps[0], and is factored over the last two axes of a leaf.
    `Trainer` passes an `lr`, and turns off both `relative_step` and `scale_parameter`.

    Args:
        lr: r, a number or a schedule. Leave it None with `relative_step`.
        eps: What is added to g², and the least rms(p).
        clip_threshold: The largest rms(u).
        decay_rate: V's decay is 1 - t^decay_rate.
        beta1: The decay of an average of the first term, or None to keep none.
        weight_decay: Decoupled decay.
        scale_parameter: Whether to multiply r by max(eps[1], rms(p)).
        relative_step: Whether r is min(0.01, 1/√t). `optx.metrics` then reports only the 0.01.
        warmup_init: With `relative_step`, puts 1e-6·t for 0.01. `optx.metrics` reports 1e-6.
        as_stored: As in `torch.Adafactor`, whether to accept a Flax `kernel` with more axes.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import transformers
        >>> tx, params = transformers.Adafactor(), jnp.array([2.0, -2.0])
        >>> updates, _ = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> [round(x, 3) for x in updates.tolist()]
        [-0.02, 0.02]
    """
    relative = checks.flag("relative_step", relative_step)
    warms = checks.flag("warmup_init", warmup_init)
    if relative != (lr is None):
        remedy = "pass either a rate and relative_step=False, or neither"
        refuse("lr", lr, f"and relative_step is {relative}", remedy)
    if warms and not relative:
        refuse("warmup_init", True, "but relative_step is False", "warm up with a schedule as lr")
    refuse_cycling(lr, "Adafactor")
    added, least_scale = pair("eps", eps, "(1e-30, 1e-3)")
    least_scale = checks.number("eps[1]", least_scale)
    rule = rules.adafactor(
        -checks.number("decay_rate", decay_rate, "(-inf, 0]"),
        checks.number("eps[0]", added),
        checks.number("clip_threshold", clip_threshold, "(0, inf]"),
        least_scale if checks.flag("scale_parameter", scale_parameter) else None,
        None if beta1 is None else checks.scheduled("beta1", beta1, "[0, 1]"),
        axes="last",
        min_dim_size_to_factor=0,
        relative_step=relative,
        warmup_init=warms,
        scaled_decay=True,
    )
    own_rate = _WARMUP_SLOPE if warms else _LARGEST_RATE
    tx = engine.optimizer(
        rule,
        own_rate if relative else checks.scheduled("lr", lr),
        weight_decay=checks.scheduled("weight_decay", weight_decay),
        mask=mask,
        rounding="nearest",
    )
    return factoring_as_torch(tx, as_stored)


def relative_rate(warmup_init: bool) -> Schedule:
    """The rate that `Adafactor` chooses under `relative_step`, for a leaf that misses no step."""
    return curves.of_step(
        lambda k: jnp.minimum(
            _WARMUP_SLOPE * (k + 1) if warmup_init else _LARGEST_RATE, (k + 1) ** -0.5
        )
    )
