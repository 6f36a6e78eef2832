"""The manual's port of a `Trainer` run, against a recording of the real one."""

import json
import re
from pathlib import Path

import jax
import numpy as np

from tests.compat import replay
from tests.recorders import problem

PAGE = Path(__file__).parents[2] / "docs" / "huggingface.md"
RECORDED = json.loads((problem.RECORDINGS / "trainer.json").read_text())


def arrays(tree, dtype):
    return jax.tree.map(dtype, tree, is_leaf=lambda node: isinstance(node, list))


def test_the_page_takes_the_trainers_steps():
    page = {}
    exec("".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)), page)
    start, end = (arrays(RECORDED[key], np.float32) for key in ("start", "end"))
    epochs = [[arrays(batch, np.int32) for batch in batches] for batches in RECORDED["epochs"]]
    params, log = page["train"](start, epochs)

    assert min(RECORDED["grad_norms"]) < 1 < max(RECORDED["grad_norms"])  # Some steps are clipped.
    np.testing.assert_allclose([x["grad_norm"] for x in log], RECORDED["grad_norms"], rtol=1e-5)
    np.testing.assert_allclose([x["learning_rate"] for x in log], RECORDED["rates"], rtol=1e-6)
    for layer in start:
        assert replay.error(start[layer], params[layer], end[layer]) < replay.TOLERANCE
