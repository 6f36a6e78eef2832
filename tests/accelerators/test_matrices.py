"""What the TPU compiler makes of Muon on a mesh."""

import pytest


@pytest.mark.parametrize("layout", ["replicated", "rows"])
def test_each_chip_takes_one_whole_matrix_in_bfloat16(in_child, layout):
    m, n = 256, 512
    chip = in_child("muon_on_eight_chips", layout, (m, n))
    assert chip.flops == pytest.approx(5 * (4 * m * m * n + 2 * m**3))
    matrix = 2 * m * n
    expected = {"all-to-all": 2 * matrix} if layout == "rows" else {"all-gather": 8 * matrix}
    assert chip.collectives == pytest.approx(expected)
