"""Everything compiles for a TPU v5e, in place, and within its estimated cost."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

from tests.catalog import EVERYTHING

# Too large for a copy to hide in the chip's own memory; an odd length, and 11008 = 43 x 256.
SHAPES = (50257, 768), (4096, 11008), (11008,)


@pytest.mark.parametrize("name", EVERYTHING)
def test_updates_in_place(in_child, name):
    estimate = in_child("catalog_entry", name, SHAPES, "float32")
    assert estimate.temporaries / sum(map(math.prod, SHAPES)) < 0.5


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
