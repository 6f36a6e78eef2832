"""The steps-to-loss benchmark's search, data and ladder, mostly on made-up losses."""

import types

import numpy as np
import pytest

from benchmarks.steps_to_loss import tasks
from benchmarks.steps_to_loss.race import TUNING_SEED, race
from benchmarks.steps_to_loss.training import trapezoid
from benchmarks.steps_to_loss.tuning import tune


def test_the_search_leaves_its_first_box():
    def loss_of(settings):
        return np.log(settings.rate / 0.035) ** 2

    tried = tune(loss_of, rounds=4, trials=6)
    assert len(tried) == 24
    assert tried[0][1].rate == pytest.approx(0.035, rel=0.1)


@pytest.mark.parametrize(
    ("target", "lengths"),
    [
        (None, [30, 40, 50, 60]),
        (1 / 24, [20, 24, 30, 40]),
        (1 / 50, [40, 50]),
        (1 / 100, [40, 50, 60]),
    ],
)
def test_the_ladder_brackets_the_target_on_fresh_seeds(target, lengths):
    def final_loss(settings, steps, seed):
        return 0.0 if seed == TUNING_SEED else 1 / steps

    trainer = types.SimpleNamespace(task=types.SimpleNamespace(steps=60), final_loss=final_loss)
    result = race(trainer, 2 / 3 if target else 1, target, rounds=1, trials=2)
    assert result["finals"] == [{"steps": n, "losses": [1 / n] * 3} for n in lengths]


def test_the_schedule_fits_the_run():
    rates = trapezoid(1.0, 20)(np.arange(21))
    np.testing.assert_allclose(rates[np.array([0, 1, 8, 14, 20])], [0.5, 1, 1, 0.5, 0])


def test_text_is_seen_once_and_held_out(tmp_path):
    text = np.random.default_rng(0).integers(128, size=70_000, dtype=np.uint8)
    (tmp_path / "a.txt").write_bytes(text.tobytes())
    sizes = {"batch": 8, "context": 32, "width": 32, "layers": 1}
    task = tasks.text(tmp_path, steps=9, **sizes)
    rows = np.concatenate([task.validation[0], *(inputs for inputs, _ in task.batches(1))])
    assert len(np.unique(rows, axis=0)) == 2048 + 72
    with pytest.raises(ValueError, match="single pass"):
        tasks.text(tmp_path, steps=10, **sizes)
