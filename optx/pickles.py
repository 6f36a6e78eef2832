"""The modules that pickles from earlier releases name, and where their contents are now."""

import importlib
import sys
import types

_MOVED = {
    "config.building": ("config.released_pickles",),
    "optimizers.averaged_squares": ("optimizers._rmsprop", "optimizers._adadelta"),
    "optimizers.bounded": ("optimizers._adabound",),
    "optimizers.evolved_sign": ("optimizers._lion",),
    "optimizers.factored": ("optimizers._adafactor",),
    "optimizers.heavy_ball": ("optimizers._sgd",),
    "optimizers.infinity_norm": ("optimizers._adamax",),
    "optimizers.moments": ("optimizers._adam",),
    "optimizers.nesterov": ("optimizers._nadam",),
    "optimizers.orthogonal": ("optimizers._muon",),
    "optimizers.rectified": ("optimizers._radam",),
    "optimizers.rotated": ("optimizers._soap",),
    "optimizers.schedule_free": ("optimizers._schedule_free",),
    "optimizers.sign": ("optimizers._addsign",),
    "optimizers.summed_squares": ("optimizers._adagrad",),
    "optimizers.trust_ratio": ("optimizers._lamb", "optimizers._lars"),
    "wrappers.states": ("states",),
}

for _old, _homes in _MOVED.items():
    _alias = sys.modules[f"optx.{_old}"] = types.ModuleType(f"optx.{_old}")
    for _home in _homes:
        _names = vars(importlib.import_module(f"optx.{_home}"))
        vars(_alias).update({name: x for name, x in _names.items() if not name.startswith("__")})
