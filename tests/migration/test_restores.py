"""Restores that don't fit, and the plain data of real checkpoints."""

import functools
import gc

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import optx
from tests.checkpoints import format1_models as models
from tests.migration.runs import next_update, plain, run, tree

ADAM = optx.adam(0.1)
PARAMS = tree(table=(32, 128))
FORMATS = {
    f"{dtype}{'-lazy' * lazy}": optx.adam(0.1, state_dtype=dtype, lazy=lazy)
    for dtype in ("float32", "bfloat16", "int8")
    for lazy in (False, True)
} | {"pack": optx.pack(ADAM)}
FORMAT_1 = serialization.msgpack_restore(models.FILE.read_bytes())


def restorer(state, folder):
    checkpointer = ocp.StandardCheckpointer()
    checkpointer.save(folder / "state", state)
    checkpointer.wait_until_finished()
    return functools.partial(checkpointer.restore, folder / "state")


@functools.cache
def fresh(name):
    return FORMATS[name].init(PARAMS)


def distance(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


# A restore that fails leaves Orbax's reads of the other arrays pending.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine")
@pytest.mark.parametrize("saved", FORMATS)
def test_a_restore_into_any_format_is_right_or_fails(saved, tmp_path):
    exact = run(ADAM, PARAMS)
    state, expected = (
        optx.migrate(exact, FORMATS[saved], PARAMS, previous=ADAM),
        next_update(ADAM, exact, PARAMS),
    )
    from_flax = functools.partial(serialization.from_state_dict, state=plain(state))
    for restore in (restorer(state, tmp_path), from_flax):
        for name, tx in FORMATS.items():
            try:
                update = next_update(tx, restore(fresh(name)), PARAMS)
            except ValueError:
                assert name != saved
                continue
            assert distance(update["table"], expected["table"]) < 0.1, name
    gc.collect()


class Forward(eqx.Module):
    a: jax.Array
    b: jax.Array


class Backward(eqx.Module):
    b: jax.Array
    a: jax.Array


class Other(eqx.Module):
    a: jax.Array
    c: jax.Array


@pytest.mark.parametrize("name", ["int8", "pack"])
def test_fields_may_change_places(name, tmp_path):
    tx, table = FORMATS[name], PARAMS["table"]
    state = jax.jit(tx.update)(Forward(table, 999 * table), tx.init(Forward(table, table)))[1]
    expected = optx.migrate(state, ADAM, Forward(table, table), previous=tx).slots["mu"]
    restore, params = restorer(state, tmp_path), Backward(table, table)
    for restored in (restore(tx.init(params)), restore()):
        got = optx.migrate(restored, ADAM, params, previous=tx).slots["mu"]
        chex.assert_trees_all_equal(vars(got), vars(expected))
    assert distance(expected.b, 99.9 * table) < 0.1


def test_counts_follow_their_fields_through_sorted_dicts(tmp_path):
    params = Backward(jnp.ones(2), jnp.ones(2))
    state = ADAM.update(Backward(a=params.a, b=None), ADAM.init(params), params)[1]
    assert state.leaf_counts.tolist() == [0, 1]
    migrated = optx.migrate(restorer(state, tmp_path)(), ADAM, params, previous=ADAM)
    chex.assert_trees_all_equal(migrated, state)


def test_previous_params_give_the_order_that_fields_had(tmp_path):
    old, new = Backward(jnp.ones(2), jnp.ones(2)), Forward(jnp.ones(2), jnp.ones(2))
    state = ADAM.update(Backward(a=old.a, b=None), ADAM.init(old), old)[1]
    saved = restorer(state, tmp_path)()
    for given, options in ((state, {}), (saved, {"previous_params": old})):
        migrated = optx.migrate(given, ADAM, new, previous=ADAM, **options)
        assert migrated.leaf_counts.tolist() == [1, 0]
    with pytest.raises(ValueError, match=r"by position.* previous_params"):
        optx.migrate(saved, ADAM, Other(old.a, old.b), previous=ADAM, renamed={"b": "c"})


def test_tells_a_box_from_a_leaf_named_value():
    boxed = nn.Partitioned(jnp.ones(2), (None,))
    params = {"a": boxed, "b": {"value": jnp.ones(3)}, "c": [{"value": boxed}] * 11}
    state = run(ADAM, params, 1)
    chex.assert_trees_all_equal(optx.migrate(plain(state), ADAM, params, previous=ADAM), state)


def test_an_nnx_optimizer_goes_on(tmp_path):
    model = models.Layers()
    params = nnx.state(model, nnx.Param)
    tx = optx.groups({"large": optx.chain(optx.clip(1e9), ADAM)}, optx.pack(ADAM))
    old, new = (nnx.Optimizer(model, x, wrt=nnx.Param) for x in (tx, ADAM))
    nnx.jit(lambda optimizer, *args: optimizer.update(*args))(old, model, models.gradient(params))
    for saved in (restorer(nnx.state(old), tmp_path)(), old.opt_state):
        state = optx.migrate(saved, ADAM, params, previous=tx)
        nnx.update(new, {"opt_state": nnx.state(state)})
        assert_has_one_step(new.opt_state, params)


def assert_has_one_step(state, params, rtol=1e-6):
    assert (jax.tree.leaves(state.count)[0], jax.tree.leaves(state.leaf_counts)[0].min()) == (1, 1)
    for got, g in zip(
        *map(jax.tree.leaves, (state.slots["mu"], models.gradient(params))), strict=True
    ):
        np.testing.assert_allclose(got, 0.1 * np.float32(g), rtol=rtol)


def test_format_1_bytes_decode_as_the_release_decoded_them():
    state = optx.migrate(FORMAT_1["int8"], ADAM, models.FIELDS, previous=FORMATS["int8"])
    for slot, expected in FORMAT_1["int8 decoded"].items():
        got = [np.ravel(x)[::37] for x in jax.tree.leaves(state.slots[slot])]
        chex.assert_trees_all_equal(got, expected)
    with pytest.raises(ValueError, match="which scales are theirs"):
        optx.migrate(
            FORMAT_1["int8"], ADAM, Backward(PARAMS["table"], PARAMS["table"]), previous=ADAM
        )


def test_format_1_lazy_bfloat16_opens():
    state = optx.migrate(FORMAT_1["lazy bfloat16"], ADAM, models.SMALL, previous=ADAM)
    assert_has_one_step(state, models.SMALL, 2**-7)


def test_format_1_buffers_find_their_leaves():
    params = nnx.state(models.Layers())
    assert_has_one_step(
        optx.migrate(FORMAT_1["nnx pack"], ADAM, params, previous=optx.pack(ADAM, 8)), params
    )
    tx = optx.groups({"conv": None}, ADAM)
    previous = optx.groups({"conv": None}, optx.pack(ADAM, 8))
    state = optx.migrate(FORMAT_1["pack"], tx, models.SMALL, previous=previous)
    chex.assert_trees_all_close(state, models.stepped(tx, models.SMALL), rtol=1e-6)
    with pytest.raises(ValueError, match="previous packs don't fill them"):
        optx.migrate(FORMAT_1["pack"], ADAM, models.SMALL, previous=optx.pack(ADAM, 8))


def test_format_1_buffers_leave_out_what_was_sharded():
    """As a sharded leaf did, the large one stayed whole although `previous` would pack it."""
    params = nnx.state(models.Layers())
    state = optx.migrate(FORMAT_1["nnx pack"], ADAM, params, previous=optx.pack(ADAM))
    assert_has_one_step(state, params)


@pytest.mark.parametrize("name", ["int8", "lazy bfloat16", "nnx pack"])
def test_format_1_fails_in_a_plain_restore(name, tmp_path):
    if name == "nnx pack":
        like = nnx.state(nnx.Optimizer(models.Layers(), optx.pack(ADAM, 8), wrt=nnx.Param))
    elif name == "int8":
        like = jax.eval_shape(FORMATS["int8"].init, models.FIELDS)
    else:
        like = FORMATS["bfloat16-lazy"].init(models.SMALL)
    with pytest.raises(ValueError, match=r"do not match|mismatch"):
        restorer(FORMAT_1[name], tmp_path)(like)
