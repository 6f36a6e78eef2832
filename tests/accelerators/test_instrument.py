"""The readings of compiled programs agree with what can be counted by hand."""

import pytest


def test_adamw_moves_seven_arrays(in_child):
    assert in_child("workload", "adamw").traffic / (4096 * 11008) == pytest.approx(28, abs=0.01)


@pytest.mark.parametrize(("times", "every"), [(5, 1), (6, 3)])
def test_loops_and_branches_count_as_they_run(in_child, times, every):
    estimate = in_child("squarings", times, every)
    assert estimate.flops == pytest.approx(times / every * 2 * 2048**3 / 8)
    assert estimate.collectives == pytest.approx({"all-gather": times / every * 2 * 2048**2})
    assert estimate.open_loops == 0


def test_a_gather_on_a_sparse_core_moves_only_its_rows(in_child):
    rows = 4096 * 128 * 4
    assert 6 * rows < in_child("lookup", "lazy", 128, "v6e").traffic < 100 * rows


def test_an_abort_fails_only_its_own_call(in_child):
    with pytest.raises(RuntimeError, match="aborted in abort"):
        in_child("abort")
    assert in_child("workload", "adamw").cycles > 0
