"""Each algorithm's maths, once. A difference between frameworks is an option of the one rule.

A function here checks its hyperparameters, each a number or a schedule, and returns a `Rule`.
"""

from optx.optimizers.averaged_squares import adadelta_rule as adadelta
from optx.optimizers.averaged_squares import rmsprop_rule as rmsprop
from optx.optimizers.bounded import adabound_rule as adabound
from optx.optimizers.evolved_sign import lion_rule as lion
from optx.optimizers.factored import adafactor_rule as adafactor
from optx.optimizers.heavy_ball import momentum_rule as momentum
from optx.optimizers.infinity_norm import adamax_rule as adamax
from optx.optimizers.moments import adam_rule as adam
from optx.optimizers.nesterov import nadam_rule as nadam
from optx.optimizers.orthogonal import muon_rule as muon
from optx.optimizers.rectified import radam_rule as radam
from optx.optimizers.rotated import soap_rule as soap
from optx.optimizers.schedule_free import schedule_free_adamw_rule as schedule_free_adamw
from optx.optimizers.sign import addsign_rule as addsign
from optx.optimizers.sign import powersign_rule as powersign
from optx.optimizers.summed_squares import adagrad_rule as adagrad
from optx.optimizers.summed_squares import rowwise_adagrad_rule as rowwise_adagrad
from optx.optimizers.trust_ratio import lamb_rule as lamb
from optx.optimizers.trust_ratio import lars_rule as lars

__all__ = [
    "adabound",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "addsign",
    "lamb",
    "lars",
    "lion",
    "momentum",
    "muon",
    "nadam",
    "powersign",
    "radam",
    "rmsprop",
    "rowwise_adagrad",
    "schedule_free_adamw",
    "soap",
]
