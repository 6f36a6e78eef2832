"""PyTorch's schedulers, as functions of k, the number of times that `scheduler.step()` was called.

The base rate `lr` stands where torch takes the optimizer. `last_epoch` must stay -1: the step
count is in the optimizer's state, so restoring that resumes the schedule.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optx.arrays.numerics import safe_divide
from optx.base import checks
from optx.base.checks import Scalar
from optx.base.values import schedule
from optx.compat import curves
from optx.compat.arguments import differs, refuse
from optx.compat.torch.scheduler import Scheduler, base_rate, cycled


@schedule
def LambdaLR(lr: Scalar, /, lr_lambda: Callable[[Any], Any], last_epoch: int = -1) -> Scheduler:
    """lr·lr_lambda(k). The step k is a JAX integer, so write the function with `jax.numpy`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optx.compat import torch
        >>> schedule = torch.LambdaLR(0.5, lambda k: jnp.minimum((k + 1) / 2, 1))
        >>> [float(schedule(k)) for k in range(3)]
        [0.25, 0.5, 0.5]
    """
    lr = base_rate(lr, last_epoch)
    if not callable(lr_lambda):
        raise TypeError(
            f"lr_lambda is {lr_lambda!r}; pass one function of the step. For a function for each "
            "group, use optx.groups."
        )

    def rate(step: Any) -> Array:
        try:
            with jax.numpy_dtype_promotion("standard"):
                return lr * jnp.asarray(lr_lambda(step), float)
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                "lr_lambda needs the step's value, which a compiled step doesn't know. Write it "
                "with jax.numpy: jnp.where for if, jnp.minimum for min, jnp.cos for math.cos."
            ) from error

    return Scheduler(rate, lr)


@schedule
def ConstantLR(
    lr: Scalar, /, factor: Scalar = 1 / 3, total_iters: int = 5, last_epoch: int = -1
) -> Scheduler:
    """lr·factor for `total_iters` steps, and lr from then on.

    As in torch, the factor stays for good if `total_iters` has a fraction or is 0.

    Examples:
        >>> from optx.compat import torch
        >>> [float(torch.ConstantLR(1.0, 0.5, total_iters=2)(k)) for k in range(4)]
        [0.5, 0.5, 1.0, 1.0]
    """
    lr, total = base_rate(lr, last_epoch), checks.number("total_iters", total_iters)
    early, ends = lr * checks.number("factor", factor, "[0, 1]"), (total > 0) & (total % 1 == 0)
    return Scheduler(curves.of_step(lambda k: jnp.where(ends & (k >= total), lr, early)), lr)


@schedule
def StepLR(lr: Scalar, /, step_size: int, gamma: Scalar = 0.1, last_epoch: int = -1) -> Scheduler:
    """lr·gamma^⌊k/step_size⌋.

    Examples:
        >>> from optx.compat import torch
        >>> [round(float(torch.StepLR(1.0, 2)(k)), 3) for k in range(5)]
        [1.0, 1.0, 0.1, 0.1, 0.01]
    """
    lr, gamma = base_rate(lr, last_epoch), checks.number("gamma", gamma)
    size = checks.number("step_size", step_size, "(0, inf)")
    if differs(size % 1, 0):
        refuse("step_size", step_size, "and torch decays only on exact multiples", "round it")
    return Scheduler(curves.of_step(lambda k: lr * curves.power(gamma, k // size)), lr)


@schedule
def MultiStepLR(
    lr: Scalar, /, milestones: Iterable[int], gamma: Scalar = 0.1, last_epoch: int = -1
) -> Scheduler:
    """lr·gamma^n, where n counts the milestones at or before k. A repeated one counts twice.

    Examples:
        >>> from optx.compat import torch
        >>> [round(float(torch.MultiStepLR(1.0, [1, 3], 0.5)(k)), 3) for k in range(4)]
        [1.0, 0.5, 0.5, 0.25]
    """
    lr, gamma = base_rate(lr, last_epoch), checks.number("gamma", gamma)
    marks = sorted(_milestones(milestones))

    def rate(k: Array) -> Array:
        return lr * curves.power(gamma, curves.reached(k, marks).astype(k.dtype))

    return Scheduler(curves.of_step(rate), lr)


@schedule
def ExponentialLR(lr: Scalar, /, gamma: Scalar, last_epoch: int = -1) -> Scheduler:
    """lr·gamma^k.

    Examples:
        >>> from optx.compat import torch
        >>> [round(float(torch.ExponentialLR(1.0, 0.5)(k)), 3) for k in range(3)]
        [1.0, 0.5, 0.25]
    """
    return StepLR(lr, 1, gamma, last_epoch)


@schedule
def LinearLR(
    lr: Scalar,
    /,
    start_factor: Scalar = 1 / 3,
    end_factor: Scalar = 1.0,
    total_iters: int = 5,
    last_epoch: int = -1,
) -> Scheduler:
    """lr times a factor that goes from `start_factor` to `end_factor` in `total_iters` steps.

    As in torch, the factor stops changing at the last whole step, short of its end if
    `total_iters` has a fraction or is 0.

    Examples:
        >>> from optx.compat import torch
        >>> [float(torch.LinearLR(1.0, 0.5, total_iters=2)(k)) for k in range(4)]
        [0.5, 0.75, 1.0, 1.0]
    """
    lr, total = base_rate(lr, last_epoch), checks.number("total_iters", total_iters)
    start = lr * checks.number("start_factor", start_factor, "(0, 1]")
    end = lr * checks.number("end_factor", end_factor, "[0, 1]")

    def rate(k: Array) -> Array:
        return curves.linear(start, end, safe_divide(jnp.minimum(k, total // 1), total))

    return Scheduler(curves.of_step(rate), lr)


@schedule
def PolynomialLR(
    lr: Scalar, /, total_iters: int = 5, power: Scalar = 1.0, last_epoch: int = -1
) -> Scheduler:
    """lr·(1 - k/total_iters)^power, which stops changing at the last whole step.

    Examples:
        >>> from optx.compat import torch
        >>> [float(torch.PolynomialLR(1.0, 2, power=2)(k)) for k in range(4)]
        [1.0, 0.25, 0.0, 0.0]
    """
    lr, total = base_rate(lr, last_epoch), checks.number("total_iters", total_iters, "(0, inf)")
    power = checks.number("power", power)

    def rate(k: Array) -> Array:
        return curves.polynomial(lr, 0.0, jnp.minimum(k, total // 1), total, power)

    return Scheduler(curves.of_step(rate), lr)


@schedule
def CosineAnnealingLR(
    lr: Scalar, /, T_max: int, eta_min: Scalar = 0.0, last_epoch: int = -1
) -> Scheduler:
    """eta_min + (lr - eta_min)·(1 + cos(π·k/T_max))/2, which rises again after `T_max`.

    Examples:
        >>> from optx.compat import torch
        >>> [round(float(torch.CosineAnnealingLR(1.0, 2)(k)), 3) for k in range(4)]
        [1.0, 0.5, 0.0, 0.5]
    """
    lr, floor = base_rate(lr, last_epoch), checks.number("eta_min", eta_min)
    total = checks.number("T_max", T_max, "(0, inf)")
    return Scheduler(
        curves.of_step(lambda k: curves.cosine(lr, floor, k % (2 * total) / total)), lr
    )


@schedule
def CosineAnnealingWarmRestarts(
    lr: Scalar, /, T_0: int, T_mult: int = 1, eta_min: Scalar = 0.0, last_epoch: int = -1
) -> Scheduler:
    """Half a cosine from lr to `eta_min`, again and again; cycle i lasts T_0·T_mult^i steps.

    Examples:
        >>> from optx.compat import torch
        >>> [round(float(torch.CosineAnnealingWarmRestarts(1.0, 2, 2)(k)), 2) for k in range(7)]
        [1.0, 0.5, 1.0, 0.85, 0.5, 0.15, 1.0]
    """
    lr, floor = base_rate(lr, last_epoch), checks.number("eta_min", eta_min)
    first, growth = checks.whole("T_0", T_0), checks.whole("T_mult", T_mult)
    return Scheduler(
        curves.of_step(lambda k: curves.cosine(lr, floor, curves.restarts(k, first, growth)[1])), lr
    )


@schedule
def SequentialLR(
    lr: Scalar,
    /,
    schedulers: Sequence[Callable[[Any], Any]],
    milestones: Iterable[int],
    last_epoch: int = -1,
) -> Scheduler:
    """Each scheduler in turn; the next takes over at each milestone, counting from 0 again.

    In torch they all share one optimizer, so each needs the base rate `lr`. One of them may cycle
    momentum, which holds its first value before that stage and its last value after it.

    Examples:
        >>> from optx.compat import torch
        >>> stages = [torch.LinearLR(1.0, 0.5, total_iters=2), torch.ExponentialLR(1.0, 0.5)]
        >>> [round(float(torch.SequentialLR(1.0, stages, [2])(k)), 3) for k in range(4)]
        [0.5, 0.75, 1.0, 0.5]
    """
    lr, marks = base_rate(lr, last_epoch), _milestones(milestones)
    if not isinstance(schedulers, Sequence) or not all(map(callable, schedulers)):
        raise TypeError(f"schedulers is {schedulers!r}; pass a list of schedules.")
    if len(marks) != len(schedulers) - 1 or marks != sorted(marks):
        reason = f"with {len(schedulers)} schedulers"
        refuse("milestones", marks, reason, "pass one fewer than that, in rising order")
    for i, stage in enumerate(schedulers):
        _check_shared_rate(f"The base rate of schedulers[{i}]", stage, lr)
    rate = curves.of_step(optax.join_schedules(list(schedulers), marks))
    cycling = [i for i, stage in enumerate(schedulers) if cycled(stage, None) is not None]
    if not cycling:
        return Scheduler(rate, lr)
    if len(cycling) > 1:
        where = f"in the schedulers at {cycling}"
        refuse("cycle_momentum", True, where, "pass cycle_momentum=False to all but one")
    momentum = cycled(schedulers[cycling[0]], None)
    start, end = [0, *marks, jnp.inf][cycling[0] : cycling[0] + 2]
    held = curves.of_step(lambda k: momentum(jnp.clip(k - start, 0, max(end - start - 1, 0))))
    return Scheduler(rate, lr, held)


def _check_shared_rate(name: str, stage: Any, lr: Scalar) -> None:
    if not isinstance(stage, Scheduler):
        return
    # In torch, a scheduler that sets its own base rate changes the other stages' too, in a way
    # that depends on the order in which they were constructed.
    own = stage.lr if stage.own_lr is None else stage.own_lr
    if isinstance(own, float) and isinstance(lr, float) and abs(own - lr) > 1e-9 * lr:
        remedy = (
            "make them equal (OneCycleLR's is max_lr/div_factor and CyclicLR's is base_lr), or "
            "join independent stages with optax.join_schedules"
        )
        refuse(name, own, f"but lr is {lr}", remedy)


def _milestones(milestones: Any) -> list[int]:
    if isinstance(milestones, str) or not isinstance(milestones, Iterable):
        raise TypeError(f"milestones is {milestones!r}; pass a list of steps.")
    # torch compares milestones with the step for equality, so 30.0 works and 30.5 never fires.
    marks = [int(x) if isinstance(x, float) and x.is_integer() else x for x in milestones]
    return [checks.whole(f"milestones[{i}]", x, 0) for i, x in enumerate(marks)]
