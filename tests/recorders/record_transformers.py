"""Records transformers. Needs `pip install torch==2.13.0 transformers==5.27.1`."""

import functools

import problem
import record_torch
import transformers
from transformers import optimization

SHORT, LONG = range(41), range(0, 100_001, 4999)
FLOORED = "get_cosine_with_min_lr_schedule_with_warmup"
CURVES = {
    "get_constant_schedule(0.1)": range(3),
    "get_constant_schedule_with_warmup(0.1, 5)": range(9),
    "get_constant_schedule_with_warmup(0.1, 0)": range(3),
    "get_linear_schedule_with_warmup(0.1, 5, 30)": SHORT,
    "get_linear_schedule_with_warmup(0.1, 2.5, 30)": SHORT,
    "get_linear_schedule_with_warmup(0.1, 10, 6)": range(13),
    "get_linear_schedule_with_warmup(0.1, num_warmup_steps=0, num_training_steps=100000)": LONG,
    "get_cosine_schedule_with_warmup(0.1, 5, 30)": SHORT,
    "get_cosine_schedule_with_warmup(0.1, 5, 5)": range(9),
    "get_cosine_schedule_with_warmup(0.1, 6000, 100000, num_cycles=1.5)": LONG,
    f"{FLOORED}(0.1, 5, 30, min_lr=0.01)": SHORT,
    f"{FLOORED}(0.1, 0, 30, num_cycles=1, min_lr_rate=0.2)": SHORT,
    f"{FLOORED}_lr_rate(0.1, 5, 30, min_lr=0.01)": SHORT,
    f"{FLOORED}_lr_rate(0.1, 5, 30, min_lr_rate=0.1, warmup_lr_rate=0.05)": SHORT,
    f"{FLOORED}_lr_rate(0.1, 1, 9, min_lr_rate=0.1, warmup_lr_rate=0.05)": range(12),
    "get_cosine_with_hard_restarts_schedule_with_warmup(0.1, 5, 30)": SHORT,
    "get_cosine_with_hard_restarts_schedule_with_warmup(0.1, 3, 33, num_cycles=3)": SHORT,
    "get_polynomial_decay_schedule_with_warmup(0.1, 5, 30)": SHORT,
    "get_polynomial_decay_schedule_with_warmup(0.1, 0, 30, lr_end=0.01, power=0.5)": SHORT,
    "get_polynomial_decay_schedule_with_warmup(0.1, 10, 6, lr_end=0.01)": range(13),
    "get_inverse_sqrt_schedule(0.1, 5)": SHORT,
    "get_inverse_sqrt_schedule(0.1, 0)": LONG,
    "get_inverse_sqrt_schedule(0.1, 5, timescale=20)": SHORT,
    "get_wsd_schedule(0.1, 5, 10, 30)": SHORT,
    "get_wsd_schedule(0.1, 0, 0, 30)": SHORT,
    "get_wsd_schedule(0.1, 20, 20, 30)": SHORT,
    "get_wsd_schedule(0.1, 5, 10, 30, num_cycles=1.25, warmup_type='1-sqrt')": SHORT,
    "get_wsd_schedule(0.1, 5, 10, num_stable_steps=7, decay_type='linear')": SHORT,
    "get_wsd_schedule(0.1, 8, 9, 30, None, 'cosine', '1-sqrt', min_lr_ratio=0.1)": SHORT,
}
SCHEDULES = sorted({recipe.partition("(")[0] for recipe in CURVES})
REFUSED_CURVES = [
    f"{FLOORED}(0.1, 5, 30)",
    f"{FLOORED}(0.1, 5, 30, min_lr=0.01, min_lr_rate=0.1)",
    "get_polynomial_decay_schedule_with_warmup(0.1, 5, 30, lr_end=0.1)",
    "get_wsd_schedule(0.1, 5, 10)",
    "get_wsd_schedule(0.1, 5, 10, 30, decay_type='sqrt')",
]
FIXED = "relative_step=False, scale_parameter=False"
RUNS = {
    "stack": [
        "Adafactor()",
        "Adafactor(warmup_init=True)",
        "Adafactor(beta1=0.8, weight_decay=0.3, decay_rate=-0.5, clip_threshold=0.5)",
        "Adafactor(lr=varying(0.05), relative_step=False, beta1=0.8, eps=(1e-8, 0.1))",
        f"Adafactor(lr=get_linear_schedule_with_warmup(0.02, 4, 24), weight_decay=0.3, {FIXED})",
    ],
    "stack+faint": ["Adafactor()"],
    "stack+missing": ["Adafactor(weight_decay=0.3, beta1=0.8)", "Adafactor(warmup_init=True)"],
}
REFUSALS = {
    "dense": [
        "Adafactor(lr=0.1)",
        "Adafactor(relative_step=False)",
        "Adafactor(lr=0.1, relative_step=False, warmup_init=True)",
    ]
}
REAL = {name: getattr(optimization, name) for name in [*SCHEDULES, "Adafactor"]}
NAMES = {name: record_torch.deferred(REAL[name]) for name in SCHEDULES}
NAMES["Adafactor"] = record_torch.NAMES["Adafactor"]
trace = functools.partial(record_torch.trace, names=NAMES)
train = functools.partial(record_torch.train, package=optimization, names=NAMES)

if __name__ == "__main__":
    problem.save(
        "transformers",
        f"transformers {transformers.__version__}",
        {name: problem.signature(function, ["params"]) for name, function in REAL.items()},
        problem.record_runs(train, RUNS),
        problem.record_curves(trace, CURVES),
        problem.record_refusals(train, REFUSALS)
        + problem.record_refusals(lambda recipe, *_: trace(recipe, [0]), {"dense": REFUSED_CURVES}),
    )
