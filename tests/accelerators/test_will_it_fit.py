import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/will_it_fit.py"


@pytest.mark.parametrize(
    ("topology", "compiler"), [("h100:4", "in_child"), ("v5e:2x2", "in_tpu_child")]
)
def test_one_layer_fits_on_four_chips(request, topology, compiler):
    request.getfixturevalue(compiler)
    command = [sys.executable, EXAMPLE, "--topology", topology, "--layers", "1", "--length", "128"]
    answer = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    weights = 2 * 32000 * 4096 + 4 * 4096**2 + 3 * 4096 * 11008
    assert f"It fits. Each of 4 chips holds {12 * weights / 4e9:.1f} GB" in answer
