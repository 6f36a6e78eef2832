"""Compile optx and Optax for a TPU or a GPU, without one, and print the compiler's estimates.

Each cell is optx's figure and then Optax's, for a donated update and apply. Cycles are over those
of Optax's float32 AdamW at the same shape. Traffic, its floor and temporaries are bytes a
parameter. A + marks cycles that leave out a kernel or a loop for which there is no estimate.
"""

import argparse
import contextlib
import dataclasses
import fnmatch
import functools
import importlib.metadata
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

import optx
from benchmarks import compilers
from benchmarks.child import Aborted, Child
from benchmarks.harness import gpt_shapes, header, nbytes, row

RATE = 1e-3
SHAPES = {  # Each is the shapes of some leaves.
    "llama-mlp": ((4096, 11008),),
    "llama-attention": ((4096, 4096),),
    "gpt2-vocabulary": ((50257, 768),),
    "gpt2-head": ((768, 50257),),
    "gpt2-mlp": ((768, 3072),),
    "gpt2-attention": ((768, 768),),
    "stacked": ((12, 768, 3072),),
    "heads": ((4096, 32, 128),),
    "narrow-heads": ((768, 12, 64),),
    "convolution": ((3, 3, 512, 512),),
    "vector": ((4096,),),
    "all-of-gpt2": tuple(gpt_shapes(768, 12, 50257).values()),
}


@dataclasses.dataclass
class Workload:
    """`ours` and `theirs` build the transformations, so that one that can't fails alone."""

    ours: Callable[[], optax.GradientTransformation]
    theirs: Callable[[], optax.GradientTransformation] | None = None
    dtype: type = jnp.float32
    every: int = 1
    """One call in this many does the costly work."""
    reads: int = 1
    """How many times any implementation has to read the gradients."""


def adamw(lib=optx, **options):
    return lib.adamw(RATE, weight_decay=0.1, **options)


def clipped(lib):
    return optax.chain(lib.clip_by_global_norm(1.0), adamw(lib))


def shared(name, reads=1, **options):
    builders = (functools.partial(getattr(lib, name), RATE, **options) for lib in (optx, optax))
    return Workload(*builders, reads=reads)


HALF = jnp.bfloat16
WORKLOADS = {
    "adamw": Workload(adamw, lambda: adamw(optax)),
    "clip": Workload(lambda: clipped(optx), lambda: clipped(optax), reads=2),
    "guard-clip": Workload(
        lambda: optx.skip_nonfinite(clipped(optx)),
        lambda: optax.apply_if_finite(clipped(optax), 5),
        reads=2,
    ),
    "clip-bfloat16": Workload(lambda: clipped(optx), lambda: clipped(optax), HALF, reads=2),
    "bfloat16-state": Workload(
        lambda: adamw(state_dtype="bfloat16"), lambda: adamw(optax, mu_dtype=HALF)
    ),
    "8-bit": Workload(lambda: adamw(state_dtype="int8")),
    "kahan": Workload(lambda: optx.kahan(adamw()), dtype=HALF),
    "kahan-8-bit": Workload(lambda: optx.kahan(adamw(state_dtype="int8")), dtype=HALF),
    "bfloat16": Workload(adamw, lambda: adamw(optax), HALF),
    "bfloat16-8-bit": Workload(lambda: adamw(state_dtype="int8"), dtype=HALF),
    "accumulate": Workload(
        lambda: optx.accumulate(adamw(), 8), lambda: optax.MultiSteps(adamw(optax), 8), every=8
    ),
    "sgd": shared("sgd", momentum=0.9),
    **{name: shared(name) for name in ("amsgrad", "adagrad", "adadelta", "rmsprop", "lion")},
    "adafactor": shared("adafactor", reads=2),
    "lamb": shared("lamb"),
    "schedule-free": Workload(
        lambda: optx.schedule_free_adamw(RATE), lambda: optax.contrib.schedule_free_adamw(RATE)
    ),
    "skip-spikes": Workload(lambda: optx.skip_spikes(adamw()), reads=2),
    "average-weights": Workload(lambda: optx.average_weights(adamw(), 0.999)),
    "log-norms": Workload(lambda: optx.log_norms(adamw(), "*")),
}
ROWS = 10**6
LOOKUPS = {  # The optimizer, and whether the table is laid out by rows.
    "dense-optax": (lambda: optax.adam(RATE), False),
    "lazy": (lambda: optx.adam(RATE, lazy=True), False),
    "lazy-by-rows": (lambda: optx.adam(RATE, lazy=True), True),
    "lazy-8-bit": (lambda: optx.adam(RATE, lazy=True, state_dtype="int8"), False),
    "lazy-8-bit-by-rows": (lambda: optx.adam(RATE, lazy=True, state_dtype="int8"), True),
}


@functools.cache
def measure(platform, name, side, shapes):
    """The estimate for one side of a workload, and the least traffic that its state allows."""
    work = WORKLOADS[name]
    tx, params = getattr(work, side)(), [jax.ShapeDtypeStruct(x, work.dtype) for x in shapes]
    busy = 2 * nbytes((params, jax.eval_shape(tx.init, params))) + work.reads * nbytes(params)
    idle = 3 * nbytes(params)  # Read the gradients, and add them to their sums.
    floor = (busy + (work.every - 1) * idle) / work.every
    return compilers.estimate(compilers.compile_step(tx, params, platform), work.every), floor


@functools.cache
def measure_lookup(platform, name, width):
    """The estimate for a step that looks up 4,096 of a million rows, its gradient included."""

    def loss(table, ids):
        return ((table[ids] - 1) ** 2).mean()

    build, by_rows = LOOKUPS[name]
    table, ids = (
        jax.ShapeDtypeStruct((ROWS, width), "float32"),
        jax.ShapeDtypeStruct((4096,), "int32"),
    )
    gradient = optx.sparse_grad(loss, "*") if name.startswith("lazy") else jax.grad(loss)
    return compilers.estimate(
        compilers.compile_step(build(), table, platform, ids, gradient, by_rows)
    )


def columns_of(unit, count):
    """How to print an estimate, beside the estimate `unit` and for `count` parameters."""

    def cycles(x):
        return f"{x.cycles / unit.cycles:.2f}" + "+" * bool(x.unestimated or x.open_loops)

    return ({"Cycles": cycles} if unit.cycles else {}) | {
        "Traffic": lambda x: f"{x.traffic / count:.1f}",
        "Temporaries": lambda x: f"{x.temporaries / count:.2f}",
    }


@contextlib.contextmanager
def failure_as_row(name):
    try:
        yield
    except (Aborted, jax.errors.JaxRuntimeError) as error:
        row(name, str(error).splitlines()[0])


def print_lookups(child, platform, names, width):
    count = ROWS * width
    columns = columns_of(child(measure_lookup, platform, "dense-optax", width), count)
    header(f"Adam on a {ROWS} x {width} table", *columns, "Memory")
    for name in names:
        with failure_as_row(name):
            x = child(measure_lookup, platform, name, width)
            row(name, *(cell(x) for cell in columns.values()), f"{x.memory / count:.1f}")


def print_table(child, platform, names, label, shapes):
    count = sum(map(math.prod, shapes))
    columns = columns_of(child(measure, platform, "adamw", "theirs", shapes)[0], count)
    size = " x ".join(map(str, shapes[0])) if len(shapes) == 1 else f"{len(shapes)} leaves"
    header(f"{label}, {size}", *columns, "Floor")
    for name in names:
        sides = ["ours", "theirs"] if WORKLOADS[name].theirs else ["ours"]
        with failure_as_row(name):
            results = [child(measure, platform, name, side, shapes) for side in sides]
            cells = (" / ".join(cell(x) for x, _ in results) for cell in columns.values())
            row(name, *cells, f"{results[0][1] / count:.1f}")


def matching(parser, names, patterns):
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            parser.error(f"{pattern!r} matches none of {', '.join(names)}")
    return [name for name in names if any(fnmatch.fnmatch(name, p) for p in patterns)]


def require(parser, platform):
    if not compilers.installed(platform):
        extra = "cuda13" if platform == "h100" else "tpu"
        parser.error(f"{platform} needs `pip install 'jax[{extra}]'`")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", choices=compilers.PLATFORMS, default="h100")
    parser.add_argument("--match", nargs="+", default=["*"], help="globs for the workloads")
    parser.add_argument("--shapes", nargs="+", default=["llama-mlp"], help="globs for the shapes")
    args = parser.parse_args()
    names = matching(parser, [*WORKLOADS, *LOOKUPS], args.match)
    dense, lookups = ([name for name in names if name in table] for table in (WORKLOADS, LOOKUPS))
    shapes = matching(parser, SHAPES, args.shapes)
    require(parser, args.platform)
    packages = ("jax", "optax") if args.platform == "h100" else ("jax", "libtpu", "optax")
    print(args.platform, *(f"{p} {importlib.metadata.version(p)}" for p in packages), sep=", ")
    with contextlib.closing(Child()) as child:
        for label in shapes if dense else ():
            print_table(child, args.platform, dense, label, SHAPES[label])
        for width in (128, 64) if lookups else ():
            print_lookups(child, args.platform, lookups, width)


if __name__ == "__main__":
    main()
