"""The steps-to-loss benchmark's search, data and ladder, mostly on made-up losses."""

import functools

import numpy as np
import pytest

from benchmarks.steps_to_loss import push, tasks
from benchmarks.steps_to_loss.race import TUNING_SEED, race
from benchmarks.steps_to_loss.record import Record
from benchmarks.steps_to_loss.training import trapezoid
from benchmarks.steps_to_loss.tuning import Settings, box_search, coordinate_search

START = Settings(rate=0.01, momentum=0.9, decay=0.1)


def test_the_search_leaves_its_first_box():
    def loss_of(settings):
        return np.log(settings.rate / 0.03) ** 2

    tried = box_search(loss_of, START, trials=23)
    assert len(tried) == 23
    assert tried[0][1].rate == pytest.approx(0.03, rel=0.1)


def test_the_coordinate_search_moves_each_setting_either_way():
    def place(at):
        return np.array([at.rate, at.embedding, at.head, 1 - at.momentum, at.decay, 1 - at.b2])

    best = np.array([0.004, 9.0, 0.3, 0.3, 0.02, 0.01])
    tried = coordinate_search(lambda at: np.sum(np.log(place(at) / best) ** 2), START, trials=55)
    assert len(tried) == 55
    np.testing.assert_allclose(place(tried[0][1]), best, rtol=0.2)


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

    search = functools.partial(coordinate_search, start=START, trials=2)
    result = race(final_loss, search, 60, 2 / 3 if target else 1, target)
    assert result["finals"] == [{"steps": n, "losses": [1 / n] * 3} for n in lengths]


def test_the_stack_keeps_what_helps_and_sees_no_fresh_seed():
    def run_of(label, optimizer):
        def run(at, steps, seed):
            assert seed == TUNING_SEED
            return 1 - ("look-ahead" in label) + at.cool_down - 0.6 + abs(at.floor - 0.15)

        return run

    run, best, tried = push.stack(run_of, "adamw", None, START, 10)
    assert [trial["change"] for trial in tried if trial["kept"]] == [
        "none",
        "average the weights",
        "look-ahead",
    ]
    assert best == START._replace(average=0.03, floor=0.15)
    assert run(best, 10, TUNING_SEED) == pytest.approx(0)


def test_a_stopped_race_repeats_no_run(tmp_path):
    runs = []

    def run(settings, steps, seed):
        runs.append(seed)
        return np.inf if seed else 2.5

    def reopened(steps):
        return Record(tmp_path / "race.json", "text", {"steps": steps}).remembering("adamw", run)

    assert [reopened(9)(START, 9, seed) for seed in (0, 1, 0, 1)] == [2.5, np.inf] * 2
    assert runs == [0, 1]
    with pytest.raises(SystemExit, match="a new file"):
        reopened(10)


def test_the_schedule_fits_the_run():
    rates = trapezoid(1.0, 20)(np.arange(21))
    np.testing.assert_allclose(rates[np.array([0, 1, 8, 14, 20])], [0.5, 1, 1, 0.5, 0])
    rates = trapezoid(1.0, 20, cool_down=0.5, floor=0.2)(np.array([10, 15, 20]))
    np.testing.assert_allclose(rates, [1, 0.6, 0.2])


def test_text_is_seen_once_and_held_out(tmp_path):
    text = np.random.default_rng(0).integers(128, size=70_000, dtype=np.uint8)
    (tmp_path / "a.txt").write_bytes(text.tobytes())
    sizes = {"batch": 8, "context": 32, "width": 32, "layers": 1}
    task = tasks.text(tmp_path, steps=9, **sizes)
    rows = np.concatenate([task.validation[0], *(inputs for inputs, _ in task.batches(1))])
    assert len(np.unique(rows, axis=0)) == 2048 + 72
    with pytest.raises(ValueError, match="single pass"):
        tasks.text(tmp_path, steps=10, **sizes)
