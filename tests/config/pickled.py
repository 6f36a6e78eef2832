"""Configs as the last lenient release pickled them. Never rewrite `pickled.pickle`.

`python pickled.py`, with that release's `optx` on the path, wrote it.
"""

import pickle
from pathlib import Path

import jax
import numpy as np

import optx

FILE = Path(__file__).with_suffix(".pickle")
PARAMS = {"bias": np.float32([1, -2]), "kernel": np.float32([[1, 2], [-3, 1]])}
COSINE = {"name": "Cosine", "learning_rate": "1e-1", "warmup_epoch": 1}
CONFIGS = {
    "whole file": {
        "Global": {"epoch_num": 4, "use_ema": True, "ema_decay": 0.9},
        "Optimizer": {"name": "Momentum", "momentum": 0.9, "clip_norm": 1, "lr": COSINE},
    },
    "unknown keys": {"name": "Adam", "amsgrad": True, "no_weight_decay_name": "bias"}
    | {"weight_decay": 0.1, "lr": COSINE | {"eta_min": 0.01}},
    "nulls": {"name": "AdamW", "weight_decay": "none", "kahan": None, "lr": 0.1},
    "frozen group": {"name": "optax.adam", "lr": COSINE, "groups": {"bias": None}}
    | {"clip_norm": 1, "clip_norm_global": 0.1, "skip_nonfinite": True},
    "surplus values": {
        "name": "RMSProp",
        "lr": {"name": "Piecewise", "decay_epochs": [2, 1], "values": [0.4, 0.3, 0.2, 0.1]},
    },
}

if __name__ == "__main__":
    saved = {}
    for name, config in CONFIGS.items():
        tx, rate = optx.build_optimizer(config, 4, 2)
        state = tx.init(PARAMS)
        for _ in range(3):
            _, state = tx.update(PARAMS, state, PARAMS)
        saved[name] = {
            "run": pickle.dumps((tx, rate, jax.device_get(state))),
            "update": jax.device_get(tx.update(PARAMS, state, PARAMS)[0]),
            "rates": [float(rate(step)) for step in range(8)],
        }
    FILE.write_bytes(pickle.dumps(saved))
