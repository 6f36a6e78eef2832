import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from optx.compat import torch
from tests.compat import replay
from tests.recorders import problem

RUNS = json.loads((problem.RECORDINGS / "torch_states.json").read_text())["runs"]
HALFWAY = problem.STEPS // 2


def arrays(values):
    return {name: np.float32(x) for name, x in values.items()}


def swapped(x):
    return x.swapaxes(-1, -2) if x.ndim > 1 else x


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run["recipe"])
def test_finishes_a_run_that_torch_began(run):
    recipe = run["recipe"]
    turn = (lambda x: x) if "sparse" in run["feed"] else swapped

    def convert(weights):
        return {name[::-1]: turn(x) for name, x in weights.items()}

    tx = replay.build("torch", recipe.replace("Muon(", "Muon(transposed=True, "))
    params = start = convert(arrays(run["halfway"]))
    saved = {**run, "state": {int(i): arrays(own) for i, own in run["state"].items()}}
    options = {"step": HALFWAY} if recipe.startswith(("SGD(lr=Step", "Muon")) else {}
    state = torch.import_state(tx, params, saved, run["halfway"], convert, strict=True, **options)

    @jax.jit
    def step(params, state, grads):
        rows = {k: g for k, g in grads.items() if type(g) is tuple}
        grads = grads | {k: optx.IndexedSlices(*g, params[k].shape) for k, g in rows.items()}
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    for grads in list(problem.gradients(run["feed"]))[HALFWAY:]:
        grads = {
            name[::-1]: g if g is None else g[:2] if isinstance(g, problem.Rows) else turn(g)
            for name, g in grads.items()
        }
        params, state = step(params, state, grads)
    assert replay.error(start, params, convert(arrays(run["end"]))) < replay.TOLERANCE


def test_every_optimizer_has_a_run():
    optimizers = {name for name in torch.__all__ if name[0].isupper() and "LR" not in name}
    recorded = {run["recipe"].partition("(")[0] for run in RUNS}
    assert optimizers - recorded == {"CosineAnnealingWarmRestarts"}


def adam_state(*steps):
    ones = np.ones((2, 3), np.float32)
    state = {i: {"step": n, "exp_avg": ones, "exp_avg_sq": ones} for i, n in enumerate(steps) if n}
    return {"state": state, "param_groups": [{"params": list(range(len(steps)))}]}


def linear(weights):
    return {name: jnp.asarray(weights[name].T) for name in "abc"}


PARAMS = dict.fromkeys("abc", jnp.zeros((3, 2)))


def filling(slot):
    return linear({**dict.fromkeys("abc", np.zeros((2, 3))), **slot})


@pytest.mark.parametrize("convert", [linear, filling])
def test_weights_with_no_state_start_afresh(convert):
    with pytest.warns(optx.MigrationWarning, match="started mu, nu afresh: 'a', 'b'"):
        state = torch.import_state(torch.Adam(), PARAMS, adam_state(5, 0), ["c", "a"], convert)
    assert (state.count, state.leaf_counts.tolist()) == (5, [0, 0, 5])


def test_takes_several_optimizers_at_once():
    momentum = {0: {"momentum_buffer": np.ones((2, 3), np.float32)}}
    muon = {"state": momentum, "param_groups": [{"params": [0], "ns_steps": 5}]}
    tx = optx.groups({"b": torch.Muon()}, torch.AdamW())
    state = torch.import_state(tx, PARAMS, [muon, adam_state(4, 3)], [*"bca"], filling, strict=True)
    assert state.inner["b"].count == 4
    assert state.inner["b"].slots["mu"]["b"].all()
    assert state.inner["default"].leaf_counts.tolist() == [3, 4]


def test_says_what_it_cannot_do():
    tx, saved, names = torch.Adam(), adam_state(1, 1, 1), [*"abc"]
    with pytest.raises(ValueError, match="names has 2 different names"):
        torch.import_state(tx, PARAMS, saved, names[:2], linear)
    with pytest.raises(TypeError, match=r"optimizer\.state_dict"):
        torch.import_state(tx, PARAMS, saved["state"], names, linear)
    with pytest.raises(ValueError, match="convert changes the values at 'a'"):
        torch.import_state(tx, PARAMS, saved, names, lambda w: {k: 0.5 * w[k].T for k in w})
    with pytest.raises(ValueError, match=r"convert needs 'd'.*fill in zeros"):
        torch.import_state(tx, PARAMS, saved, names, lambda w: w["a"] @ w["d"])
    with pytest.raises(ValueError, match="Adamax's kind"):
        torch.import_state(torch.Adamax(), PARAMS, saved, names, linear)
    with pytest.warns(optx.MigrationWarning, match="rounded the slots to float16"):
        torch.import_state(tx, PARAMS, saved, names, lambda w: {k: np.float16(w[k].T) for k in w})
    scheduled = {"state": {}, "param_groups": [{"params": [0, 1, 2], "initial_lr": 0.1}]}
    with pytest.warns(optx.MigrationWarning, match="pass step="):
        torch.import_state(torch.SGD(), PARAMS, scheduled, names, linear)
