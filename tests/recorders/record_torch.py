"""Records PyTorch. Needs `pip install torch==2.13.0 numpy`."""

from collections import namedtuple
from unittest import mock

import problem
import torch

OPTIMIZERS = ["SGD", "Adam", "AdamW", "Adadelta", "Adagrad", "RMSprop", "Adamax", "NAdam", "RAdam"]
OTHERS = ["SparseAdam", "Adafactor", "Muon"]
SCHEDULES = ["StepLR", "MultiStepLR", "ExponentialLR", "LinearLR", "PolynomialLR", "CyclicLR"]
SCHEDULES += ["CosineAnnealingLR", "CosineAnnealingWarmRestarts", "OneCycleLR", "SequentialLR"]
SCHEDULES += ["ConstantLR", "LambdaLR"]

ONE_CYCLE = "OneCycleLR(0.1, max_lr=0.05, total_steps=24)"
CYCLIC = "CyclicLR(0.1, base_lr=0.01, max_lr=0.05, step_size_up=4)"
WARM_CYCLIC = (
    "SequentialLR(0.01, [LinearLR(0.01), CyclicLR(0.01, 0.01, 0.05, 4), ExponentialLR(0.01, 0.9)],"
    " [5, 16])"
)
DECAYED = [f"{n}(lr={problem.strong_rate(n)}, weight_decay=0.3)" for n in OPTIMIZERS]
RUNS = {
    "dense": [
        *(f"{name}()" for name in OPTIMIZERS),
        *(recipe.replace("0.3)", "0.3, maximize=True)") for recipe in DECAYED),
        *(f"{name}(lr={ONE_CYCLE})" for name in OPTIMIZERS if name not in ("Adadelta", "Adagrad")),
        "SGD(lr=varying(0.05), momentum=0.9)",
        "SGD(lr=varying(0.05), momentum=0.8, nesterov=True, weight_decay=0.1, foreach=True)",
        "SGD(lr=0.05, momentum=0.9, dampening=0.4)",
        "SGD(lr=0.05, dampening=0.4)",
        f"SGD(lr={CYCLIC}, momentum=0.5, nesterov=True)",
        f"SGD(lr={CYCLIC}, dampening=0.3)",
        f"SGD(lr={WARM_CYCLIC})",
        "SGD(lr=OneCycleLR(0.1, 0.05, 24, cycle_momentum=False), momentum=0.5)",
        "Adam(lr=0.01, betas=(0.8, 0.9), eps=1e-4)",
        "Adam(lr=0.01, betas=(0.8, 0.7), amsgrad=True, fused=True)",
        "Adam(lr=0.01, amsgrad=True)",
        "Adam(lr=varying(0.01), weight_decay=0.5, decoupled_weight_decay=True)",
        "AdamW(lr=StepLR(0.01, 5, 0.5), betas=(0.8, 0.7), eps=1e-5, amsgrad=True)",
        "Adadelta(lr=0.5, rho=0.7, eps=1e-9)",
        "Adagrad(lr=varying(0.1), lr_decay=0.2, initial_accumulator_value=1e-8, eps=1e-4)",
        "RMSprop(lr=varying(0.01), alpha=0.8, eps=1e-4, momentum=0.7)",
        "RMSprop(alpha=0.9, centered=True)",
        "RMSprop(lr=varying(0.001), momentum=0.7, centered=True, weight_decay=0.2)",
        "Adamax(betas=(0.7, 0.8), eps=1e-4)",
        "NAdam(betas=(0.8, 0.9), eps=1e-4, momentum_decay=0.5)",
        "NAdam(lr=varying(0.01), weight_decay=0.5, decoupled_weight_decay=True)",
        "RAdam(lr=0.05, betas=(0.8, 0.9), eps=1e-4)",
        "RAdam(lr=0.05, betas=(0.0, 0.999))",
        "RAdam(lr=0.05, betas=(0.9, 0.6))",
        "RAdam(lr=varying(0.05), weight_decay=0.5, decoupled_weight_decay=True)",
        "chain(clip_grad_norm(1.0), SGD(lr=0.1, weight_decay=0.1))",
        "chain(clip_grad_norm(1.0, norm_type=1), SGD(lr=0.1))",
        "chain(clip_grad_norm(1.0, norm_type=3.5), SGD(lr=0.1))",
        "chain(clip_grad_norm(0.5, norm_type=float('inf')), SGD(lr=0.1))",
    ],
    "faint": [
        "chain(clip_grad_norm(1e-6), SGD(lr=0.1))",
    ],
    "missing": [
        *DECAYED,
        "SGD(lr=0.05, momentum=0.9, dampening=0.4)",
        "Adagrad(lr=varying(0.1), lr_decay=0.2)",
        f"Adam(lr={ONE_CYCLE})",
        f"NAdam(lr={CYCLIC}, momentum_decay=0.5)",
        "chain(clip_grad_norm(0.5), SGD(lr=0.1))",
    ],
    "sparse": [
        "SGD(lr=varying(0.05))",
        "SGD(lr=varying(0.05), momentum=0.9, nesterov=True, maximize=True)",
        "SGD(lr=0.05, momentum=0.9, dampening=0.4)",
        "Adagrad()",
        "Adagrad(lr=varying(0.1), lr_decay=0.2, initial_accumulator_value=0.1, maximize=True)",
    ],
    "sparse+listed": [
        "SparseAdam()",
        "SparseAdam(lr=varying(0.01), betas=(0.8, 0.9), eps=1e-4, maximize=True)",
        f"SparseAdam(lr={ONE_CYCLE})",
    ],
    "sparse+listed+missing": ["SparseAdam(lr=varying(0.01))"],
    "stack": [
        "Adafactor()",
        "Adafactor(lr=varying(0.05), weight_decay=0.3, maximize=True)",
        "Adafactor(lr=0.5, beta2_decay=-0.5, eps=(1e-3, 0.1), d=1.2)",
    ],
    "stack+faint": ["Adafactor()"],
    "stack+missing": ["Adafactor(lr=0.3, weight_decay=0.1)"],
    "matrices": [
        "Muon()",
        "Muon(lr=varying(0.02), weight_decay=0.3, momentum=0.8, nesterov=False)",
        "Muon(lr=0.02, ns_coefficients=(2, -1.5, 0.5), ns_steps=8, eps=1e-2)",
        f"Muon(lr={CYCLIC}, weight_decay=0.3, adjust_lr_fn='match_rms_adamw')",
    ],
    "matrices+missing": ["Muon(lr=0.02, weight_decay=0.3, adjust_lr_fn='original')"],
}
UNROUNDED = {f"{feed}+float32": RUNS[feed] for feed in ("matrices", "matrices+missing")}
SHORT, LONG = range(41), range(0, 100_001, 4999)
CURVES = {
    "StepLR(0.1, 7)": SHORT,
    "StepLR(0.1, step_size=3, gamma=0.9999)": LONG,
    "MultiStepLR(0.1, [10, 25])": SHORT,
    "MultiStepLR(0.1, milestones=[20, 0, 5, 5], gamma=0.5)": SHORT,
    "ExponentialLR(0.1, 0.9)": SHORT,
    "ExponentialLR(0.1, gamma=0.99997)": LONG,
    "ExponentialLR(0.1, gamma=0.0)": range(4),
    "LinearLR(0.1)": SHORT,
    "LinearLR(0.1, start_factor=1.0, end_factor=0.0, total_iters=30)": SHORT,
    "LinearLR(0.1, total_iters=7.5)": SHORT,
    "LinearLR(0.1, total_iters=0)": SHORT,
    "PolynomialLR(0.1)": SHORT,
    "PolynomialLR(0.1, total_iters=7.5)": SHORT,
    "PolynomialLR(0.1, total_iters=30, power=0.9)": SHORT,
    "CosineAnnealingLR(0.1, 15)": SHORT,
    "CosineAnnealingLR(0.1, T_max=90000, eta_min=0.01)": LONG,
    "CosineAnnealingWarmRestarts(0.1, 7)": SHORT,
    "CosineAnnealingWarmRestarts(0.1, T_0=2, T_mult=2, eta_min=0.01)": SHORT,
    "CosineAnnealingWarmRestarts(0.1, T_0=1, T_mult=3)": [120, 121, 122, 29523, 29524, 88573],
    "OneCycleLR(0.1, 0.5, 40)": SHORT,
    "OneCycleLR(0.1, 0.5, 100000, pct_start=0.05)": LONG,
    "OneCycleLR(0.1, 0.5, 40, pct_start=0.0)": SHORT,
    "OneCycleLR(0.1, 0.5, epochs=5, steps_per_epoch=7, anneal_strategy='linear')": range(36),
    "OneCycleLR(0.1, 0.5, 40, pct_start=0.33, base_momentum=0.7, max_momentum=0.99,"
    " div_factor=10, final_div_factor=100, three_phase=True)": SHORT,
    "CyclicLR(0.1, 0.01, 0.5)": LONG,
    "CyclicLR(0.1, 0.01, 0.5, 3, 7, mode='triangular2', base_momentum=0.5)": SHORT,
    "CyclicLR(0.1, 0.01, 0.5, 4, mode='exp_range', gamma=0.95, max_momentum=0.99)": SHORT,
    "CyclicLR(0.1, 0.01, 0.5, 4, scale_fn=lambda x: 1 / x)": SHORT,
    "CyclicLR(0.1, 0.01, 0.5, 4, scale_fn=lambda x: 1 / (1 + x), scale_mode='iterations')": SHORT,
    "CyclicLR(0.1, 0.01, 0.5, 2.5, cycle_momentum=False)": SHORT,
    "SequentialLR(0.1, [LinearLR(0.1, 0.01), CosineAnnealingLR(0.1, 30)], [5])": SHORT,
    "SequentialLR(0.1, schedulers=[ExponentialLR(0.1, 0.8), StepLR(0.1, 4),"
    " CosineAnnealingWarmRestarts(0.1, 5, 2)], milestones=[6, 17])": SHORT,
    "SequentialLR(0.1, [LinearLR(0.1), PolynomialLR(0.1, 30)], [0])": SHORT,
    "SequentialLR(0.1, [LinearLR(0.1, total_iters=0), CosineAnnealingLR(0.1, 20)], [0])": SHORT,
    "SequentialLR(0.02, [LinearLR(0.02), OneCycleLR(0.02, 0.5, 36)], [5])": SHORT,
    WARM_CYCLIC: SHORT,
    "ConstantLR(0.1)": SHORT,
    "ConstantLR(0.1, factor=0.5, total_iters=0)": range(4),
    "ConstantLR(0.1, 0.5, 2.5)": range(6),
    "SequentialLR(0.1, [ConstantLR(0.1, 0.2, 9), ExponentialLR(0.1, 0.9)], [5])": SHORT,
    "LambdaLR(0.1, lambda epoch: 0.9**epoch)": SHORT,
    "LambdaLR(0.1, lr_lambda=lambda epoch: epoch // 7)": SHORT,
    "SequentialLR(0.1, [LambdaLR(0.1, lambda k: k / 5), ConstantLR(0.1)], [5])": SHORT,
}
REFUSALS = {
    "dense": [
        "SGD(lr=-1.0)",
        "SGD(nesterov=True)",
        "SGD(momentum=0.9, dampening=0.1, nesterov=True)",
        "Adam(betas=(0.9, 1.0))",
        "Adam(eps=-1.0)",
        "AdamW(weight_decay=-1.0)",
        "Adadelta(rho=1.5)",
        "Adagrad(lr_decay=-1.0)",
        f"Adadelta(lr={ONE_CYCLE})",
        f"Adagrad(lr={CYCLIC})",
        "SGD(lr=OneCycleLR(0.1, 0.5))",
        "SGD(lr=OneCycleLR(0.1, 0.5, 40, anneal_strategy='step'))",
        "SGD(lr=CyclicLR(0.1, 0.01, 0.5, mode='square'))",
        "SGD(lr=LinearLR(0.1, start_factor=0.0))",
        "SGD(lr=CosineAnnealingWarmRestarts(0.1, 5, T_mult=1.5))",
        "SGD(lr=SequentialLR(0.1, [LinearLR(0.1)], [5]))",
        "SGD(lr=ConstantLR(0.1, factor=1.5))",
        "Adafactor(beta2_decay=0.8)",
        "Adafactor(d=0.5)",
        "Muon(adjust_lr_fn='spectral')",
    ],
}

Schedule = namedtuple("Schedule", "make rate args kwargs")
Optimizer = namedtuple("Optimizer", "name kwargs clip")


def deferred(scheduler):
    """`scheduler` with a base rate in place of the optimizer, which `attach` supplies later."""
    return lambda rate, *args, **kwargs: Schedule(scheduler, rate, args, kwargs)


NAMES = {
    **{n: lambda n=n, **kwargs: Optimizer(n, kwargs, None) for n in OPTIMIZERS + OTHERS},
    **{n: deferred(getattr(torch.optim.lr_scheduler, n)) for n in SCHEDULES},
    "clip_grad_norm": lambda *a, **kw: lambda ps: torch.nn.utils.clip_grad_norm_(ps, *a, **kw),
    "chain": lambda clip, optimizer: optimizer._replace(clip=clip),
}


def attach(value, optimizer):
    """Builds the schedulers that `value` describes, inner ones first."""
    if isinstance(value, list):
        return [attach(item, optimizer) for item in value]
    if not isinstance(value, Schedule):
        return value
    kwargs = {key: attach(item, optimizer) for key, item in value.kwargs.items()}
    return value.make(optimizer, *attach(list(value.args), optimizer), **kwargs)


def tensor(grad):
    if isinstance(grad, problem.Rows):
        indices = torch.tensor(grad.indices[None])
        return torch.sparse_coo_tensor(indices, grad.values, grad.shape, check_invariants=True)
    return None if grad is None else torch.tensor(grad)


def train(recipe, start, gradients, package=torch.optim, names=NAMES):
    name, kwargs, clip = problem.evaluate(recipe, names)
    params = {key: torch.tensor(value, requires_grad=True) for key, value in start.items()}
    rate = kwargs.get("lr")
    if rate is not None:
        kwargs["lr"] = rate.rate if isinstance(rate, Schedule) else problem.at(rate, 0)
    optimizer = getattr(package, name)(params.values(), **kwargs)
    scheduler = attach(rate, optimizer) if isinstance(rate, Schedule) else None
    for step, grads in enumerate(gradients):
        for key, param in params.items():
            param.grad = tensor(grads[key])
        if callable(rate):
            optimizer.param_groups[0]["lr"] = rate(step)
        if clip:
            clip(params.values())
        optimizer.step()
        if scheduler:
            scheduler.step()
        yield {key: param.detach().numpy() for key, param in params.items()}


def trace(recipe, steps, names=NAMES):
    schedule = problem.evaluate(recipe, names)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=schedule.rate)
    scheduler, group = attach(schedule, optimizer), optimizer.param_groups[0]
    optimizer.step()
    seen = [(group["lr"], group["momentum"])]
    for _ in range(max(steps)):
        scheduler.step()
        seen.append((group["lr"], group["momentum"]))
    values, momentum = zip(*(seen[step] for step in steps), strict=True)
    return {"values": values, "momentum": momentum} if any(momentum) else {"values": values}


def train_in_float32(recipe, start, gradients):
    """`train` without Muon's cast to bfloat16, whose rounding would hide a small mistake."""
    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
        yield from train(recipe, start, gradients)


if __name__ == "__main__":
    real = {name: getattr(torch.optim, name) for name in OPTIMIZERS + OTHERS}
    real.update({name: getattr(torch.optim.lr_scheduler, name) for name in SCHEDULES})
    real["clip_grad_norm"] = torch.nn.utils.clip_grad_norm_
    problem.save(
        "torch",
        f"torch {torch.__version__}",
        {name: problem.signature(f, ["params", "parameters"]) for name, f in real.items()},
        problem.record_runs(train, RUNS) + problem.record_runs(train_in_float32, UNROUNDED),
        problem.record_curves(trace, CURVES),
        problem.record_refusals(train, REFUSALS),
    )
