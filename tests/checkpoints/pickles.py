"""Pickles made by released versions, which every release must load. Never rewrite the files.

`python pickles.py NAME`, with a release's `optx` on the path, writes `pickles/NAME.pickle`. Each
entry has a state after three steps, the fourth update, and the transformation if it could be
pickled.
"""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np

import optx

FOLDER = Path(__file__).resolve().with_suffix("")
PARAMS = {"bias": np.float32([1, -2]), "kernel": np.float32([[1, 2], [-3, 1]])}
MATRIX = "matrices={'kernel': 'matrix'}"
RECIPES = [  # As source, since the first release lacks many of these names.
    *(f"optx.{name}(0.1)" for name in ("adabound", "adadelta", "adafactor", "adagrad", "adamax")),
    *(f"optx.{name}(0.1)" for name in ("addsign", "lamb", "lars", "lion", "nadam", "radam")),
    *(f"optx.{name}(0.1)" for name in ("rmsprop", "rowwise_adagrad", "schedule_free_adamw")),
    *(f"optx.{name}(0.1, {MATRIX})" for name in ("muon", "soap")),
    *(f"optx.{name}(optx.sgd(0.1, 0.9))" for name in ("kahan", "pack", "skip_nonfinite")),
    "optx.optimizer(optx.rules.adam(), optx.sign_decay.linear(10), shared_count=True)",
    f"optx.optimizer(optx.rules.soap(), 0.1, {MATRIX})",
    "optx.optimizer(optx.rules.lars(trust_ratio_mask='kernel'), 0.1)",
    "optax.chain(optx.add_decayed_weights(0.1, lazy=True), optx.adam(0.1, lazy=True))",
    "optx.chain(optx.clip(1.0), optx.clip_by_global_norm(1.0), optx.standardize())",
    "optx.chain(optx.scale_by_adam(), optx.scale_by_learning_rate(0.1), optx.scale_by_path({}))",
    "optx.accumulate(optx.groups({'bias': None}, optx.stochastic_rounding(optx.adam(0.1))), 2)",
    "optx.average_weights(optx.skip_spikes(optx.log_norms(optx.adam(0.1), '*')), 0.9)",
    "optx.compat.torch.AdamW(0.1)",
    "optx.compat.keras.SGD(0.1, 0.9)",
    "optx.compat.paddle.Momentum(0.1)",
    "optx.build_optimizer({'name': 'adamw', 'learning_rate': 0.1}, 2, 5)[0]",
]


def build(recipe):
    import optax

    return eval(recipe, {"optx": optx, "optax": optax})


def gradient(step):
    return jax.tree.map(lambda x: np.sin(x * (step + 1)), PARAMS)


if __name__ == "__main__":
    saved = {}
    for recipe in RECIPES:
        try:
            tx = build(recipe)
        except (AttributeError, TypeError, ValueError):
            continue
        state = tx.init(PARAMS)
        for step in range(3):
            _, state = tx.update(gradient(step), state, PARAMS)
        update, _ = tx.update(gradient(3), state, PARAMS)
        saved[recipe] = {"state": pickle.dumps(jax.device_get(state))}
        saved[recipe]["update"] = jax.device_get(update)
        if getattr(tx, "call", None):
            saved[recipe]["tx"] = pickle.dumps(tx)
    (FOLDER / f"{sys.argv[1]}.pickle").write_bytes(pickle.dumps(saved))
