"""The matrix optimizers' numbers on one device."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from optx.arrays import jax_names
from optx.optimizers.newton_schulz import POLAR_EXPRESS, orthogonalize
from tests import catalog
from tests.matrices import references


def draws(shapes, count):
    """Parameters, and `count` gradients."""
    rng = np.random.default_rng(0)
    trees = [{k: rng.normal(size=s) for k, s in shapes.items()} for _ in range(count + 1)]
    return trees[0], trees[1:]


def trained(tx, params, grads):
    return catalog.train(tx, *jax.tree.map(jnp.asarray, (params, grads)))[0]


def assert_moved_alike(got, expected, start, tolerance):
    assert np.linalg.norm(got - expected) < tolerance * np.linalg.norm(expected - start)


@pytest.fixture
def product_error(platform):
    """What Newton-Schulz's 16-bit products add to a step's error. A CPU's are in float32."""
    dtype = jnp.bfloat16 if platform == "tpu" else jnp.float16
    return 0 if platform == "cpu" else 4 * float(jnp.finfo(dtype).eps)


def test_the_quintics_are_those_of_the_paper():
    np.testing.assert_allclose(POLAR_EXPRESS, references.QUINTICS, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.numerical
def test_no_precision_blows_up_an_ill_conditioned_matrix(dtype):
    rng = np.random.default_rng(0)
    u, v = np.linalg.qr(rng.normal(size=(32, 32)))[0], np.linalg.qr(rng.normal(size=(128, 32)))[0]
    spectra = np.logspace(0, -1, 32), np.logspace(0, -5, 32), np.eye(32)[0]
    matrices = np.float32([(u * s) @ v.T for s in spectra])
    got = jax.jit(jax.vmap(lambda x: orthogonalize(x, dtype=dtype)))(matrices)
    assert np.linalg.norm(got, 2, (1, 2)).max() < 1.2
    assert_moved_alike(got[0], references.polar(matrices[0]), 0, 100 * jnp.finfo(dtype).eps)


@pytest.mark.numerical
def test_muon(product_error):
    shapes = {"square": (6, 6), "tall": (20, 5), "wide": (4, 12), "embed": (9, 4), "b": (4,)}
    params, grads = draws(shapes, 5)
    got = trained(optx.muon(0.1, 0.8, weight_decay=0.2), params, grads)
    for k in ("square", "tall", "wide"):
        *_, expected = references.muon(params[k], [g[k] for g in grads], 0.1, 0.8, 0.2)
        assert_moved_alike(got[k], expected, params[k], 2e-5 + product_error)
    others = [{k: tree[k] for k in ("embed", "b")} for tree in (params, *grads)]
    adamw = trained(optx.adamw(0.1, weight_decay=0.2), others[0], others[1:])
    for k in adamw:
        np.testing.assert_array_equal(got[k], adamw[k])


@pytest.mark.parametrize("orthogonal", [False, True])
@pytest.mark.numerical
def test_soap(orthogonal, product_error):
    # The long side of "tall" has no basis; it would start at low rank, and so be arbitrary.
    axes = {"square": (0, 1), "tall": (1,), "embed": (), "b": ()}
    params, grads = draws({"square": (6, 6), "tall": (20, 5), "embed": (9, 4), "b": (4,)}, 26)
    make = optx.soap_muon if orthogonal else optx.soap
    options = {"eps": 1e-3, "precondition_frequency": 3, "max_precondition_size": 10}
    tx = make(0.1, 0.9, 0.8, weight_decay=0.2, **options)
    got = trained(tx, params, grads)
    for k, start in params.items():
        own, settings = [g[k] for g in grads], (0.1, 0.9, 0.8, 1e-3, 3, 0.2, axes[k], orthogonal)
        *_, expected = references.soap(start, own, *settings)
        assert_moved_alike(got[k], expected, start, 1e-4 + orthogonal * product_error)
    slots = jax.eval_shape(tx.init, params).slots
    assert list(slots["left"]) == ["square"] and list(slots["right"]) == ["square", "tall"]


@pytest.mark.numerical
def test_stacked_and_fused_matrices_step_as_separate_ones():
    def apart(tree):
        parts = [part for layer in tree["w"] for part in np.split(np.asarray(layer), 3, 1)]
        return {str(i): part for i, part in enumerate(parts)}

    params, grads = draws({"w": (2, 4, 12)}, 3)
    got = apart(trained(optx.soap(0.1, stacked="w", matrices={"w": 3}), params, grads))
    expected = trained(optx.soap(0.1), apart(params), list(map(apart, grads)))
    for k in got:
        np.testing.assert_allclose(got[k], expected[k], atol=1e-5)


@pytest.mark.numerical
def test_a_leaf_refreshes_by_its_own_count():
    params, grads = draws({"a": (4, 4), "b": (4, 4)}, 6)
    tx = optx.soap(0.1, precondition_frequency=2)
    got = trained(tx, params, [grads[0] | {"b": None}, *grads[1:]])
    for k, seen in {"a": grads, "b": grads[1:]}.items():
        own = [g[k] for g in seen]
        *_, expected = references.soap(params[k], own, 0.1, 0.95, 0.95, 1e-8, 2, 0.01)
        assert_moved_alike(got[k], expected, params[k], 1e-3)


@pytest.mark.parametrize("name", ["muon", "soap_muon"])
@pytest.mark.numerical
def test_degenerate_gradients_stay_finite(name):
    shapes = {"w": (4, 9), "row": (1, 5), "empty": (0, 3)}
    params, (noise,) = jax.tree.map(jnp.asarray, draws(shapes, 1))
    tx = getattr(optx, name)(
        0.1, matrices={"*": "in out"}, **({} if name == "muon" else {"precondition_frequency": 2})
    )
    step = catalog.stepper(tx)
    rank_one = jax.tree.map(lambda x: x[:, :1] * x[:1], noise)
    for size in (0.0, 1e-30, 1.0, 1e20, 1e37):
        for grads in (noise, rank_one):
            carry = params, tx.init(params)
            for factor in (size, size, 1.0, size, 0.0):
                carry = step(*carry, jax.tree.map(lambda x: factor * x, grads))  # noqa: B023
            assert all(np.isfinite(x).all() for x in jax.tree.leaves(carry)), size


@pytest.mark.numerical
def test_muon_ignores_the_size_of_the_gradient(product_error):
    g, tx = jnp.asarray(draws({"w": (4, 9)}, 0)[0]["w"]), optx.muon(1.0, weight_decay=None)
    sizes = jnp.array([1.0, 1e-6, 1e37])
    updates = jax.jit(jax.vmap(lambda size: tx.update(size * g, tx.init(g))[0]))(sizes)
    np.testing.assert_allclose(updates[1:], [updates[0]] * 2, atol=1e-5 + product_error)


def large_steps(tx, g):
    """For several sizes of `g`, how many steps are large when ten of it are followed by zeros."""

    def sizes_of_steps(scale):
        def step(state, t):
            update, state = tx.update(jnp.where(t < 10, scale * g, 0), state, 0 * g)
            return state, jnp.linalg.norm(update)

        return jax.lax.scan(step, tx.init(g), jnp.arange(700))[1]

    sizes = jax.jit(jax.vmap(sizes_of_steps))(jnp.array([1.0, 1e-4, 1e-9]))
    return (sizes > 0.1 * sizes[0, 9]).sum(1)


def test_steps_die_away_with_the_gradient_no_later_than_in_optax():
    g = jnp.asarray(draws({"w": (6, 6)}, 0)[0]["w"])
    theirs = large_steps(optax.contrib.muon(1.0), g)
    for tx in optx.muon(1.0), optx.soap_muon(1.0):
        ours = large_steps(tx, g)
        assert (ours <= theirs).all() and (ours >= 9).all(), (ours, theirs)


@pytest.mark.parametrize("routine", ["eigh", "qr"])
def test_soap_keeps_its_bases_when_a_decomposition_fails(routine, monkeypatch):
    real = getattr(jnp.linalg, routine)
    monkeypatch.setattr(jnp.linalg, routine, lambda x: [y * jnp.nan for y in real(x)])
    size = {"eigh": 11, "qr": 13}[routine]  # Sizes that no other test has traced.
    params, grads = jax.tree.map(jnp.asarray, draws({"w": (size, size)}, 4))
    tx = optx.soap(0.1, precondition_frequency=2)
    params, state = catalog.train(tx, params, grads)
    basis = state.slots["left_basis"]["w"].reshape(size, size)
    assert np.isfinite(params["w"]).all()
    np.testing.assert_allclose(basis.T @ basis, np.eye(size), atol=1e-5)


def lowered(tx, params, platform="tpu"):
    traced = jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params), params)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_muon_multiplies_in_float16_on_either_kind_of_gpu(platform):
    products = re.findall(".*dot_general.*", lowered(optx.muon(0.1), jnp.ones((4, 8)), platform))
    assert products and all("xf16>" in line for line in products)


def test_soap_keeps_full_precision_on_a_tpu_whatever_the_dtypes():
    params, tx = jnp.ones((300, 8), jnp.bfloat16), optx.soap(0.1, state_dtype="bfloat16")
    products = re.findall(".*dot_general.*", lowered(tx, params))
    assert products and all("HIGHEST" in line and "bf16" not in line for line in products)
    slots = jax.eval_shape(tx.init, params).slots
    assert slots["nu"].dtype == jnp.bfloat16
    assert all(x.dtype == jnp.float32 for k in ("left", "left_basis") for x in slots[k].values())


def test_a_sweep_over_soap_calls_lapack_on_one_matrix_at_a_time():
    tx, params = optx.soap(0.1), jnp.ones((3, 5, 5))
    sweep = jax.jit(jax.vmap(lambda p: tx.update(p, tx.init(p), p)))
    calls = re.findall(r"@lapack_.*: \(tensor<([\dx]+)f32", sweep.lower(params).as_text())
    assert set(calls) == {"5x5x"}


def always_run(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        for inner in jax_names.jaxprs_in_params(eqn.params) if eqn.primitive.name != "cond" else ():
            yield from always_run(inner)


def test_soap_refreshes_under_a_real_condition():
    params, tx = [jnp.ones((4, 4))] * 2, optax.inject_hyperparams(optx.soap)(0.1)
    program = jax.make_jaxpr(tx.update)(params, jax.eval_shape(tx.init, params), params)
    assert {"eigh", "qr"} <= set(re.findall(r"(\w+)\[", str(program)))
    assert not {"eigh", "qr"} & set(always_run(program.jaxpr))


def test_the_products_follow_the_shapes_and_not_the_leaves():
    one, many = (lowered(optx.muon(0.1), [jnp.ones((4, 8))] * n) for n in (1, 6))
    assert one.count("dot_general") == many.count("dot_general") == 15
