"""Compile for TPUs and a GPU on a machine that has none, and read the compilers' estimates.

The H100 needs `jax[cuda13]` and the TPUs `jax[tpu]`, each in its own environment. Import this
module before JAX makes an array: it keeps JAX on the CPU, and libtpu away from any metadata server.
"""

import dataclasses
import functools
import importlib.util
import math
import os
import signal
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import optax
from jax.experimental import topologies
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from benchmarks import hlo
from benchmarks.child import Child as Child

os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
    TPU_LOG_DIR="disabled",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    JAX_PLATFORMS="cpu",
)
jax.config.update("jax_platforms", "cpu")

PLATFORMS = ("h100", "v5e", "v5p", "v6e")
_SLICES = {4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBES = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8", 256: "4x8x8"}
_SCOPE = "update_and_apply"
_QUICK = {
    "tpu": {"xla_tpu_scoped_vmem_limit_kib": 2048},
    "gpu": {
        "xla_backend_optimization_level": 0,
        "xla_llvm_disable_expensive_passes": True,
        "xla_gpu_autotune_level": 0,
        "xla_gpu_disable_gpuasm_optimizations": True,
        "xla_gpu_enable_triton_gemm": False,
    },
}
_H100 = (Path(__file__).parents[1] / "examples/h100.textproto").read_text()


def installed(platform):
    """Whether this environment has the platform's compiler."""
    package = "jax_cuda13_plugin" if platform == "h100" else "libtpu"
    return importlib.util.find_spec(package) is not None


@functools.cache
def devices(platform, count=1):
    """Devices that compile, and run nothing."""
    if platform == "h100":
        grid = f"1x{math.ceil(count / 8)}x{min(count, 8)}"  # Hosts of eight.
        topology = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology=grid)
    else:
        chips = min(chips for chips in _SLICES if chips >= count)
        grid = (_CUBES if platform == "v5p" else _SLICES)[chips]
        topology = topologies.get_topology_desc(f"{platform}:{grid}", "tpu")
        # libtpu's own handlers would offer each crash to a reporting service.
        for name in ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGTERM"):
            signal.signal(signal.Signals[name], signal.SIG_DFL)
    return topology.devices[:count]


def mesh(platform, shape=(1,), names=("data",), kind=AxisType.Auto):
    """A mesh of such devices."""
    grid = np.reshape(devices(platform, math.prod(shape)), shape)
    return Mesh(grid, names, axis_types=(kind,) * len(shape))


def placed(tree, mesh, spec=()):
    """The tree's shapes on the mesh. A leaf that already has a place there keeps it."""

    def place(x):
        sharding = getattr(x, "sharding", None)
        if isinstance(x, jax.ShapeDtypeStruct) and getattr(sharding, "mesh", None) == mesh:
            return x
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(place, tree)


def options(mesh, quick=True):
    """What to pass to `lowered.compile` for this mesh.

    `quick` spends no time on the code of each kernel. Matrix products then compile several times
    sooner. Memory and collectives still hold, and a TPU's cycles don't.
    """
    return _QUICK[mesh.devices.flat[0].platform] if quick else None


def lower(jitted, mesh, *args):
    """`jitted.lower(*args)`. On an explicit mesh JAX can't tell which kind of GPU is meant."""
    platform = {"gpu": "cuda", "tpu": "tpu"}[mesh.devices.flat[0].platform]
    return jitted.trace(*args).lower(lowering_platforms=(platform,))


def abstract_state(tx, params, mesh, quick=False):
    """The shapes of `tx.init(params)`, placed where a jitted `init` puts them."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        shapes = jax.eval_shape(tx.init, params)
        if mesh.size == 1 or not jax.tree.leaves(shapes):
            return placed(shapes, mesh)
        init = lower(jax.jit(tx.init, keep_unused=True), mesh, params).compile(options(mesh, quick))
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        shapes,
        init.output_shardings,
    )


def compile_step(
    tx, params, where="h100", data=None, gradient=None, by_rows=False, quick=False, **extra
):
    """Compile a step that donates the parameters and the state: update, then apply.

    Args:
        tx: The transformation.
        params: Arrays or `ShapeDtypeStruct`s. They are replicated unless they are `placed`.
        where: A platform's name, for one device, or a `mesh`.
        data: The gradients, by default shaped like the parameters; or `gradient`'s batch.
        gradient: A function of `(params, data)` that makes the gradients inside the step.
        by_rows: Ask for the parameters and their slots row by row, whatever the device prefers.
        quick: Compile sooner, as in `options`.
        **extra: More arguments of `tx.update`, as arrays or shapes.
    """
    on = mesh(where) if isinstance(where, str) else where
    params, data, extra = placed((params, params if data is None else data, extra), on)
    carry = params, abstract_state(tx, params, on, quick)

    def step(carry, data, extra):
        params, state = carry
        grads = data if gradient is None else gradient(params, data)
        with jax.named_scope(_SCOPE):
            updates, state = tx.update(grads, state, params, **extra)
            return optax.apply_updates(params, updates), state

    def place(x):
        if by_rows and any(x.shape == param.shape for param in jax.tree.leaves(params)):
            return Format(Layout(tuple(range(x.ndim))), x.sharding)
        return x.sharding

    unmoved = jax.tree.map(place, carry)
    with jax.sharding.use_abstract_mesh(on.abstract_mesh):
        jitted = jax.jit(
            step,
            in_shardings=(unmoved, None, None),
            out_shardings=unmoved,
            donate_argnums=0,
            keep_unused=True,
        )
        lowered = lower(jitted, on, carry, data, extra)
    return lowered.compile(options(on, quick))


@dataclasses.dataclass
class Estimate:
    """What one call costs one device, by the compiler's account. Sizes are in bytes."""

    cycles: float
    """The sum of the TPU compiler's estimates; 0 on a GPU."""
    unestimated: float
    """The TPU kernels that `cycles` leaves out, such as gathers, scatters and sorts."""
    traffic: float
    """Reads and writes of main memory."""
    flops: float
    """In matrix products."""
    collectives: dict[str, float]
    """The size of their results, by kind."""
    optimizer_collectives: dict[str, float]
    """The part of them that isn't the gradient's, in a program from `compile_step`."""
    open_loops: float
    """The loops whose length depends on the data, each counted as one trip."""
    temporaries: int
    """In main memory. A TPU hides up to 128 MB more on the chip, so use large shapes."""
    memory: int
    """Arguments, results that don't replace them, and temporaries."""


def estimate(compiled, every=1):
    """The mean cost of a call, if one in `every` takes the costly branches and the rest don't."""
    program = hlo.parse(compiled.as_text())
    work = [(x, n / every) for x, n in hlo.executed(program)]
    if every > 1:
        work += [(x, n - n / every) for x, n in hlo.executed(program, busy=False)]

    def total(measure):
        return sum(n * measure(x) for x, n in work)

    def collectives(scope=""):
        sizes = Counter()
        for x, n in work:
            sizes.update({kind: n * size for kind, size in hlo.collectives(x, scope).items()})
        return dict(sizes)

    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Estimate(
        cycles=total(hlo.cycles),
        unestimated=total(hlo.lacks_estimate),
        traffic=total(hlo.traffic),
        flops=total(hlo.flops),
        collectives=collectives(),
        optimizer_collectives=collectives(_SCOPE),
        open_loops=total(lambda x: x.opcode == "while" and hlo.trips(x) is None),
        temporaries=memory.temp_size_in_bytes,
        memory=memory.argument_size_in_bytes + results + memory.temp_size_in_bytes,
    )


def print_kernels(compiled, busy=True, least=1e5):
    """List the kernels that move at least `least` bytes or take as many cycles."""
    for x, times in hlo.executed(hlo.parse(compiled.as_text()), busy):
        if times * max(hlo.traffic(x), hlo.cycles(x)) >= least or hlo.lacks_estimate(x):
            cost = f"{times:4} x {hlo.cycles(x):10} cycles {hlo.traffic(x) / 1e6:9.1f} MB"
            print(cost, x.name, x.shape, "<-", *(operand.name for operand in x.operands))
