"""Everything compiles for a TPU v5e, in place, and within its estimated cost."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

from tests.catalog import EVERYTHING

# The table, the kernel and the bias. They are too large for a copy to hide in the chip's own
# memory, and have an odd length and 11008 = 43 x 256.
SHAPES = (50257, 768), (4096, 11008), (11008,)
# Products of large matrices take a minute to compile, so these get many small ones.
STACK = (32, 128), (2048, 128, 128), (128,)
MATRIX_OPTIMIZERS = ["muon", "soap", "soap_muon"]

# Bytes a parameter. LAMB and log_norms hold an update while they take its norm, and shard_state
# while it gathers it. The matrix optimizers hold their products, and SOAP its new bases too.
BOUNDS = {"lamb": 4.1, "log_norms": 4.1, "shard_state": 4.1}
BOUNDS |= {"muon": 20, "soap": 40, "soap_muon": 40}


@pytest.mark.parametrize("name", EVERYTHING)
def test_temporaries(in_child, name):
    shapes, options = SHAPES, {}
    if name in MATRIX_OPTIMIZERS:
        shapes, options = STACK, {"stacked": "*kernel"}
    elif name == "scale_by_path":  # It has a factor for each of the table's 32 layers.
        shapes = (32, 768, 3072), *SHAPES[1:]
    estimate = in_child("catalog_entry", name, shapes, options)
    assert estimate.temporaries / sum(map(math.prod, shapes)) < BOUNDS.get(name, 0.5)


@pytest.mark.parametrize(
    ("name", "baseline", "bound", "shape"),
    [
        ("8-bit", "adamw", 1.25, "llama-mlp"),
        ("8-bit", "adamw", 1.25, "gpt2-vocabulary"),
        ("kahan", "adamw", 1.1, "llama-mlp"),
        ("guard-clip", "clip", 1.05, "llama-mlp"),
    ],
)
def test_estimated_cycles(in_child, name, baseline, bound, shape):
    ours, plain = (in_child("workload", x, shape) for x in (name, baseline))
    assert ours.cycles <= bound * plain.cycles
    assert not ours.unestimated


def test_clipping_reads_bfloat16_gradients_only_twice(in_child):
    # Weights and two float32 moments in and out, and the gradients.
    assert in_child("workload", "clip-bfloat16").traffic / (4096 * 11008) < 2 * 10 + 2 * 2 + 0.1


@pytest.mark.parametrize(("name", "width"), [("lazy", 128), ("lazy-by-rows", 64)])
def test_a_lazy_step_leaves_the_table_where_it_is(in_child, name, width):
    lazy, dense = (in_child("lookup", x, width) for x in (name, "dense-optax"))
    assert lazy.cycles < 0.1 * dense.cycles
    assert lazy.traffic < 0.01 * dense.traffic
    assert lazy.temporaries < 0.5 * 10**6 * width


@pytest.mark.parametrize("name", ["accumulate", "kahan-8-bit"])
def test_a_jitted_init_splits_the_state_like_its_parameter(in_child, name):
    local, whole = in_child("initial_state", name)
    assert local == pytest.approx(whole / 8, rel=0.01)


def test_will_it_fit(in_child):
    example = [sys.executable, Path(__file__).parents[2] / "examples/will_it_fit.py"]
    small = ["--topology", "v5e:2x2", "--layers", "1", "--length", "128"]
    answer = subprocess.run(example + small, capture_output=True, text=True, check=True).stdout
    weights = 2 * 32000 * 4096 + 4 * 4096**2 + 3 * 4096 * 11008
    assert f"It fits. Each of 4 chips holds {12 * weights / 4e9:.1f} GB" in answer
