"""Complete optimizers. A family's file holds its rule, its optimizers and its pieces.

Each optimizer takes `weight_decay`, `mask` and `state_dtype`, and `lazy` if it can work on some
rows alone; `optx.optimizer` describes them. Configs can name whatever is listed here.
"""

from optx.optimizers.averaged_squares import adadelta, rmsprop
from optx.optimizers.bounded import adabound
from optx.optimizers.evolved_sign import lion
from optx.optimizers.factored import adafactor
from optx.optimizers.heavy_ball import sgd
from optx.optimizers.infinity_norm import adamax
from optx.optimizers.moments import adam, adamw, amsgrad
from optx.optimizers.nesterov import nadam, nadamw
from optx.optimizers.orthogonal import muon
from optx.optimizers.rectified import radam
from optx.optimizers.rotated import soap, soap_muon
from optx.optimizers.schedule_free import schedule_free_adamw
from optx.optimizers.sign import addsign, powersign
from optx.optimizers.summed_squares import adagrad, rowwise_adagrad
from optx.optimizers.trust_ratio import lamb, lars

__all__ = [
    "adabound",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "addsign",
    "amsgrad",
    "lamb",
    "lars",
    "lion",
    "muon",
    "nadam",
    "nadamw",
    "powersign",
    "radam",
    "rmsprop",
    "rowwise_adagrad",
    "schedule_free_adamw",
    "sgd",
    "soap",
    "soap_muon",
]
