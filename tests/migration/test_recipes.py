import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P

import optx
from tests.catalog import EVERYTHING, mesh, sample
from tests.migration.runs import RATE, assert_goes_on, gradient, next_update, plain, run, tree

PARAMS = tree()
ADAM = optx.adam(RATE)
EQUIVALENT = [
    ADAM,
    optx.chain(
        optx.clip_by_global_norm(99.0), optx.scale_by_adam(), optx.scale_by_learning_rate(RATE)
    ),
    optx.skip_spikes(optx.log_norms(optx.pack(ADAM, max_size=4), "*")),
    optx.kahan(optx.groups({"bias": optx.pack(optax.adam(RATE))}, optx.adam(RATE, lazy=True))),
    optx.pack(optx.accumulate(optx.skip_nonfinite(ADAM), 1)),
]


def scrambled(state):
    """Every array different from the fresh one and from the others, without running a step."""
    rng = np.random.default_rng(0)

    def fill(x):
        if x.dtype == np.uint8 and x.ndim == 1:  # The manifest of pack.
            return x
        values = rng.uniform(1, 9, x.shape) if x.dtype != np.int32 else np.ones(x.shape)
        return jnp.asarray(values.astype(x.dtype))

    return jax.tree.map(fill, state)


# At every=1 a window is never open, as it is in a scrambled state.
@pytest.mark.parametrize("name", sorted(EVERYTHING.keys() - {"accumulate-1"}))
def test_every_state_comes_through_its_own_recipe_unchanged(name):
    tx, params = EVERYTHING[name], {**sample(), "table": sample(dtype=jnp.bfloat16)["table"]}
    state = scrambled(tx.init(params))
    for given in (state, plain(state)):
        migrated = optx.migrate(given, tx, params, strict=True, trust=_slots(state) & {"nu"})
        chex.assert_trees_all_equal(*jax.device_get((migrated, state)), strict=True)


def _slots(state):
    keys = (key for path, _ in jax.tree.leaves_with_path(state) for key in path)
    return {getattr(key, "key", None) for key in keys}


@pytest.mark.parametrize("index", range(len(EQUIVALENT)))
def test_an_equivalent_recipe_takes_the_same_step(index):
    old, new = EQUIVALENT[index], EQUIVALENT[index - 1]
    state = run(ADAM, PARAMS)
    between = optx.migrate(state, old, PARAMS, strict=True)
    migrated = optx.migrate(plain(between), new, PARAMS, strict=True)
    assert_goes_on(ADAM, state, new, migrated, PARAMS)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(("dtype", "error"), [("bfloat16", 2**-8), ("int8", 0.1)])
def test_crosses_storage_formats(dtype, error, lazy):
    params, small = tree(table=(32, 128)), optx.adam(RATE, state_dtype=dtype, lazy=lazy)
    state = run(ADAM, params)
    between = optx.migrate(state, small, params, strict=True)
    chex.assert_trees_all_equal_shapes_and_dtypes(between, small.init(params))
    back = optx.migrate(plain(between), ADAM, params, strict=True)
    for name, slot in state.slots.items():
        distance = np.linalg.norm(back.slots[name]["table"] - slot["table"])
        assert 0 < distance < error * np.linalg.norm(slot["table"])


def test_a_thawed_leaf_starts_afresh_at_the_current_rate():
    state = run(optx.groups({"bias": None}, ADAM), PARAMS)
    with pytest.warns(optx.MigrationWarning, match="started mu, nu afresh: 'bias'"):
        migrated = optx.migrate(plain(state), ADAM, PARAMS)
    assert migrated.leaf_counts.tolist() == [0, 3]
    update = next_update(ADAM, migrated, PARAMS)["bias"]
    np.testing.assert_allclose(update, -RATE(3) * np.sign(gradient(PARAMS, 99)["bias"]), rtol=1e-4)
    with pytest.raises(ValueError, match=r"(?s)strict.*dropped mu, nu: 'bias'"):
        optx.migrate(migrated, optx.groups({"bias": None}, ADAM), PARAMS, strict=True)
    with pytest.raises(ValueError, match=r"'bias' has had 0 gradients.* pack's exclude"):
        optx.migrate(state, optx.pack(ADAM), PARAMS)


def test_renamed_leaves_keep_their_slots_and_counts():
    old = {"a": {"w": jnp.ones(2)}, "m": jnp.ones(2)}
    new = {"z": {"w": jnp.ones(2)}, "m": jnp.ones(2)}
    state = ADAM.update({"a": {"w": jnp.ones(2)}, "m": None}, ADAM.init(old))[1]
    migrated = optx.migrate(plain(state), ADAM, new, renamed={"a": "z"}, strict=True)
    assert migrated.leaf_counts.tolist() == [0, 1]
    chex.assert_trees_all_equal(migrated.slots["mu"]["z"], state.slots["mu"]["a"])
    for renamed, message in [
        ({"b": "z"}, "no slots"),
        ({"a": "y"}, "doesn't have"),
        ({"a/w": "m"}, "both"),
    ]:
        with pytest.raises(ValueError, match=message):
            optx.migrate(state, ADAM, new, renamed=renamed)


def test_new_rows_take_no_outsized_step():
    before, after = tree(table=(8, 4), head=(4, 8)), tree(table=(12, 4), head=(4, 12))
    tx = optx.adam(1.0)
    grads = gradient(jax.tree.map(lambda p: np.empty((2000, *p.shape), p.dtype), before), 1)
    state, _ = jax.lax.scan(lambda s, g: (tx.update(g, s)[1], None), tx.init(before), grads)
    with pytest.warns(optx.MigrationWarning, match="grew from 8 to 12.*'head', 'table'"):
        migrated = optx.migrate(state, tx, after)
    for name in ("mu", "nu"):
        np.testing.assert_array_equal(migrated.slots[name]["table"][:8], state.slots[name]["table"])
        np.testing.assert_array_equal(
            migrated.slots[name]["head"][:, :8], state.slots[name]["head"]
        )
    assert not migrated.slots["mu"]["table"][8:].any()
    assert 0.05 < np.abs(next_update(tx, migrated, after)["table"][8:]).max() < 1
    with pytest.raises(ValueError, match=r"can only grow.*afresh='head'"):
        optx.migrate(migrated, tx, before)


def test_slots_of_their_own_shape_grow_too():
    before, after = tree(table=(8, 4)), tree(1, table=(12, 4))
    tx = optx.average_weights(optx.rowwise_adagrad(1.0, 0.5), 0.9)
    state = run(tx, before)
    with pytest.warns(optx.MigrationWarning, match="grew"):
        migrated = optx.migrate(plain(state), tx, after)
    expected = [*state.inner.slots["row_squares"]["table"], *[0.5] * 4]
    np.testing.assert_array_equal(migrated.inner.slots["row_squares"]["table"], expected)
    np.testing.assert_array_equal(
        optx.eval_params(migrated, after)["table"][8:], after["table"][8:]
    )


def test_an_open_window_carries_over_or_is_reported():
    old, new = optx.accumulate(ADAM, 3), optx.pack(optx.accumulate(ADAM, lambda step: 3))
    state = run(old, PARAMS, 5)
    assert_goes_on(old, state, new, optx.migrate(plain(state), new, PARAMS, strict=True), PARAMS)
    with pytest.warns(optx.MigrationWarning, match="open accumulation window of 2 calls"):
        assert optx.migrate(state, ADAM, PARAMS).count == 1
    assert optx.migrate(run(old, PARAMS, 6), ADAM, PARAMS, strict=True).count == 2


def test_between_adam_and_the_matrix_optimizers():
    named = {"matrices": {"kernel": "matrix"}}
    muon, soap = optx.muon(RATE, **named), optx.soap(RATE, **named)
    state = run(ADAM, PARAMS)
    with pytest.warns(optx.MigrationWarning, match="dropped nu: 'kernel'$"):
        migrated = optx.migrate(state, muon, PARAMS)
    chex.assert_trees_all_equal(migrated.slots["mu"], state.slots["mu"])
    with pytest.warns(optx.MigrationWarning, match="started mu, nu afresh: 'kernel'$"):
        back = optx.migrate(plain(migrated), ADAM, PARAMS)
    assert back.leaf_counts.tolist() == [3, 0]
    assert not back.slots["mu"]["kernel"].any()
    with pytest.warns(optx.MigrationWarning, match="afresh: 'kernel'$"):
        rotated = plain(optx.migrate(state, soap, PARAMS))
    with pytest.raises(ValueError, match="'nu' at 'kernel' is of the kind 'rotated'"):
        optx.migrate(rotated, ADAM, PARAMS)
    with pytest.warns(optx.MigrationWarning):
        assert optx.migrate(rotated, ADAM, PARAMS, afresh="kernel").leaf_counts.tolist() == [3, 0]


def test_says_when_a_count_cannot_be_kept():
    with pytest.warns(optx.MigrationWarning, match="lowered counts"):
        assert optx.migrate(run(ADAM, PARAMS), ADAM, PARAMS, step=1).leaf_counts.tolist() == [1, 1]
    with pytest.warns(optx.MigrationWarning, match="started mu, nu afresh"):
        optx.migrate(optax.rmsprop(0.1).init(PARAMS), ADAM, PARAMS)


def test_two_parts_with_one_slot_pair_in_order_or_are_refused():
    twice = optx.chain(optx.scale_by_momentum(0.5), optx.sgd(RATE, 0.9))
    state = run(twice, PARAMS)
    chex.assert_trees_all_equal(optx.migrate(plain(state), twice, PARAMS, strict=True), state)
    with pytest.raises(ValueError, match="in 2 of the old state's parts and 1 of the new"):
        optx.migrate(state, optx.sgd(RATE, 0.9), PARAMS)
    assert optx.migrate(state[1], optx.sgd(RATE, 0.9), PARAMS, strict=True, step=7).count == 7


def test_a_dropped_residual_or_count_of_skips_is_reported():
    params, tx = jnp.ones(3, jnp.bfloat16), optx.skip_nonfinite(optx.kahan(optx.sgd(1e-3)))
    state = run(tx, params)._replace(skipped=2)
    with pytest.warns(optx.MigrationWarning, match=r"(?s)residual: the root.*skip_nonfinite"):
        optx.migrate(state, optx.sgd(1e-3), params)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.sharding
def test_keeps_the_shardings_of_init(kind):
    grid = mesh(kind, (4, 2), ("data", "model"))
    before, after = tree(table=(30, 128), bias=(8,)), tree(table=(32, 128), bias=(8,))
    specs = {"table": P(None, "model"), "bias": P()}
    placed = {k: jax.device_put(x, NamedSharding(grid, specs[k])) for k, x in after.items()}
    state = run(optx.pack(ADAM, 100), before)
    small = optx.adam(RATE, state_dtype="int8")
    tx = optx.shard_state(small, grid, "data")
    with pytest.warns(optx.MigrationWarning, match="grew"):
        expected = optx.migrate(state, small, after)
        with jax.set_mesh(grid):
            migrated = optx.migrate(state, tx, placed)
    for got, fresh in zip(*map(jax.tree.leaves, (migrated, tx.init(placed))), strict=True):
        assert got.sharding == fresh.sharding
    chex.assert_trees_all_equal(*jax.device_get((migrated, expected)))
    assert not any(x.committed for x in jax.tree.leaves(optx.migrate(migrated, ADAM, after)))


def test_refuses_bad_arguments():
    state = ADAM.init(PARAMS)
    with pytest.raises(TypeError, match="structure of params"):
        optx.migrate(PARAMS, ADAM, PARAMS)
    with pytest.raises(TypeError, match="state is a str"):
        optx.migrate("checkpoints/100", ADAM, PARAMS)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda params: optx.migrate(state, ADAM, params))(PARAMS)
    with pytest.raises(ValueError, match="afresh: the pattern 'mew'"):
        optx.migrate(state, ADAM, PARAMS, afresh="mew")
    with pytest.raises(ValueError, match="trust has 'mew'"):
        optx.migrate(state, ADAM, PARAMS, trust="mew")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (optx.scale_by_rmsprop(momentum=0.9), optx.rmsprop(0.1, momentum=0.9)),
        (optax.chain(optax.scale(-0.1), optax.trace(0.9)), optx.sgd(0.1, 0.9)),
    ],
)
def test_momentum_with_the_rate_inside_is_not_taken_for_one_without(old, new):
    with pytest.raises(ValueError, match="rate inside"):
        optx.migrate(run(old, PARAMS), new, PARAMS)


def test_new_rows_of_any_nonnegative_slot_start_at_the_largest():
    tx = optx.scale_by_rule(optx.Rule(lambda g, *_: g, {"second": optx.Slot(nonnegative=True)}))
    state = tx.init(jnp.ones(2))._replace(slots={"second": jnp.array([1.0, 4.0])})
    with pytest.warns(optx.MigrationWarning, match="grew"):
        assert optx.migrate(state, tx, jnp.ones(3)).slots["second"].tolist() == [1, 4, 4]
