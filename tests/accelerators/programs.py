"""What the child process compiles for a TPU v5e."""

import os

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax

import optx
from benchmarks import accelerators, compilers, matrix_mesh
from benchmarks.harness import nbytes

jax.config.update("jax_num_cpu_devices", 8)  # For the catalog's mesh.


def catalog_entry(name, shapes, options):
    from tests import catalog

    table, kernel, bias = (ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    params = {"table": table, "dense": {"kernel": kernel, "bias": bias}}
    tx, mesh = catalog.EVERYTHING[name], compilers.mesh("v5e")
    if name.startswith("shard_state"):
        mesh = compilers.mesh("v5e", (8,))
        options = {"mesh": mesh}
    if options:
        tx = tx.call.function(**tx.call.arguments | options)
    return compilers.estimate(compilers.compile_step(tx, params, mesh, quick="stacked" in options))


def workload(name, shape="llama-mlp"):
    return accelerators.measure("v5e", name, "ours", accelerators.SHAPES[shape])[0]


def lookup(name, width, platform="v5e"):
    return accelerators.measure_lookup(platform, name, width)


def squarings(times, every):
    """A loop of products, under a condition, on a 2048 x 2048 matrix split over eight chips."""

    def program(x, flag):
        return lax.cond(flag, lambda: lax.fori_loop(0, times, lambda _, x: x @ x, x), lambda: x)

    mesh = compilers.mesh("v5e", (8,))
    x = compilers.placed(ShapeDtypeStruct((2048, 2048), jnp.bfloat16), mesh, ("data",))
    jitted = jax.jit(program, out_shardings=x.sharding)
    return compilers.estimate(jitted.lower(x, ShapeDtypeStruct((), bool)).compile(), every)


def abort():
    os.abort()


def initial_state(name):
    """The bytes of the state that a jitted `init` leaves on one of eight chips, and on all."""
    mesh, tx = compilers.mesh("v5e", (8,)), accelerators.WORKLOADS[name].ours()
    kernel = ShapeDtypeStruct((4096, 4096), accelerators.WORKLOADS[name].dtype)
    state = compilers.abstract_state(
        tx, {"kernel": compilers.placed(kernel, mesh, ("data",))}, mesh
    )
    local = jax.tree.map(
        lambda x: ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype), state
    )
    return nbytes(local), nbytes(state)


def muon_on_eight_chips(layout, shape):
    return matrix_mesh.cost(optx.muon(1e-3), layout, shape=shape)
