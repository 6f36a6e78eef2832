"""The schedules and the Adafactor of Hugging Face's transformers.

A schedule takes the base rate `lr` first, where transformers takes the optimizer. In the
equations k is the 0-based step, W is `num_warmup_steps` and x = (k - W)/(num_training_steps - W).
During the warm-up the rate is lr·k/W, so the first step's rate is 0. `last_epoch` must stay -1,
since the optimizer's state holds the step.
"""

from optx.compat.transformers.optimizers import Adafactor
from optx.compat.transformers.schedules import (
    get_constant_schedule,
    get_constant_schedule_with_warmup,
    get_cosine_schedule_with_warmup,
    get_cosine_with_hard_restarts_schedule_with_warmup,
    get_cosine_with_min_lr_schedule_with_warmup,
    get_cosine_with_min_lr_schedule_with_warmup_lr_rate,
    get_inverse_sqrt_schedule,
    get_linear_schedule_with_warmup,
    get_polynomial_decay_schedule_with_warmup,
    get_wsd_schedule,
)

__all__ = [
    "Adafactor",
    "get_constant_schedule",
    "get_constant_schedule_with_warmup",
    "get_cosine_schedule_with_warmup",
    "get_cosine_with_hard_restarts_schedule_with_warmup",
    "get_cosine_with_min_lr_schedule_with_warmup",
    "get_cosine_with_min_lr_schedule_with_warmup_lr_rate",
    "get_inverse_sqrt_schedule",
    "get_linear_schedule_with_warmup",
    "get_polynomial_decay_schedule_with_warmup",
    "get_wsd_schedule",
]
