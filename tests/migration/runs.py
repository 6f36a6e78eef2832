"""Short runs to migrate, and the plain data that a checkpoint of one restores to."""

import ast
import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

RATE = optax.linear_schedule(0.02, 0.01, 10)


def tree(seed=0, **shapes):
    rng = np.random.default_rng(seed)
    shapes = shapes or {"bias": (3,), "kernel": (4, 3)}
    return {name: jnp.asarray(rng.standard_normal(s, np.float32)) for name, s in shapes.items()}


def gradient(params, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda p: jnp.asarray(rng.standard_normal(p.shape).astype(p.dtype)), params)


@functools.cache
def _update(tx):
    return jax.jit(tx.update)


def run(tx, params, steps=3, state=None):
    """The state after some steps at fixed parameters."""
    state = tx.init(params) if state is None else state
    for seed in range(1, steps + 1):
        state = _update(tx)(gradient(params, seed), state, params)[1]
    return state


def next_update(tx, state, params):
    return _update(tx)(gradient(params, 99), state, params)[0]


def assert_goes_on(old, state, new, migrated, params, rtol=2e-5):
    expected = next_update(old, state, params)
    chex.assert_trees_all_close(next_update(new, migrated, params), expected, rtol=rtol, atol=1e-8)


def plain(state):
    return serialization.msgpack_restore(serialization.to_bytes(state))


def remedy(option, call, *args, **kwargs):
    """The value that the call's error offers for `option`."""
    with pytest.raises(ValueError, match=f"{option}=") as error:
        call(*args, **kwargs)
    return ast.literal_eval(re.search(rf"{option}=(\[.*?'\])", str(error.value))[1])
