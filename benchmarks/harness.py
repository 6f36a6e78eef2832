"""What the benchmarks share: sizes, Markdown tables and a description of the machine."""

import os
import platform
from pathlib import Path

import jax
import optax


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def row(*cells):
    print("|", " | ".join("" if cell is None else str(cell) for cell in cells), "|", flush=True)


def header(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{next(names, platform.machine())}, {os.cpu_count()} cores, "
        f"on {jax.devices()[0].device_kind}; jax {jax.__version__}, optax {optax.__version__}"
    )
