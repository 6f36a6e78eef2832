"""Shapes for models that are only traced, and a short way to write what their leaves are."""

import jax
import jax.numpy as jnp

import optx


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def brief(role):
    """A role as in "hidden stack in out 8+4 @0 tied"."""
    layers = "" if role.layers is None else f"@{role.layers}"
    words = [role.kind, *role.axes, "+".join(map(str, role.parts)), layers, "tied" * role.tied]
    return " ".join(filter(None, words))


def check(fn, *inputs, **leaves):
    """`fn(inputs..., **leaves)` gives each leaf, a pair of a shape and a brief role, that role."""
    params = {name: floats(*shape) for name, (shape, _) in leaves.items()}
    roles = optx.read_model(lambda params, *xs: fn(*xs, **params), params, *inputs)
    found = {name: brief(role) for name, role in roles.items()}
    assert found == {name: role for name, (_, role) in leaves.items()}, str(roles)
    assert all(role.reason for role in roles.values() if role.kind == "unsure")
