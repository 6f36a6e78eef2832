"""Small transformations to compose with `optax.chain`."""

from optx.optimizers.averaged_squares import scale_by_adadelta, scale_by_rmsprop
from optx.optimizers.bounded import scale_by_adabound
from optx.optimizers.heavy_ball import scale_by_momentum
from optx.optimizers.moments import scale_by_adam, scale_by_amsgrad
from optx.optimizers.sign import scale_by_addsign, scale_by_powersign
from optx.optimizers.summed_squares import scale_by_adagrad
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
