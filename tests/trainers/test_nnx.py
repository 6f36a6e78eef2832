"""An `nnx.Optimizer` moves between meshes and between recipes."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from jax import NamedSharding, P

import optx
from tests.catalog import mesh

SCHEDULE = optax.linear_schedule(0.1, 0.01, 10)
STOCK, ADAM = optax.adam(SCHEDULE), optx.adam(SCHEDULE)


class Model(nnx.Module):
    """Muon, `groups` and `kahan` each keep some slot for only one of its leaves."""

    def __init__(self):
        self.kernel = nnx.Param(jnp.asarray(np.eye(8, 16) + 1, jnp.float32))
        self.bias = nnx.Param(jnp.asarray(np.ones(16), jnp.float32))


@nnx.jit
def update(model, optimizer):
    optimizer.update(model, jax.tree.map(jnp.sin, nnx.state(model, optimizer.wrt)))


def trained(tx, steps, model=None, wrt=nnx.Param):
    model = model or Model()
    optimizer = nnx.Optimizer(model, tx, wrt=wrt)
    for _ in range(steps):
        update(model, optimizer)
    return model, optimizer


def through_orbax(tree, path, like=None):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, like)


def arrays(*nodes):
    return jax.device_get(jax.tree.leaves(nnx.state(nodes)))


@pytest.mark.sharding
@pytest.mark.parametrize("saved_on_mesh", [True, False])
@pytest.mark.parametrize(
    "tx",
    [optx.muon(0.1), optx.groups({"bias": None}, optx.adam(0.1)), optx.kahan(optx.adam(0.1))],
    ids=["muon", "groups", "kahan"],
)
def test_a_state_restores_with_or_without_a_mesh(tx, saved_on_mesh, tmp_path):
    def run(on_mesh, steps):
        with jax.set_mesh(mesh("Auto")) if on_mesh else contextlib.nullcontext():
            model = Model()
            model.bias = nnx.Param(model.bias[...].astype(jnp.bfloat16))
            return trained(tx, steps, model)

    saved, fresh = run(saved_on_mesh, 1), run(not saved_on_mesh, 0)
    nnx.update(fresh, through_orbax(nnx.state(saved), tmp_path / "run", nnx.state(fresh)))
    chex.assert_trees_all_equal(arrays(fresh), arrays(saved))
    update(*saved), update(*fresh)
    chex.assert_trees_all_close(arrays(fresh), arrays(saved), atol=1e-6)


FORMS = {
    "live": lambda old, _: old,
    "state": lambda old, _: nnx.state(old),
    "orbax": lambda old, path: through_orbax(nnx.state(old), path / "run"),
    "msgpack": lambda old, _: serialization.msgpack_restore(
        serialization.to_bytes(nnx.to_pure_dict(nnx.state(old)))
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_migrated_optimizer_goes_on_as_optax_would(form, tmp_path):
    model, old = trained(STOCK, 3)
    copy, new = trained(optx.skip_nonfinite(ADAM), 0, nnx.clone(model))
    optx.migrate_nnx(FORMS[form](old, tmp_path), new, copy, previous=ADAM)
    for _ in range(2):
        update(model, old), update(copy, new)
    chex.assert_trees_all_close(arrays(copy), arrays(model), rtol=1e-5)
    assert (new.step[...], new.step[...].dtype) == (5, jnp.uint32)


def test_an_abstract_optimizer_gets_the_count_of_calls_and_not_of_windows():
    tx, wrt = optx.accumulate(ADAM, 2), nnx.PathContains("kernel")
    model, old = trained(tx, 3, wrt=wrt)
    new = nnx.eval_shape(lambda: nnx.Optimizer(Model(), tx, wrt=wrt))
    optx.migrate_nnx(old, new, model, previous=tx)
    assert (new.step[...], optx.metrics(new.opt_state)["step"]) == (3, 1)
    chex.assert_trees_all_equal(arrays(new), arrays(old))


@pytest.mark.sharding
def test_a_plain_state_goes_in_where_the_optimizer_has_its_own():
    model, new = trained(ADAM, 0)
    params = nnx.to_pure_dict(nnx.state(model))
    _, state = ADAM.update(params, ADAM.init(params))
    mu, sharding = new.opt_state.slots["mu"]["kernel"], NamedSharding(mesh("Auto"), P("data"))
    nnx.update(mu, jax.device_put(mu, sharding))
    optx.migrate_nnx({"opt_state": state, "step": 7}, new, model, previous=ADAM)
    np.testing.assert_allclose(mu[...], 0.1 * params["kernel"], rtol=1e-6)
    assert (mu[...].sharding, new.step[...]) == (sharding, 7)


def test_a_recipe_with_no_state_keeps_its_step():
    model, old = trained(optax.sgd(0.1), 2)
    _, new = trained(optx.sgd(SCHEDULE), 0, model)
    optx.migrate_nnx(nnx.state(old), new, model, previous=optx.sgd(0.1), step=2)
    assert (new.step[...], optx.metrics(new.opt_state)["step"]) == (2, 2)


def test_a_refusal_leaves_the_optimizer_as_it_was():
    model, old = trained(STOCK, 1)
    _, new = trained(ADAM, 0, model)
    before = arrays(new)
    with pytest.raises(TypeError, match="saved has no step"):
        optx.migrate_nnx(old.opt_state, new, model, previous=ADAM)
    with pytest.raises(TypeError, match=r"pass the new nnx\.Optimizer second"):
        optx.migrate_nnx(old, model, new, previous=ADAM)
    model.added = nnx.Param(jnp.ones(2))
    with pytest.raises(ValueError, match="made for other parameters"):
        optx.migrate_nnx(old, new, model, previous=ADAM)
    del model.bias
    with pytest.raises(ValueError, match="bias"):
        optx.migrate_nnx(old, new, model, previous=ADAM)
    chex.assert_trees_all_equal(arrays(new), before)
