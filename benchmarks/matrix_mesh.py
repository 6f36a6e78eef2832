"""What one step of a matrix optimizer costs each of eight TPU v5e chips, by the compiler's account.

Needs `jax[tpu]` and no TPU. The model is eight matrices of 2048 x 8192. Prints a Markdown table.
"""

import argparse

import jax
import optax
from jax.sharding import AxisType

import optx
from benchmarks import compilers
from benchmarks.harness import header, row

OPTIMIZERS = {"muon": optx.muon, "optax.contrib.muon": optax.contrib.muon, "soap": optx.soap}
# The mesh's shape, and each matrix's sharding.
LAYOUTS = {
    "replicated": ((8,), ()),
    "rows": ((8,), ("data",)),
    "columns": ((8,), (None, "data")),
    "both": ((2, 4), ("data", "model")),
}


def with_sharded_state(tx, sharding):
    """A jitted `init` of Optax's would replicate the momentum, which no user would leave so."""

    def place(x):
        return jax.lax.with_sharding_constraint(x, sharding) if x.ndim == 2 else x

    return tx._replace(init=lambda params: jax.tree.map(place, tx.init(params)))


def cost(tx, layout, kind=AxisType.Auto, shape=(2048, 8192)):
    """The compiler's estimate for one chip, with SOAP's refresh spread over ten steps."""
    grid, spec = LAYOUTS[layout]
    mesh = compilers.mesh("v5e", grid, ("data", "model")[: len(grid)], kind)
    params = compilers.placed([jax.ShapeDtypeStruct(shape, "float32")] * 8, mesh, spec)
    if not isinstance(tx, optx.Transformation):
        tx = with_sharded_state(tx, params[0].sharding)
    return compilers.estimate(compilers.compile_step(tx, params, mesh), every=10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=[*OPTIMIZERS][:2])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--shape", nargs=2, type=int, default=(2048, 8192))
    parser.add_argument("--explicit", action="store_true", help="use an explicit mesh")
    args = parser.parse_args()
    kind = AxisType.Explicit if args.explicit else AxisType.Auto
    header("Sharding", "Optimizer", "GFLOP", "Received, MB", "Temporaries, MB", "Million cycles")
    for layout in args.layouts:
        for name in args.optimizers:
            chip = cost(OPTIMIZERS[name](1e-3), layout, kind, tuple(args.shape))
            figures = (
                chip.flops / 1e3,
                sum(chip.collectives.values()),
                chip.temporaries,
                chip.cycles,
            )
            row(layout, f"`{name}`", *(f"{x / 1e6:,.0f}" for x in figures))


if __name__ == "__main__":
    main()
