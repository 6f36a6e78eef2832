import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

import optx
from optx.arrays.indexed_slices import densified
from optx.base.trees import is_leaf
from tests.models import IDS, Equinox, Linen, Nnx, loss_of

TABLE = jax.random.normal(jax.random.key(0), (6, 3))
WILD = jnp.array([[0, 5, 5, -1], [6, 99, -7, 2]])


def assert_matches_jax(fun, params, tables, *args, count=1, atol=1e-6):
    value, grads = jax.jit(optx.sparse_value_and_grad(fun, tables))(params, *args)
    leaves = jax.tree.leaves(grads, is_leaf)
    assert sum(isinstance(leaf, optx.IndexedSlices) for leaf in leaves) == count
    expected = jax.jit(jax.value_and_grad(fun))(params, *args)
    dense = jax.tree.map(densified, grads, is_leaf=is_leaf)
    chex.assert_trees_all_equal_dtypes(dense, expected[1])
    chex.assert_trees_all_close((value, dense), expected, rtol=1e-5, atol=atol)


READS = {
    "index": lambda t, ids: t[ids],
    "index-and-colon": lambda t, ids: t[ids, :],
    "take": lambda t, ids: jnp.nan_to_num(jnp.take(t, ids, axis=0)),
    "take-clip": lambda t, ids: jnp.take(t, ids, axis=0, mode="clip"),
    "take-wrap": lambda t, ids: jnp.take(t, ids, axis=0, mode="wrap"),
    "fill": lambda t, ids: t.at[ids].get(mode="fill", fill_value=2.0),
    "unsigned": lambda t, ids: t[ids.astype(jnp.uint32)],
    "unsigned-clip": lambda t, ids: jnp.take(t, ids.astype(jnp.uint32), axis=0, mode="clip"),
    "vmap": lambda t, ids: jax.vmap(jax.vmap(lambda i: t[i]))(ids),
    "vmap-inner-axis": lambda t, ids: jax.vmap(lambda i: t[i], 1, 2)(ids),
    "scalar": lambda t, ids: t[ids[1, 1]] + t[ids[0, 3]] + t[ids[1, 2]],
    "static": lambda t, ids: t[2] + t[1:5:2],
    "window": lambda t, ids: jax.lax.dynamic_slice_in_dim(t, ids[0, 1], 3),
    "twice": lambda t, ids: t[ids] * t[ids[::-1]],
    "ids-from-a-lookup": lambda t, ids: t[t[ids].argmax(-1)],
    "jit": lambda t, ids: jax.jit(lambda t: jax.jit(lambda t: t)(t)[ids])(t),
    "remat": lambda t, ids: t[ids] + jax.checkpoint(lambda t: jnp.sin(t[ids]) * t[1])(t) * t[ids],
    "remat-closure": lambda t, ids: jax.checkpoint(jax.checkpoint(lambda i: t[i] ** 2))(ids),
    "stopped": lambda t, ids: t[ids] @ jax.lax.stop_gradient(t).T,
    "full-length": lambda t, ids: ids[..., None, None] + t[:6],
    "two-lengths": lambda t, ids: jnp.concatenate([t[:4], t[:6] * 2]) @ TABLE.T,
    "no-ids": lambda t, ids: t[ids[:0]],
    "unused": lambda t, ids: jnp.ones(2),
}


@pytest.mark.parametrize("name", READS)
def test_lookups_with_ids_out_of_range(name):
    def fun(params, ids):
        rows = READS[name](params["t"], ids)
        return jnp.sum(jnp.cos(rows * params["w"]) * jnp.arange(rows.size).reshape(rows.shape))

    assert_matches_jax(fun, {"t": TABLE, "w": jnp.array(0.7)}, "t", WILD, atol=1e-5)


@pytest.mark.parametrize("mode", ["promise_in_bounds", "clip", "fill"])
def test_arithmetic_before_the_lookup(mode):
    def fun(p, ids):
        table = (1 - p["t"] * p["c"]) / p["columns"]
        rows = table.at[ids].get(mode=mode, fill_value=2.0 if mode == "fill" else None)
        return jnp.sin(rows + jax.vmap(lambda i: -table[i], 1, 1)(ids) * table[2]).sum()

    params = {"t": TABLE, "c": jnp.array(0.7), "columns": jnp.array([1.0, 2.0, -3.0])}
    assert_matches_jax(fun, params, "t", WILD, atol=1e-5)
    assert len(optx.sparse_grad(lambda t: (t * 8)[IDS].sum(), "*")(TABLE).values) == IDS.size


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_the_extreme_starts_of_each_dtype(dtype):
    def fun(t, starts):
        windows = [jax.lax.dynamic_slice_in_dim(t, start, 2) for start in starts]
        rows = jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(t, start, 1))(starts)
        return sum(jnp.sin(x).sum() for x in [*windows, rows, t[starts]])

    info = np.iinfo(dtype)
    with jax.enable_x64(info.bits == 64):
        starts = np.array([info.min, info.max, info.max // 2 + 2], dtype)
        assert_matches_jax(fun, TABLE, "*", starts)


@pytest.mark.quick
def test_a_position_table_at_full_length_beside_a_token_table():
    def fun(p, ids):
        logits = jnp.tanh(p["tokens"][ids] + p["positions"][: len(ids)]) @ TABLE.T
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids).sum() + logits[-1, 0]

    for ids in (IDS.ravel()[:4] % 6, IDS.ravel() % 6):
        assert_matches_jax(fun, {"tokens": TABLE, "positions": -TABLE}, "*", ids, count=2)


def test_a_table_that_only_aux_uses_lists_no_rows():
    grad, _ = optx.sparse_grad(lambda t: (jnp.ones(()), t.sum()), "*", has_aux=True)(TABLE)
    assert grad.values.shape == (0, 3)


@pytest.mark.skipif(not hasattr(jax.config, "jax_remat3"), reason="This JAX has one remat.")
def test_the_next_remat():
    policy = jax.checkpoint_policies.save_only_these_names("table")
    named = jax.checkpoint(lambda t: jnp.sin(checkpoint_name(t, "table")[WILD]), policy=policy)
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        for read in (READS["remat"], READS["remat-closure"], lambda t, _: named(t)):
            assert_matches_jax(lambda t, read=read: read(t, WILD).sum(), TABLE, "*")
        with pytest.raises(ValueError, match="is used in `dot_general"):
            optx.sparse_grad(jax.checkpoint(lambda t: (jnp.ones(6) @ t).sum()), "*")(TABLE)
    finally:
        jax.config.update("jax_remat3", before)


def test_several_tables_of_other_ranks():
    params = {"t1": TABLE[:, 0], "t3": jnp.stack([TABLE, -TABLE], 1)}
    fun = lambda p: jnp.sum(p["t1"][WILD] * jnp.sin(p["t3"][WILD]).prod((2, 3)))  # noqa: E731
    assert_matches_jax(fun, params, ["t1", "t3"], count=2)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_linen(dtype):
    model = Linen(dtype)
    params = model.init(jax.random.key(0), IDS)
    atol = 2e-4 if dtype else 1e-6  # JAX sums duplicates in bfloat16, and optx in float32.
    assert_matches_jax(lambda p: loss_of(model.apply(p, IDS)), params, "*/embedding", atol=atol)


def test_a_table_of_one_row():
    graph, params = nnx.split(nnx.Embed(1, 3, rngs=nnx.Rngs(0)))
    assert_matches_jax(lambda p: loss_of(nnx.merge(graph, p)(0 * IDS)), params, "embedding")


def test_nnx():
    graph, params = nnx.split(Nnx())
    assert_matches_jax(lambda p: loss_of(nnx.merge(graph, p)(IDS)), params, "embed/embedding")
    assert_matches_jax(lambda model: loss_of(model(IDS)), Nnx(), "embed/embedding")


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = self.same = nnx.Embed(8, 4, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, ids, rngs):
        x = self.dropout(self.norm(self.embed(ids) * self.same(ids[::-1])))
        return loss_of(self.dropout(x, rngs=rngs))


@pytest.mark.quick
def test_nnx_dropout_batch_norm_and_sharing_as_under_nnx_grad():
    def train(grad):
        @nnx.jit
        def step(model, optimizer, rngs):
            grads = grad(lambda m, rngs: m(IDS, rngs))(model, rngs)
            optimizer.update(model, nnx.state(grads, nnx.Param))

        model, rngs = Stateful(), nnx.Rngs(1)
        optimizer = nnx.Optimizer(model, optx.sgd(0.1), wrt=nnx.Param)
        for _ in range(3):
            step(model, optimizer, rngs)
        return jax.tree.leaves(nnx.state((model, rngs), nnx.Not(nnx.RngKey)))

    sparse = train(lambda fun: optx.sparse_grad(fun, "embed/embedding"))
    chex.assert_trees_all_close(sparse, train(nnx.grad), rtol=1e-4, atol=1e-6)


def test_a_new_nnx_attribute_is_refused():
    def fun(model):
        model.outputs = nnx.Intermediate(outputs := model(IDS))
        return loss_of(outputs)

    with pytest.raises(ValueError, match="return the value as aux"):
        optx.sparse_grad(fun, "embed/embedding")(Nnx())


@pytest.mark.quick
def test_equinox():
    params, static = eqx.partition(Equinox(), eqx.is_array)
    assert_matches_jax(lambda p: loss_of(eqx.combine(p, static)(IDS)), params, "embed/weight")
    grads = optx.sparse_grad(lambda model: loss_of(model(IDS)), "embed/weight")(Equinox())
    assert grads.head.activation is None


def test_aux_may_hold_a_string():
    grad = optx.sparse_grad(lambda t: (t[WILD].sum(), ["train", 1]), "*", has_aux=True)
    assert grad(TABLE)[1] == ["train", 1]


def test_aux_may_use_the_whole_table_and_arguments_may_be_anything():
    def fun(params, name, *, power, unsorted):
        return jnp.sum(params[name][WILD] ** power), {"norm": jnp.linalg.norm(params[name])}

    options = {"power": 2, "unsorted": {1: 1, "a": 2}}
    grads, aux = optx.sparse_grad(fun, "t", has_aux=True)({"t": TABLE}, "t", **options)
    expected = jax.grad(fun, has_aux=True)({"t": TABLE}, "t", power=2, unsorted=None)
    chex.assert_trees_all_close(({"t": grads["t"].to_dense()}, aux), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("use", "operation"),
    [
        (lambda t: t[WILD] @ t.T, "transpose"),
        (lambda t: t[WILD] + (t**2).sum(), "integer_pow"),
        (lambda t: t[WILD, :2], "gather"),
        (lambda t: t[:, WILD], "gather"),
        (lambda t: jnp.take(t, WILD), "reshape"),
        (lambda t: jax.lax.map(lambda i: t[i], WILD), "scan"),
        (lambda t: jax.lax.cond(WILD[0, 0] > 0, lambda: t[WILD], lambda: -t[WILD]), "cond"),
        (lambda t: jax.checkpoint(lambda t: jnp.ones(6) @ t)(t), "dot_general"),
        (lambda t: jax.nn.relu(t)[WILD], "custom_jvp_call"),
        (lambda t: jnp.tanh(t)[WILD], "tanh"),
        (lambda t: jnp.concatenate([t, TABLE])[WILD], "concatenate"),
        (lambda t: (t * TABLE[:, :1])[WILD], "mul"),
    ],
)
def test_dense_uses_are_refused(use, operation):
    with pytest.raises(ValueError, match=f"table at 'a/t' is used in `{operation}"):
        optx.sparse_grad(lambda p: use(p["a"]["t"]).sum(), "*t")({"a": {"t": TABLE}})


def test_tied_output_layer_and_unmatched_pattern():
    model = Linen(tied=True)
    params, fun = model.init(jax.random.key(0), IDS), lambda p: model.apply(p, IDS).sum()
    with pytest.raises(ValueError, match="'params/embed/embedding' is used in"):
        optx.sparse_grad(fun, "*embedding")(params)
    with pytest.raises(ValueError, match="Nearest paths: 'params/embed/embedding'"):
        optx.sparse_grad(fun, "embedding")(params)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_whole_step_builds_nothing_table_sized(dtype):
    tx = optx.adam(0.1, lazy=True)

    def step(table, state, ids):
        grads = optx.sparse_grad(lambda t: loss_of(jnp.take(t.astype(dtype), ids, 0)), "*")(table)
        updates, state = tx.update(grads, state, table)
        return optax.apply_updates(table, updates), state

    table = jax.ShapeDtypeStruct((1_000_000, 64), jnp.float32)
    args = table, jax.eval_shape(tx.init, table), np.arange(4096)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10e6
