"""The optimizers that read more than one element at a time, or keep more than the weights."""

import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import optx
from tests.catalog import nbytes, train, updates_of
from tests.compat import replay
from tests.recorders import problem

pytestmark = pytest.mark.numerical

SHAPES = {"tall": (9, 5), "deep": (5, 2, 6), "zero": (3,), "scalar": ()}
MASK = {"tall": True, "deep": False, "zero": True, "scalar": False}
RATE = optax.cosine_decay_schedule(0.1, 20)


def run(tx, shapes=SHAPES, arrange=lambda tree: tree):
    """How far 12 steps on gradients of many sizes move the weights."""
    rng = np.random.default_rng(0)
    params = {k: np.float32(rng.normal(size=s) * (k != "zero")) for k, s in shapes.items()}
    grads = [
        {k: np.float32(rng.normal(size=s) * 10 ** rng.uniform(-2, 1, s)) for k, s in shapes.items()}
        for _ in range(12)
    ]
    params, grads = arrange(params), map(arrange, grads)
    return optax.tree.sub(train(tx, params, grads)[0], params)


SMALL = {"min_dim_size_to_factor": 5}
OPTAX_CASES = [
    ("adafactor", {**SMALL, "learning_rate": None}),
    ("adafactor", {**SMALL, "momentum": 0.9, "weight_decay_rate": 0.01, "weight_decay_mask": MASK}),
    ("adafactor", {**SMALL, "decay_rate": 0.5, "decay_offset": -3, "clipping_threshold": None}),
    ("adafactor", {"factored": False, "multiply_by_parameter_scale": False, "eps": 1e-3}),
    ("lamb", {"b2": 0.9, "eps_root": 1e-4, "weight_decay": 0.3, "mask": MASK}),
    ("lars", {"trust_coefficient": 0.5, "weight_decay": 0.3, "weight_decay_mask": MASK}),
    ("lars", {"trust_coefficient": 0.5, "eps": 0.1, "trust_ratio_mask": MASK, "nesterov": True}),
]


@pytest.mark.parametrize(("name", "options"), OPTAX_CASES)
def test_matches_optax_as_the_weights_move(name, options):
    options = {"learning_rate": RATE, **options}
    got, expected = (run(getattr(lib, name)(**options)) for lib in (optx, optax))
    for key, moved in expected.items():
        assert_allclose(got[key], moved, atol=1e-5 * np.abs(moved).max(), err_msg=key)


@pytest.mark.parametrize(
    ("name", "options"),
    [("adafactor", SMALL), ("lamb", {}), ("lars", {}), ("lion", {"cautious": True})],
)
def test_stacked_layers_step_as_separate_ones(name, options):
    make, shapes = getattr(optx, name), {"w": (2, 6, 5)}
    stacked = run(make(0.1, weight_decay=0.1, stacked="w", **options), shapes)
    separate = run(make(0.1, weight_decay=0.1, **options), shapes, lambda tree: list(tree["w"]))
    assert_allclose(stacked["w"], np.stack(separate), atol=1e-5)


def test_adafactor_keeps_two_vectors_for_a_matrix():
    state = jax.eval_shape(optx.adafactor().init, jnp.zeros((128, 256)))
    assert nbytes(state.slots) == 4 * (128 + 256)


@pytest.mark.parametrize("name", ["adafactor", "lamb"])
def test_zero_huge_and_empty_gradients_stay_finite(name):
    tx = getattr(optx, name)(0.1, **({"min_dim_size_to_factor": 0} if name == "adafactor" else {}))
    sizes = jnp.array([0, 1e30, 1e-30, 1])[:, None, None]
    grads = [sizes * jnp.ones(shape) for shape in [(3, 4), (1, 4), (0, 4)]]
    chex.assert_tree_all_finite(updates_of(tx, grads))


def test_adafactor_under_inject_hyperparams():
    inject = optax.inject_hyperparams(optx.adafactor, static_args="min_dim_size_to_factor")
    grads = jnp.arange(6.0).reshape(2, 3)
    expected = updates_of(optax.adafactor(0.1, momentum=0.9), grads)
    assert_allclose(updates_of(inject(0.1, momentum=0.9), grads), expected, rtol=1e-5)
    with pytest.raises(TypeError, match="static_args='min_dim_size_to_factor'"):
        updates_of(optax.inject_hyperparams(optx.adafactor)(0.1), grads)
    with pytest.raises(ValueError, match="weight_decay and weight_decay_rate are the same"):
        optx.adafactor(weight_decay=0.1, weight_decay_rate=0.1)


def test_rowwise_adagrad_moves_only_the_listed_rows():
    rng = np.random.default_rng(0)
    start, values = rng.normal(size=(6, 3)), rng.normal(size=(5, 4, 3))
    table, sums, ids = start.copy(), np.zeros(6), rng.integers(0, 5, (5, 4))
    for rows, indices in zip(values, ids, strict=True):
        for row in set(indices):
            g = rows[indices == row].sum(0) + 0.2 * table[row]
            sums[row] += np.mean(g**2)
            table[row] -= 0.1 * g / (np.sqrt(sums[row]) + 1e-8)
    grads = [optx.IndexedSlices(*pair, (6, 3)) for pair in zip(values, ids, strict=True)]
    got, state = train(optx.rowwise_adagrad(0.1, weight_decay=0.2), jnp.asarray(start), grads)
    assert_allclose(got, table, atol=1e-6)
    assert nbytes(state.slots) == 4 * 6


def test_cautious_adamw_on_its_second_step():
    grads, params = np.array([[4.0, 4, 1, 1], [-1, -1, 1, 1]]), np.array([1.0, -1, 1, -1])
    d = (0.09 * grads[0] + 0.1 * grads[1]) / 0.19
    d /= np.sqrt((0.999 * grads[0] ** 2 + grads[1] ** 2) / 1.999)
    tx = optx.adamw(1.0, weight_decay=0.5, cautious=True, cautious_decay=True)
    expected = -(2 * d * [0, 0, 1, 1] + 0.5 * params * [1, 0, 1, 0])
    assert_allclose(updates_of(tx, jnp.asarray(grads), jnp.asarray(params))[1], expected, 1e-4)


SCHEDULE_FREE = json.loads((problem.RECORDINGS / "schedulefree.json").read_text())["runs"]


@pytest.mark.parametrize("recorded", SCHEDULE_FREE, ids=lambda run: run["recipe"])
def test_schedule_free_matches_its_authors(recorded):
    tx = problem.evaluate(recorded["recipe"], vars(optx))
    start, grads = problem.start(recorded["recipe"]), list(problem.gradients("dense"))
    trained, state = train(tx, start, grads)
    expected = recorded["after"][str(len(grads))]
    averaged = {name: expected[f"eval/{name}"] for name in start}
    assert replay.error(start, trained, expected) < replay.TOLERANCE
    assert replay.error(start, optx.eval_params(state, trained), averaged) < replay.TOLERANCE
