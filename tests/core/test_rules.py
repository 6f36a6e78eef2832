"""The rules against their papers and against Optax."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import optx
from tests.catalog import MORE_OPTIMIZERS, OPTIMIZERS, optimizer, updates_of
from tests.core import papers

pytestmark = [pytest.mark.quick, pytest.mark.numerical]
SHARED = [name for name in OPTIMIZERS + MORE_OPTIMIZERS if hasattr(optax, name)]


def gradients(dtype=np.float32, steps=30):
    rng = np.random.default_rng(0)
    return (rng.standard_normal((steps, 12)) * np.logspace(-4, 1, 12)).astype(dtype)


def fading(k):
    return 1 / (1 + k)


CASES = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9}),
    ("sgd", {"momentum": 0.8, "nesterov": True}),
    ("adam", {}),
    ("adam", {"b1": 0.5, "b2": 0.9, "eps": 1e-3}),
    ("adamw", {"weight_decay": 0.1}),
    ("amsgrad", {"b2": 0.8}),
    ("adagrad", {}),
    ("rmsprop", {}),
    ("rmsprop", {"centered": True, "momentum": 0.5}),
    ("adadelta", {}),
    ("adadelta", {"rho": 0.0}),
    ("addsign", {}),
    ("addsign", {"alpha": 1.5, "beta": 0.5, "sign_decay": fading}),
    ("powersign", {}),
    ("powersign", {"base": 2.0, "sign_decay": fading}),
    ("adabound", {}),
    ("adabound", {"gamma": 0.1, "b2": 0.8, "amsbound": True}),
]
# Half a unit in the last place for the 16-bit types, since only the result is rounded.
TOLERANCE = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 0, "float64": 0}


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("name", "options"), CASES)
def test_matches_the_paper(name, options, dtype):
    grads = gradients(jnp.dtype(dtype))
    ours = {"bias_correction_mu": False, "bias_correction_nu": False} if name == "amsgrad" else {}
    theirs = {"param": 1.0} if name == "adamw" else {}
    expected = np.array(list(getattr(papers, name)(grads.astype(float), 0.05, **options, **theirs)))
    if dtype == "float64" and "sign_decay" in options:
        options = {**options, "sign_decay": lambda k: fading(k.astype(float))}
    with jax.enable_x64(dtype == "float64"):
        # 16-bit weights would round the updates to their own last digit.
        params = jnp.ones(grads.shape[1:], jnp.promote_types(dtype, "float32"))
        got = updates_of(getattr(optx, name)(0.05, **options, **ours), jnp.asarray(grads), params)
    assert got.dtype == params.dtype
    arithmetic = (1e-12 if dtype == "float64" else 3e-5) * np.abs(expected).max(0)
    rounding = TOLERANCE[got.dtype.name] * np.abs(expected) + float(
        jnp.finfo(got.dtype).smallest_subnormal
    )
    np.testing.assert_array_less(np.abs(np.asarray(got, float) - expected), arithmetic + rounding)


SCHEDULE = optax.cosine_decay_schedule(0.1, 40)
NEWER_OPTAX = pytest.mark.skipif(
    optax.__version__ == "0.2.6",
    reason="Optax 0.2.6 never advances a decay's schedule, and its AMSGrad lacks two arguments",
)
OPTAX_CASES = [
    *((name, {}) for name in SHARED),
    ("sgd", {"momentum": 0.9, "nesterov": True}),
    ("adam", {"b1": 0.5, "b2": 0.9, "eps": 1e-4, "eps_root": 1e-6, "nesterov": True}),
    pytest.param(
        "adamw", {"weight_decay": SCHEDULE, "mask": {"w": True, "b": False}}, marks=NEWER_OPTAX
    ),
    ("adamw", {"weight_decay": 0.3, "mask": lambda p: jax.tree.map(lambda x: x.ndim > 0, p)}),
    pytest.param("amsgrad", {"b2": 0.5, "bias_correction_mu": False}, marks=NEWER_OPTAX),
    pytest.param(
        "amsgrad", {"b2": 0.5, "eps_root": 1e-5, "bias_correction_nu": False}, marks=NEWER_OPTAX
    ),
    ("adadelta", {"learning_rate": None}),
    ("adadelta", {"weight_decay": 0.1, "weight_decay_mask": {"w": True, "b": False}}),
    ("adagrad", {"initial_accumulator_value": 0.0, "eps": 1e-3}),
    ("rmsprop", {"momentum": 0.9, "nesterov": True, "initial_scale": 1.0}),
    ("rmsprop", {"eps_in_sqrt": False, "bias_correction": True}),
    ("rmsprop", {"centered": True, "momentum": 0.5, "eps_in_sqrt": False}),
    ("rmsprop", {"centered": True, "bias_correction": True, "initial_scale": 1.0}),
    ("adamax", {"b1": 0.999, "b2": 0.8, "eps": 1e-3}),
    ("lion", {"b1": 0.5, "b2": 0.8, "weight_decay": 0.3, "mask": {"w": True, "b": False}}),
    ("nadamw", {"b1": 0.5, "weight_decay": 0.3, "mask": {"w": True, "b": False}}),
    ("radam", {"b2": 0.9, "eps": 1e-3, "eps_root": 1e-5, "threshold": 8.0, "nesterov": True}),
]


@pytest.mark.parametrize(("name", "options"), OPTAX_CASES)
def test_matches_optax(name, options):
    grads = {"w": jnp.asarray(gradients()), "b": jnp.asarray(gradients()[:, -1])}
    options = {"learning_rate": SCHEDULE, **options}
    got, expected = (updates_of(getattr(lib, name)(**options), grads) for lib in (optx, optax))
    for key in grads:
        size = np.abs(expected[key]).max(0)
        assert_allclose(got[key] / size, expected[key] / size, atol=2e-6)


@pytest.mark.parametrize("name", SHARED)
def test_signature_extends_optax(name):
    ours, theirs = (inspect.signature(getattr(lib, name)).parameters for lib in (optx, optax))
    described = [[(p.name, p.default, p.kind) for p in x.values()] for x in (ours, theirs)]
    assert described[0][: len(theirs)] == described[1]


@pytest.mark.parametrize("name", [name for name in SHARED if name != "adadelta"])
def test_complex_parameters_match_optax(name):
    grads = jnp.asarray(gradients() + 1j * gradients()[::-1])
    got, expected = (updates_of(getattr(lib, name)(0.1), grads) for lib in (optx, optax))
    assert_allclose(got, expected, rtol=2e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_complex_steps_turn_with_the_gradient(name):
    # Optax's Adadelta squares g itself, not |g|, and so fails this.
    tx, turn = optimizer(name, weight_decay=0.0), np.complex64(0.6 + 0.8j)
    expected = turn * np.asarray(updates_of(tx, jnp.asarray(gradients())))
    with jax.numpy_dtype_promotion("strict"):
        got = updates_of(tx, jnp.asarray(turn * gradients()))
    size = np.abs(expected).max(0)
    assert_allclose(got / size, expected / size, atol=1e-5)


def test_optax_dtype_arguments_set_that_slot_alone():
    slots = optx.adam(0.1, mu_dtype=jnp.bfloat16).init(jnp.ones(2)).slots
    assert (slots["mu"].dtype, slots["nu"].dtype) == (jnp.bfloat16, jnp.float32)
    tiny = jnp.array([[2e-7, 0.3]])
    got, expected = (updates_of(lib.adam(0.1, mu_dtype="float16"), tiny) for lib in (optx, optax))
    assert_allclose(got, expected, 1e-6)
    assert optx.sgd(0.1, 0.9, False, "float16").init(jnp.ones(2)).slots["trace"].dtype == "float16"


@pytest.mark.parametrize("base", [None, 0.5])
def test_adabound_bounds_follow_the_schedule(base):
    rates = np.linspace(0 if base else 0.2, 0.05, 30, dtype=np.float32)
    tx = optx.adabound(lambda k: jnp.asarray(rates)[k], gamma=0.1, base_learning_rate=base)
    expected = list(papers.adabound(gradients().astype(float), rates, gamma=0.1, base=base))
    assert_allclose(updates_of(tx, jnp.asarray(gradients())), expected, rtol=1e-4)


def test_adabound_needs_a_base_rate_for_a_warm_up():
    with pytest.raises(ValueError, match="base_learning_rate"):
        optx.adabound(optax.linear_schedule(0, 0.1, 10))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_pieces_chain_into_the_optimizer(name):
    piece = {"sgd": "momentum", "adamw": "adam"}.get(name, name)
    direction = getattr(optx, f"scale_by_{piece}")(*([0.1] if name == "adabound" else []))
    steps = [optx.add_decayed_weights(0.3), direction]
    chain = optax.chain(
        *steps[:: -1 if name == "adamw" else 1], optx.scale_by_learning_rate(SCHEDULE)
    )
    grads = jnp.asarray(gradients())
    expected = updates_of(optimizer(name, SCHEDULE, weight_decay=0.3), grads)
    assert_allclose(updates_of(chain, grads), expected, rtol=2e-5, atol=1e-7)


def test_sign_decays():
    k = np.arange(14)
    s = np.minimum(k, 10)
    curves = {
        optx.sign_decay.linear(10): 1 - s / 10,
        optx.sign_decay.cosine(10): (1 + np.cos(np.pi * s / 10)) / 2,
        optx.sign_decay.cosine(10, 2, 1.4): (1 + np.cos(4 * np.pi * s / 10)) / 2 * (k < 7),
        optx.sign_decay.restart(10, 3): (1 + np.cos(np.pi * (3 * s % 10) / 10)) / 2,
        optx.sign_decay.restart(10, 1, 1): (1 + np.cos(np.pi * s / 10)) / 2 * (k < 10),
    }
    for decay, expected in curves.items():
        assert_allclose(decay(k), expected, atol=1e-6)


def test_float16_adam_at_the_default_epsilon():
    (update,) = updates_of(optx.adam(2.0**-10), jnp.array([[0, 1e-2, 1]], jnp.float16))
    np.testing.assert_array_equal(update, np.float16([0, -(2.0**-10), -(2.0**-10)]), strict=True)


def test_second_moment_of_bfloat16_parameters_does_not_stall():
    steps = updates_of(optx.adam(1.0), jnp.ones((3000, 1)), jnp.ones(1, jnp.bfloat16))
    assert_allclose(np.float32(steps).mean(), -1, rtol=1e-4)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_centered_rmsprop_on_equal_gradients(state_dtype):
    grads = jnp.broadcast_to(jnp.linspace(0.1, 30, 4096), (500, 4096))
    steps = updates_of(optx.rmsprop(0.01, centered=True, state_dtype=state_dtype), grads)
    assert np.isfinite(steps).all()
    assert (steps < 0).all()


@pytest.mark.parametrize("name", ["adam", "amsgrad", "adagrad", "rmsprop", "adadelta", "adabound"])
def test_zero_over_zero_is_no_step(name):
    assert not updates_of(optimizer(name, eps=0.0, weight_decay=0), jnp.zeros((2, 3))).any()
