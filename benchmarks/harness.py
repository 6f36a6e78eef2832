"""What the benchmarks share: sizes, Markdown tables and a description of the machine."""

import os
import platform
from pathlib import Path

import jax
import optax


def gpt_shapes(width=384, layers=12, vocabulary=16384):
    """By default 28M parameters in 146 leaves."""
    shapes = {"tokens": (vocabulary, width), "positions": (512, width)}
    sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    for layer in range(layers):
        for name, (inputs, outputs) in sizes.items():
            shapes[f"{layer}.{name}.kernel"] = (inputs * width, outputs * width)
            shapes[f"{layer}.{name}.bias"] = (outputs * width,)
        for name in ("norm1.scale", "norm1.bias", "norm2.scale", "norm2.bias"):
            shapes[f"{layer}.{name}"] = (width,)
    return shapes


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
