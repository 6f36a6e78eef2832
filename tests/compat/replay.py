"""Loads the recordings and runs their recipes through optx."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from optx import compat
from tests.recorders import problem

MODULES = ("torch", "transformers", "keras", "tf1", "paddle", "megengine", "adabound")
RECORDED = {m: json.loads((problem.RECORDINGS / f"{m}.json").read_text()) for m in MODULES}
TOLERANCE = 1e-4


def cases(section):
    return [
        pytest.param(module, entry, id=f"{module}.{_label(entry)}")
        for module in MODULES
        for entry in RECORDED[module][section]
    ]


def _label(entry):
    return "-".join(entry[key] for key in ("name", "recipe", "feed") if key in entry)


def build(module, recipe):
    # adabound is a package for torch, and takes its schedulers.
    sources = [compat.torch, compat.adabound] if module == "adabound" else [getattr(compat, module)]
    names = {name: getattr(presets, name) for presets in sources for name in presets.__all__}
    return problem.evaluate(recipe, {**names, "chain": optax.chain})


def train(tx, params, gradients):
    """The parameters to evaluate after each step."""

    @jax.jit
    def step(params, state, grads):
        grads = {
            name: optx.IndexedSlices(*grad, params[name].shape) if type(grad) is tuple else grad
            for name, grad in grads.items()
        }
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = jax.tree.map(jnp.asarray, params)
    state, history = tx.init(params), []
    for grads in gradients:
        arrays = {k: g[:2] if isinstance(g, problem.Rows) else g for k, g in grads.items()}
        params, state = step(params, state, arrays)
        history.append(optx.eval_params(state, params))
    return history


def error(start, actual, expected):
    """The worst leaf's distance from `expected`, as a share of the distance that it moved."""
    shares = []
    for name, origin in start.items():
        target = np.reshape(expected[name], origin.shape)
        shares.append(np.linalg.norm(actual[name] - target) / np.linalg.norm(target - origin))
    return np.max(shares)
