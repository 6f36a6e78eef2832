"""Saved `nnx.Optimizer`s of every format go on, with or without a mesh."""

import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import optx
from tests.checkpoints.nnx_optimizers import FOLDER, PLACES, RECIPES, Model, gradient, on

SAVED = {x.stem: serialization.msgpack_restore(x.read_bytes()) for x in FOLDER.glob("*.msgpack")}


def keys(tree):
    """Every path that a checkpoint has, including those that hold nothing."""
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is None)
    return {jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in found}


@pytest.mark.parametrize("name", RECIPES)
def test_every_layout_opens_through_migrate(name):
    tx, model = RECIPES[name], Model()
    update = jax.jit(tx.update)
    for saved in (runs[place][name] for runs in SAVED.values() for place in PLACES):
        nnx.update(model, saved["params"])
        params = nnx.state(model)
        state = optx.migrate(saved["state"], tx, params, previous=tx)
        moved = optax.apply_updates(params, update(gradient(params, 3), state, params)[0])
        got, expected = jax.tree.map(np.float32, (nnx.to_pure_dict(moved), saved["next"]))
        # Format 2 rounded a bfloat16 weight to nearest, where muon and adam now draw lots.
        np.testing.assert_allclose(got.pop("scale"), expected.pop("scale"), rtol=2**-7)
        chex.assert_trees_all_close(got, expected, rtol=1e-5)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("place", PLACES)
def test_format_3_is_one_layout_and_that_of_format_2_on_a_mesh(name, place):
    with on(place):
        today = keys(nnx.state(nnx.Optimizer(Model(), RECIPES[name], wrt=nnx.Param)))
    assert today == keys(SAVED["format3"][place][name]["state"])
    assert today == keys(SAVED["format2"]["a mesh"][name]["state"])
    assert today < keys(SAVED["format2"]["no mesh"][name]["state"])
