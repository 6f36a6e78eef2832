"""Keras 3's optimizers and learning-rate schedules.

m and v are moving averages of g and g², and c = 1 - beta^t, where all leaves share one count t.
`learning_rate` is a number or a schedule of the 0-based step k, and `name` has no effect.
Every optimizer takes these steps in order, each only if its argument is given:

1. divide g by `loss_scale_factor`;
2. average g over `gradient_accumulation_steps` calls, which a schedule counts one by one;
3. clip g by one of `clipnorm` (each tensor), `global_clipnorm` and `clipvalue`;
4. subtract lr·weight_decay·p beside the optimizer's own step, so decay is always decoupled;
5. with `use_ema`, average the weights by `ema_momentum` for `optx.eval_params` to return, and
   move the weights to it every `ema_overwrite_frequency` steps.

`mask`, the leaves to decay, stands in for `exclude_from_weight_decay`.
"""

from optx.compat.keras.optimizers import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop
from optx.compat.keras.schedules import (
    CosineDecay,
    CosineDecayRestarts,
    ExponentialDecay,
    PiecewiseConstantDecay,
    PolynomialDecay,
)

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "CosineDecay",
    "CosineDecayRestarts",
    "ExponentialDecay",
    "PiecewiseConstantDecay",
    "PolynomialDecay",
    "RMSprop",
]
