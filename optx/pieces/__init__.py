"""A piece is a small transformation that does one thing to a gradient, such as a clip.

`chain` runs several in turn. The `scale_by_*` pieces are the optimizers' rules without a rate.
"""

from optx.optimizers._adabound import scale_by_adabound
from optx.optimizers._adadelta import scale_by_adadelta
from optx.optimizers._adagrad import scale_by_adagrad
from optx.optimizers._adam import scale_by_adam, scale_by_amsgrad
from optx.optimizers._addsign import scale_by_addsign, scale_by_powersign
from optx.optimizers._rmsprop import scale_by_rmsprop
from optx.optimizers._sgd import scale_by_momentum
from optx.pieces.chaining import chain
from optx.pieces.clipping import clip, clip_by_global_norm, clip_by_norm
from optx.pieces.penalties import add_decayed_weights, add_l1_decay
from optx.pieces.scaling import scale, scale_by_learning_rate, scale_by_path
from optx.pieces.statistics import standardize

__all__ = [
    "add_decayed_weights",
    "add_l1_decay",
    "chain",
    "clip",
    "clip_by_global_norm",
    "clip_by_norm",
    "scale",
    "scale_by_adabound",
    "scale_by_adadelta",
    "scale_by_adagrad",
    "scale_by_adam",
    "scale_by_addsign",
    "scale_by_amsgrad",
    "scale_by_learning_rate",
    "scale_by_momentum",
    "scale_by_path",
    "scale_by_powersign",
    "scale_by_rmsprop",
    "standardize",
]
