import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optx
from tests.catalog import OPTIMIZERS, adamw, mesh, nbytes, optimizer, sample, train

pytestmark = pytest.mark.quick
PARAMS = sample()
GRADS = [sample(1), sample(2)]


def test_first_match_wins_and_frozen_leaves_have_no_state():
    tx = optx.groups({"dense/bias": optx.sgd(1.0), ("dense/*",): optax.sgd(2.0)}, default=None)
    updates, state = tx.update(GRADS[0], tx.init(PARAMS), PARAMS)
    assert_array_equal(updates["dense"]["bias"], -GRADS[0]["dense"]["bias"])
    assert_array_equal(updates["dense"]["kernel"], -2 * GRADS[0]["dense"]["kernel"])
    assert not updates["table"].any()
    assert nbytes(state) < 64


def test_a_clip_inside_a_group_leaves_out_frozen_leaves():
    tx = optx.groups({"table": None}, default=optx.clip_by_global_norm(1.0))
    updates, _ = tx.update(GRADS[0], tx.init(PARAMS))
    assert_allclose(optax.tree.norm(updates), 1, 1e-6)


def test_a_stock_group_takes_sparse_and_missing_gradients():
    rows = optx.IndexedSlices(jnp.ones((2, 128)), [1, 1], (32, 128))
    tx = optx.groups({"*bias": None}, default=optax.adagrad(0.1))
    got, _ = train(tx, PARAMS, [{"table": rows, "dense": None}] * 2)
    assert_allclose(
        got["table"], train(optax.adagrad(0.1), PARAMS["table"], [rows.to_dense()] * 2)[0], 1e-6
    )
    chex.assert_trees_all_equal(got["dense"], PARAMS["dense"])


def test_group_mistakes():
    with pytest.raises(ValueError, match=r"'tabel' matches no leaf.*'table'"):
        optx.groups({"tabel": None}, default=adamw()).init(PARAMS)
    with pytest.raises(ValueError, match="No pattern of groups matches 'dense/bias'"):
        optx.groups({"table": adamw()}).init(PARAMS)
    with pytest.raises(TypeError, match=r"group 'table' is 0\.1"):
        optx.groups({"table": 0.1})
    with pytest.raises(ValueError, match="'table' gets no leaf"):
        optx.groups({"*": adamw(), "table": None}).init(PARAMS)


def many(seed):
    rng = np.random.default_rng(seed)
    shapes = [(), (3,), (2, 5), (0,), (7,)] * 15 + [(130, 130)]
    return {f"w{i}": jnp.asarray(rng.standard_normal(shape)) for i, shape in enumerate(shapes)}


PACKABLE = {
    **{name: optimizer(name, weight_decay=0.1) for name in OPTIMIZERS},
    "global-clip": optax.chain(optx.clip_by_global_norm(1.0), optx.sgd(0.1)),
    "wrappers": optx.accumulate(optx.skip_nonfinite(adamw()), 2),
    "schedule-free": optx.schedule_free_adamw(0.1),
}


@pytest.mark.parametrize("name", PACKABLE)
def test_pack_gives_the_same_result(name):
    tx = PACKABLE[name]
    got, expected = (train(x, PARAMS, GRADS)[0] for x in (optx.pack(tx), tx))
    chex.assert_trees_all_close(got, expected, atol=1e-6)


def test_pack_with_many_shapes_and_dtypes():
    params = {**many(0), "half": jnp.ones(3, jnp.bfloat16), "steps": jnp.arange(2)}
    grads = [{**many(seed), "half": jnp.ones(3), "steps": None} for seed in (1, 2)]
    got, state = train(optx.pack(adamw()), params, grads)
    expected, _ = train(adamw(), {**params, "half": jnp.ones(3)}, grads)
    # Two stochastic roundings.
    assert_allclose(np.float32(got.pop("half")), expected.pop("half"), atol=2 * 2**-8)
    chex.assert_trees_all_close(got, expected, atol=1e-6)
    shapes = [x.shape for x in jax.tree.leaves(state.inner.slots["mu"])]
    assert len(shapes) == 5  # One bfloat16 buffer, three of float32, and the large leaf.
    assert (130, 130) in shapes


def by_rank(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def by_position(updates, params):
    return jax.tree.unflatten(
        jax.tree.structure(updates), [x / 2**i for i, x in enumerate(jax.tree.leaves(updates))]
    )


BOUNDED = {
    "pattern-mask": adamw(mask="*kernel"),
    "function-mask": adamw(mask=by_rank),
    "groups": optx.groups({"table": None}, default=adamw()),
    "int8": adamw(state_dtype="int8"),
    "clip_by_norm": optx.clip_by_norm(1.0),
    "standardize": optx.standardize(),
    "stock": optx.accumulate(optax.chain(optx.clip(1.0), optax.lamb(0.1)), 2),
    "by-position": optax.stateless(by_position),
    "no-scope": optx.scale_by_rule(optx.Rule(lambda g, slots, step: g / g.max())),
}


@pytest.mark.parametrize("name", BOUNDED)
def test_pack_refuses_what_depends_on_leaf_boundaries(name):
    with pytest.raises(ValueError, match="pack would change the result"):
        optx.pack(BOUNDED[name]).init(PARAMS)


def test_pack_inside_groups_stands_in_for_a_mask():
    tx = optx.groups(
        {"*bias": optx.pack(optx.adam(0.1))}, optx.pack(optx.adamw(0.1, weight_decay=1))
    )
    masked = optx.adamw(0.1, weight_decay=1, mask=by_rank)
    chex.assert_trees_all_close(
        train(tx, PARAMS, GRADS)[0], train(masked, PARAMS, GRADS)[0], atol=1e-6
    )


def test_pack_refuses_to_skip_part_of_a_buffer():
    for tx, grad in [
        (adamw(), None),
        (adamw(lazy=True), optx.IndexedSlices(jnp.ones((1, 128)), [0], (32, 128))),
    ]:
        grads = [{**GRADS[0], "table": grad}]
        with pytest.raises(ValueError, match=r"'table'.*exclude"):
            train(optx.pack(tx), PARAMS, grads)
        got, _ = train(optx.pack(tx, exclude="table"), PARAMS, grads)
        chex.assert_trees_all_close(got, train(tx, PARAMS, grads)[0], atol=1e-6)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.sharding
def test_pack_leaves_sharded_leaves_whole(kind):
    with jax.set_mesh(mesh(kind)):
        params = {
            "split": jax.device_put(np.ones(16), jax.P("data")),
            "a": jnp.ones(3),
            "b": jnp.ones(4),
        }
        _, state = train(optx.pack(adamw()), params, [params] * 2)
    shapes = {
        x.shape: x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(state.inner.slots["mu"])
    }
    assert shapes == {(7,): (7,), (16,): (2,)}
