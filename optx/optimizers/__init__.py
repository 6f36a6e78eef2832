"""Complete optimizers. A family's file holds its rule, its optimizers and its pieces.

Each optimizer takes `weight_decay`, `mask` and `state_dtype`, and `lazy` if it can work on some
rows alone; `optx.optimizer` describes them. Configs can name whatever is listed here.
"""

from optx.optimizers._adabound import adabound
from optx.optimizers._adadelta import adadelta
from optx.optimizers._adafactor import adafactor
from optx.optimizers._adagrad import adagrad, rowwise_adagrad
from optx.optimizers._adam import adam, adamw, amsgrad
from optx.optimizers._adamax import adamax
from optx.optimizers._addsign import addsign, powersign
from optx.optimizers._lamb import lamb
from optx.optimizers._lars import lars
from optx.optimizers._lion import lion
from optx.optimizers._muon import muon
from optx.optimizers._nadam import nadam, nadamw
from optx.optimizers._radam import radam
from optx.optimizers._rmsprop import rmsprop
from optx.optimizers._schedule_free import schedule_free_adamw
from optx.optimizers._sgd import sgd
from optx.optimizers._soap import soap, soap_muon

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
