"""What a rule declares beside its scope holds through the engine and the wrappers."""

import chex
import jax.numpy as jnp
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optx

pytestmark = pytest.mark.quick
PARAMS = {"a": jnp.full((2, 2), 2.0), "b": jnp.ones((2, 2))}


def first_update(tx):
    return tx.update(PARAMS, tx.init(PARAMS), PARAMS)[0]["a"]


def test_a_rule_that_applies_its_decay_is_not_decayed_again():
    rule = optx.Rule(lambda g, slots, step: g + step.weight_decay * step.param, applies_decay=True)
    assert_allclose(first_update(optx.optimizer(rule, 0.1, weight_decay=0.5)), -0.3, rtol=1e-6)
    with pytest.raises(ValueError, match="applies its own"):
        optx.optimizer(rule, 0.1, weight_decay=0.5, decay="decoupled")


@pytest.mark.parametrize("name", ["lamb", "schedule_free_adamw"])
def test_the_rule_alone_makes_the_optimizer(name):
    by_hand = optx.optimizer(getattr(optx.rules, name)(), 0.1, weight_decay=0.5)
    assert_allclose(first_update(by_hand), first_update(getattr(optx, name)(0.1, weight_decay=0.5)))


def test_a_hyperparameter_named_like_an_option_is_refused():
    with pytest.raises(TypeError, match="argument 'idle_steps', an option of Rule; rename it"):
        optx.Rule(lambda g, slots, step, idle_steps=1: g, idle_steps=2)


def test_evaluate_is_used_or_refused():
    factor = {"k": optx.Slot(3.0, shape=lambda *sizes: ())}
    rule = optx.Rule(lambda g, slots, step: g, factor, evaluate=lambda param, k: k * param)
    assert_array_equal(optx.eval_params(optx.scale_by_rule(rule).init(PARAMS), PARAMS)["a"], 6)
    with pytest.raises(ValueError, match="evaluate would be lost"):
        optx.rules.muon(otherwise=optx.rules.schedule_free_adamw())
    with pytest.raises(TypeError, match="evaluate is 2"):
        optx.Rule(lambda g, slots, step: g, evaluate=2)


@pytest.mark.parametrize(
    ("tx", "counts"),
    [
        (optx.adafactor(0.1), [2, 1]),
        (optx.rowwise_adagrad(0.1, lazy=False), [2, 1]),
        (optx.sgd(0.1), [2, 1]),
        (optx.optimizer(optx.rules.adam(), 0.1, shared_count=True), [2, 2]),
    ],
)
def test_none_skips_a_leaf_behind_a_wrapper_that_drops_the_gate(tx, counts):
    plain = optax.GradientTransformation(tx.init, lambda u, s, p: tx.update(u, s, p))
    guarded = optx.skip_nonfinite(optax.chain(optax.clip(9.0), plain))
    state, expected = guarded.init(PARAMS), tx.init(PARAMS)
    for grads in (PARAMS, PARAMS | {"b": None}):
        state = guarded.update(grads, state, PARAMS)[1]
        expected = tx.update(grads, expected, PARAMS)[1]
    chex.assert_trees_all_close(state.inner[1], expected)
    assert_array_equal(state.inner[1].leaf_counts, counts)
