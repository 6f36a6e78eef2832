"""PaddleOCR's sections against real Paddle, or float64 formulas where Paddle has no class."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from optx.compat import paddle
from optx.config import ConfigError, ConfigWarning

TEXT = Path(__file__).with_name("paddleocr.json").read_text()
for refused, same_to_paddle in {  # A value that is never reached, and a word that names no leaf.
    '[2],"values":[0.3,0.2,0.1]': '[2],"values":[0.3,0.1]',
    '[3,1,5],"values":[0.4,0.3,0.2,0.1]': '[3,5],"values":[0.4,0.2,0.1]',
    "block.norm absent": "block.norm",
}.items():
    TEXT = TEXT.replace(refused, same_to_paddle)
RECORDED = json.loads(TEXT)
RUN = RECORDED["epochs"], RECORDED["step_each_epoch"]


def nested(flat):
    tree = {}
    for path, value in flat.items():
        *parents, last = path.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = np.float32(value)
    return tree


START = nested(RECORDED["start"])
GRADIENTS = [nested(grads) for grads in RECORDED["gradients"]]


def train(tx, steps=30):
    @jax.jit
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, state = START, tx.init(START)
    for t in range(steps):
        params, state = step(params, state, GRADIENTS[t % len(GRADIENTS)])
    return flat(params)


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


def curve(lr, steps, epochs, step_each_epoch):
    _, schedule = optx.build_optimizer({"name": "Adam", "lr": lr}, epochs, step_each_epoch)
    with jax.numpy_dtype_promotion("strict"):
        return jax.jit(jax.vmap(schedule))(jnp.asarray(steps))


def c(x):
    return (1 + np.cos(np.pi * x)) / 2


@pytest.mark.parametrize("case", RECORDED["curves"], ids=lambda case: case["lr"]["name"])
def test_rates_match_paddle(case):
    actual = curve(case["lr"], np.arange(len(case["rates"])), *RUN)
    np.testing.assert_allclose(actual, case["rates"], rtol=2e-6, atol=1e-12)


@pytest.mark.parametrize("case", RECORDED["runs"], ids=lambda case: case["config"]["name"])
def test_training_matches_paddle(case):
    tx, _ = optx.build_optimizer(case["config"], *RUN)
    expected = flat(nested(case["end"]))
    moved = np.linalg.norm(expected - flat(START))
    assert np.linalg.norm(train(tx) - expected) < 1e-4 * moved


def test_long_cosine_is_accurate_to_its_last_step():
    steps = np.array([0, 1, 400_000, 999_000, 999_999])
    actual = curve({"name": "Cosine", "learning_rate": 0.1}, steps, 1000, 1000)
    np.testing.assert_allclose(actual, 0.1 * c(steps / 1e6), rtol=1e-4)


def test_cyclical_cosine():
    t = np.arange(40)
    lr = {"name": "CyclicalCosine", "learning_rate": 0.1, "cycle": 1.5, "warmup_epoch": 1}
    expected = np.where(t < 5, 0.1 * t / 5, 0.1 * c((t - 5) % 8 / 8))
    np.testing.assert_allclose(curve(lr, t, None, 5), expected, rtol=2e-6)


@pytest.mark.parametrize("warmup", [0, 2])
def test_two_step_cosine_resumes_after_epoch_200(warmup):
    s = np.arange(480)
    lr = {"name": "TwoStepCosine", "learning_rate": 0.1, "warmup_epoch": warmup}
    expected = 0.1 * np.where(s <= 400, c(s / 400), c(s / 480))
    np.testing.assert_allclose(curve(lr, s + 2 * warmup, 240, 2), expected, rtol=2e-6, atol=1e-12)


@pytest.mark.parametrize("strategy", ["cos", "linear"])
@pytest.mark.parametrize("three_phase", [False, True])
def test_one_cycle(strategy, three_phase):
    knots = [(0, 0.04), (9.5, 1.0), *[(19, 0.04)] * three_phase, (34, 4e-6)]
    steps, levels = np.transpose(knots)
    t = np.arange(40)
    position = np.interp(t, steps, np.arange(len(knots)))
    if strategy == "cos":
        position = np.floor(position) + 1 - c(position % 1)
    expected = np.interp(position, np.arange(len(knots)), levels)
    lr = {"name": "OneCycle", "max_lr": 1, "anneal_strategy": strategy, "three_phase": three_phase}
    np.testing.assert_allclose(curve(lr, t, 7, 5), expected, rtol=1e-5)


def test_cosine_l2_works_where_paddleocr_crashes():
    regularizer = {"name": "CosineL2", "factor": 0.5, "end_factor": 0.1, "warmup_epoch": 1}
    config = {"name": "Momentum", "momentum": 0, "lr": 0.1, "regularizer": regularizer}
    p = flat(START).astype(float)
    for t in range(35):
        factor = 0.1 + 0.4 * c(np.clip((t - 5) / 25, 0, 1))
        p -= 0.1 * (flat(GRADIENTS[t % 3]) + factor * p)
    np.testing.assert_allclose(train(optx.build_optimizer(config, *RUN)[0], 35), p, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("Adam", {}),
        ("AdamW", {}),
        ("Momentum", {"momentum": 0.9}),
        ("Adadelta", {"epsilon": 1e-4}),
        ("RMSProp", {"momentum": 0.5}),
    ],
)
def test_the_five_are_the_presets_with_more_options(name, keys):
    def program(tx):
        return str(jax.make_jaxpr(lambda p: tx.update(p, tx.init(p), p))(jnp.ones(2)))

    config = {"name": name, "lr": 0.1, "weight_decay": 0.2, **keys}
    preset = getattr(paddle, name)(0.1, weight_decay=0.2, **keys)
    assert program(optx.build_optimizer(config)[0]) == program(preset)

    tx, _ = optx.build_optimizer({**config, "state_dtype": "BFloat16", "lazy": True})
    table, rows = jnp.ones((4, 2)), optx.IndexedSlices(jnp.ones((1, 2)), jnp.array([1]), (4, 2))
    updates, state = jax.eval_shape(lambda: tx.update(rows, tx.init(table), table))
    assert isinstance(updates, optx.IndexedSlices)
    # Lazy bfloat16 slots are held as their bits.
    assert {slot.dtype.name for slot in state.slots.values()} == {"uint16"}


POLY = {"name": "DecayLearningRate", "learning_rate": 0.1}
PIECEWISE = {"name": "Piecewise", "decay_epochs": [2], "values": [0.1, 0.01]}
IDLE = [  # The optimizer, its schedule, and an idle key for the one or the other.
    ("Adadelta", POLY, {"weight_deacy": 0.0}, {}),
    ("Adadelta", POLY, {"momentum": 0.9}, {}),
    ("Adam", POLY, {"group_lr": True}, {}),
    ("Adam", POLY, {"training_step": "LA"}, {}),
    ("Adam", POLY, {"clip_norm_global": 0.1}, {}),
    ("AdamW", POLY, {}, {"epochs": 600}),
    ("Adam", POLY, {}, {"step_each_epoch": 1254}),
    ("Adam", POLY, {}, {"end_lr": 1e-7}),
    ("Adam", PIECEWISE, {}, {"learning_rate": 0.001}),
]


@pytest.mark.parametrize(("name", "rate", "top", "lr"), IDLE)
def test_an_idle_key_of_the_published_files_warns_and_changes_nothing(name, rate, top, lr):
    clean = {"name": name, "clip_norm": 1, "lr": rate}
    noisy = {**clean, **top, "lr": {**rate, **lr}}
    (key,) = top | lr
    with pytest.warns(ConfigWarning, match=f"{key} .* is ignored") as caught:
        optx.build_optimizer(noisy, *RUN)
    assert [warning.filename for warning in caught] == [__file__]
    assert optx.explain(noisy, *RUN).chain == optx.explain(clean, *RUN).chain
    with pytest.raises(ConfigError, match=key):
        optx.build_optimizer(noisy | {"name": "lion"}, *RUN)
