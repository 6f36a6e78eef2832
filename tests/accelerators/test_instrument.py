"""The readings of compiled programs agree with what can be counted by hand."""

import pytest

from tests.accelerators import programs


@pytest.fixture(params=["h100", "v5e"])
def compile_for(request):
    child = request.getfixturevalue("in_child" if request.param == "h100" else "in_tpu_child")
    return lambda program, *args: child(program, request.param, *args)


def test_adamw_moves_seven_arrays(compile_for):
    traffic = compile_for(programs.workload, "adamw").traffic
    assert traffic / (4096 * 11008) == pytest.approx(28, abs=0.01)


@pytest.mark.parametrize(("times", "every"), [(5, 1), (6, 3)])
def test_loops_and_branches_count_as_they_run(compile_for, times, every):
    estimate = compile_for(programs.squarings, times, every)
    assert estimate.flops == pytest.approx(times / every * 2 * 2048**3 / 8)
    assert estimate.collectives == pytest.approx({"all-gather": times / every * 2 * 2048**2})
    assert estimate.open_loops == 0


def test_an_abort_fails_only_its_own_call(in_child):
    with pytest.raises(RuntimeError, match="aborted in abort"):
        in_child(programs.abort)
    assert in_child(programs.workload, "h100", "adamw").traffic > 0
