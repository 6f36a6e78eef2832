"""PyTorch's optimizers, schedulers and `clip_grad_norm`.

m and v are moving averages of g and g², and c = 1 - beta^t, where t counts a leaf's own gradients.
`lr` is a number or a schedule, and `mask` names the leaves to decay.
`maximize` negates g, and then `weight_decay` adds weight_decay·p to it, unless it is decoupled.
`foreach`, `fused`, `capturable` and `differentiable` pick an implementation and have no effect.

A scheduler is a function of k, the number of times that `scheduler.step()` was called. It takes the
base rate `lr` where torch takes the optimizer. `last_epoch` must stay -1: the step count is in the
optimizer's state, so restoring that resumes the schedule.
"""

from optx.compat.torch.adam import Adam, Adamax, AdamW, NAdam, RAdam, SparseAdam
from optx.compat.torch.classic import SGD, Adadelta, Adagrad, RMSprop
from optx.compat.torch.clipping import clip_grad_norm
from optx.compat.torch.cycles import CyclicLR, OneCycleLR
from optx.compat.torch.importing import import_state
from optx.compat.torch.matrix import Adafactor, Muon
from optx.compat.torch.scheduler import momentum_of
from optx.compat.torch.schedules import (
    ConstantLR,
    CosineAnnealingLR,
    CosineAnnealingWarmRestarts,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiStepLR,
    PolynomialLR,
    SequentialLR,
    StepLR,
)

__all__ = [
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "Muon",
    "NAdam",
    "OneCycleLR",
    "PolynomialLR",
    "RAdam",
    "RMSprop",
    "SequentialLR",
    "SparseAdam",
    "StepLR",
    "clip_grad_norm",
    "import_state",
    "momentum_of",
]
