"""What the child process compiles, for an H100 or a TPU."""

import math
import os

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax

import optx
from benchmarks import accelerators, compilers
from benchmarks.harness import nbytes
from tests.catalog import EVERYTHING

# The table, the kernel and the bias. They are too large for a copy to hide in a TPU's own memory,
# and have an odd length and 11008 = 43 x 256.
SHAPES = (50257, 768), (4096, 11008), (11008,)
# Products of large matrices take a minute to compile for a TPU, so these get many small ones.
STACK = (32, 128), (2048, 128, 128), (128,)
MATRIX_OPTIMIZERS = ["muon", "soap", "soap_muon"]
# Devices that only compile drop a sharding's memory kind, so test_large_models.py takes `offload`.
ON_DEVICE = [name for name in EVERYTHING if name != "offload"]


def temporaries(platform, name, dtype="float32"):
    """The bytes a parameter of temporaries in a step of the catalog's entry."""
    tx, mesh, shapes, options = EVERYTHING[name], compilers.mesh(platform), SHAPES, {}
    if name in MATRIX_OPTIMIZERS:
        shapes, options = STACK, {"stacked": "*kernel"}
    elif name == "scale_by_path":  # It has a factor for each of the table's 32 layers.
        shapes = (32, 768, 3072), *SHAPES[1:]
    elif name == "shard_state":
        mesh = compilers.mesh(platform, (8,))
        options = {"mesh": mesh}
    if options:
        tx = tx.call.function(**tx.call.arguments | options)
    table, kernel, bias = (ShapeDtypeStruct(shape, dtype) for shape in shapes)
    params = {"table": table, "dense": {"kernel": kernel, "bias": bias}}
    compiled = compilers.compile_step(tx, params, mesh, quick=platform == "h100" or shapes is STACK)
    return compiled.memory_analysis().temp_size_in_bytes / sum(map(math.prod, shapes))


def workload(platform, name, shape="llama-mlp"):
    return accelerators.measure(platform, name, "ours", accelerators.SHAPES[shape])[0]


def lookup(platform, name, width):
    return accelerators.measure_lookup(platform, name, width)


def squarings(platform, times, every):
    """A loop of products, under a condition, on a 2048 x 2048 matrix split over eight devices."""

    def program(x, flag):
        return lax.cond(flag, lambda: lax.fori_loop(0, times, lambda _, x: x @ x, x), lambda: x)

    mesh = compilers.mesh(platform, (8,))
    x = compilers.placed(ShapeDtypeStruct((2048, 2048), jnp.bfloat16), mesh, ("data",))
    lowered = jax.jit(program, out_shardings=x.sharding).lower(x, ShapeDtypeStruct((), bool))
    return compilers.estimate(lowered.compile(compilers.options(mesh, platform == "h100")), every)


def abort():
    os.abort()


def initial_state(platform, name):
    """The bytes of the state that a jitted `init` leaves on one of eight devices, and on all."""
    mesh, tx = compilers.mesh(platform, (8,)), accelerators.WORKLOADS[name].ours()
    kernel = ShapeDtypeStruct((4096, 4096), accelerators.WORKLOADS[name].dtype)
    state = compilers.abstract_state(
        tx, {"kernel": compilers.placed(kernel, mesh, ("data",))}, mesh
    )
    local = jax.tree.map(
        lambda x: ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype), state
    )
    return nbytes(local), nbytes(state)


def muon_on_eight_chips(spec, shape):
    mesh = compilers.mesh("v5e", (8,))
    params = compilers.placed([ShapeDtypeStruct(shape, jnp.float32)] * 8, mesh, spec)
    return compilers.estimate(compilers.compile_step(optx.muon(1e-3), params, mesh))
