"""The model changes: leaves come, go, thaw, move and grow."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests.migration.runs import RATE, gradient, next_update, plain, remedy, run, tree

PARAMS = tree()
ADAM = optx.adam(RATE)


def test_a_thawed_leaf_starts_afresh_at_the_current_rate():
    frozen = optx.groups({"bias": None}, ADAM)
    state = run(frozen, PARAMS)
    migrated = optx.migrate(plain(state), ADAM, PARAMS, previous=frozen)
    assert migrated.leaf_counts.tolist() == [0, 3]
    update = next_update(ADAM, migrated, PARAMS)["bias"]
    np.testing.assert_allclose(update, -RATE(3) * np.sign(gradient(PARAMS, 99)["bias"]), rtol=1e-4)
    chex.assert_trees_all_equal(optx.migrate(migrated, frozen, PARAMS, previous=ADAM), state)
    with pytest.raises(ValueError, match=r"'bias' has had 0 gradients.* pack's exclude"):
        optx.migrate(state, optx.pack(ADAM), PARAMS, previous=frozen)


def test_previous_may_name_leaves_that_are_gone_and_need_not_cover_new_ones():
    old = optx.groups({"bias": optx.sgd(RATE, 0.9), "kernel": ADAM})
    state, params = run(old, PARAMS), tree(gain=(3,), kernel=(4, 3))
    with pytest.raises(ValueError, match=r"(?s)match nothing.*renamed=.*afresh=\['bias'\]"):
        optx.migrate(plain(state), ADAM, params, previous=old)
    migrated = optx.migrate(plain(state), ADAM, params, previous=old, afresh="bias")
    assert migrated.leaf_counts.tolist() == [0, 3]


def test_a_removed_leaf_that_was_frozen_needs_previous_params():
    old, params = optx.groups({"bias": None}, ADAM), tree(kernel=(4, 3))
    state = plain(run(old, PARAMS))
    with pytest.raises(ValueError, match="previous_params"):
        optx.migrate(state, ADAM, params, previous=old)
    assert optx.migrate(state, ADAM, params, previous=old, previous_params=PARAMS).leaf_counts == 3


def test_the_remedy_for_a_large_model_is_short_and_takes_only_what_is_lost():
    params = {f"layer{i}": tree() for i in range(12)} | {"head": tree()}
    muon = optx.muon(RATE, matrices={"layer*/kernel": "matrix", "head/*": "adamw"})
    state = muon.init(params)._replace(leaf_counts=jnp.ones(26, int))
    afresh = remedy("afresh", optx.migrate, state, ADAM, params, previous=muon, afresh="head/bias")
    assert afresh == ["head/bias", "layer*/kernel"]
    migrated = optx.migrate(state, ADAM, params, previous=muon, afresh=afresh)
    assert migrated.leaf_counts.tolist() == [0, 1] + [1, 0] * 12


@pytest.mark.parametrize("name", ["w[0]", "weights", "window", "mu"])
def test_the_remedy_names_a_leaf_that_looks_like_a_slot_or_a_pattern(name):
    tx = optx.average_weights(ADAM, 0.9)
    state, params = run(tx, tree(bias=(3,), **{name: (4,)})), tree(bias=(3,), **{name: (2,)})
    afresh = remedy("afresh", optx.migrate, state, tx, params, previous=tx)
    migrated = optx.migrate(state, tx, params, previous=tx, afresh=afresh)
    assert migrated.inner.leaf_counts.tolist() == migrated.average.leaf_counts.tolist() == [3, 0]


def test_freezing_one_leaf_costs_no_other_its_average():
    old = optx.average_weights(ADAM, 0.9)
    state, new = run(old, PARAMS), optx.groups({"bias": None}, old)
    afresh = remedy("afresh", optx.migrate, state, new, PARAMS, previous=old)
    migrated = optx.migrate(state, new, PARAMS, previous=old, afresh=afresh)
    np.testing.assert_array_equal(
        *(optx.eval_params(x, PARAMS)["kernel"] for x in (migrated, state))
    )


def test_paths_that_gained_a_prefix_need_a_rename():
    state, params = run(ADAM, PARAMS), {"params": PARAMS}
    with pytest.raises(ValueError, match=r"match nothing.*'bias', 'kernel'"):
        optx.migrate(state, ADAM, params, previous=ADAM)
    migrated = optx.migrate(plain(state), ADAM, params, previous=ADAM, renamed={"": "params"})
    chex.assert_trees_all_equal(migrated.slots["nu"]["params"], state.slots["nu"])


def test_renamed_leaves_keep_their_slots_and_counts():
    old = {"a": {"w": jnp.ones(2)}, "m": jnp.ones(2)}
    new = {"z": {"w": jnp.ones(2)}, "m": jnp.ones(2), "a": {"w": jnp.ones(2)}}
    state = ADAM.update({"a": {"w": jnp.ones(2)}, "m": None}, ADAM.init(old))[1]
    migrated = optx.migrate(plain(state), ADAM, new, previous=ADAM, renamed={"a": "z"})
    assert migrated.leaf_counts.tolist() == [0, 0, 1]
    chex.assert_trees_all_equal(migrated.slots["mu"]["z"], state.slots["mu"]["a"])
    for renamed, message in [
        ({"b": "z"}, "no slots"),
        ({"a": "y"}, "doesn't have"),
        ({"a/w": "m"}, "both"),
    ]:
        with pytest.raises(ValueError, match=message):
            optx.migrate(state, ADAM, new, previous=ADAM, renamed=renamed)


@pytest.mark.parametrize("key", [str, int])
def test_counts_follow_numbered_leaves_in_their_own_order(key):
    old = {"old": {key(i): jnp.ones(1) for i in (1, 2, 10)}}
    counts = jnp.array([int(i) for i in sorted(old["old"])])
    state = ADAM.init(old)._replace(count=jnp.int32(10), leaf_counts=counts)
    new = {"new": {key(i): jnp.ones(1) for i in (1, 2)}}
    options = {"previous": ADAM, "renamed": {"old": "new"}, "afresh": "new/10"}
    assert optx.migrate(plain(state), ADAM, new, **options).leaf_counts.tolist() == [1, 2]


@pytest.mark.parametrize("last", [optx.sgd(RATE), ADAM])
def test_standardize_keeps_each_leafs_own_statistics(last):
    tx, new = (
        optx.chain(optx.standardize(), last),
        {"z": PARAMS["bias"], "kernel": PARAMS["kernel"]},
    )
    state = run(tx, PARAMS)
    migrated = optx.migrate(plain(state), tx, new, previous=tx, renamed={"bias": "z"})
    chex.assert_trees_all_equal(migrated[0], jax.tree.map(jnp.flip, state[0]))
    more = {**PARAMS, "added": jnp.ones(2)}
    if last is not ADAM:  # No slot tells which leaf is the new one.
        with pytest.raises(ValueError, match=r"(?s)by position.*previous_params"):
            optx.migrate(plain(state), tx, more, previous=tx)
    given = None if last is ADAM else PARAMS
    migrated = optx.migrate(plain(state), tx, more, previous=tx, previous_params=given)
    assert migrated[0].variance.tolist() == [1, *state[0].variance.tolist()]


def test_new_rows_take_no_outsized_step():
    before, after = tree(table=(8, 4), head=(4, 8)), tree(table=(12, 4), head=(4, 12))
    tx = optx.adam(1.0)
    grads = gradient(jax.tree.map(lambda p: np.empty((2000, *p.shape), p.dtype), before), 1)
    state, _ = jax.lax.scan(lambda s, g: (tx.update(g, s)[1], None), tx.init(before), grads)
    migrated = optx.migrate(state, tx, after, previous=tx)
    for name, slot in state.slots.items():
        np.testing.assert_array_equal(migrated.slots[name]["table"][:8], slot["table"])
        np.testing.assert_array_equal(migrated.slots[name]["head"][:, :8], slot["head"])
    assert not migrated.slots["mu"]["table"][8:].any()
    assert 0.05 < np.abs(next_update(tx, migrated, after)["table"][8:]).max() < 1
    with pytest.raises(ValueError, match=r"other than by growing.*'head', 'table'"):
        optx.migrate(migrated, tx, before, previous=tx)


def test_new_rows_of_a_divisor_start_at_the_largest_even_where_the_old_are_zero():
    tx = optx.scale_by_rule(optx.Rule(lambda g, *_: g, {"second": optx.Slot(nonnegative=True)}))
    state = tx.init(jnp.ones((2, 3)))._replace(
        slots={"second": jnp.array([[1.0, 0, 2], [4, 0, 1]])}
    )
    grown = optx.migrate(state, tx, jnp.ones((3, 3)), previous=tx)
    assert grown.slots["second"].tolist() == [[1, 0, 2], [4, 0, 1], [4, 4, 2]]


def test_slots_of_their_own_shape_grow_too():
    before, after = tree(table=(8, 4)), tree(1, table=(12, 4))
    tx = optx.average_weights(optx.rowwise_adagrad(1.0, 0.5), 0.9)
    state = run(tx, before)
    migrated = optx.migrate(plain(state), tx, after, previous=tx)
    expected = [*state.inner.slots["row_squares"]["table"], *[0.5] * 4]
    np.testing.assert_array_equal(migrated.inner.slots["row_squares"]["table"], expected)
    averaged = optx.eval_params(migrated, after)["table"]
    np.testing.assert_array_equal(averaged[8:], after["table"][8:])
