"""Pickles from every release load, and their runs go on."""

import pickle

import chex
import jax
import pytest

import optx
from tests.checkpoints.pickles import FOLDER, PARAMS, build, gradient

SAVED = {
    f"{file.stem}: {recipe}": (recipe, entry)
    for file in sorted(FOLDER.glob("*.pickle"))
    for recipe, entry in pickle.loads(file.read_bytes()).items()
}


@pytest.mark.parametrize("name", SAVED)
def test_a_released_pickle_goes_on(name):
    recipe, entry = SAVED[name]
    tx = pickle.loads(entry["tx"]) if "tx" in entry else build(recipe)
    state = pickle.loads(entry["state"])
    if name.startswith("format1: optx.pack"):
        state = optx.migrate(state, tx, PARAMS, previous=tx)
    update, _ = jax.jit(tx.update)(gradient(3), state, PARAMS)
    chex.assert_trees_all_close(update, entry["update"], rtol=1e-4, atol=1e-6)
