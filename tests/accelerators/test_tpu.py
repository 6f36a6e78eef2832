"""Everything compiles for a TPU v5e, in place, and within its estimated cost."""

import math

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
