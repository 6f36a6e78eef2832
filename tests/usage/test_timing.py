"""The benchmarks' ratios, on made-up samples."""

from benchmarks.timing import Runner, ratio


def runner(*samples):
    return Runner(start=None, samples=list(samples))


def test_a_slow_spell_or_one_outlier_leaves_a_ratio_alone():
    theirs, ours = runner(20, 20, 20, 20, 60, 60, 60, 60, 99), runner(*[10] * 4, *[30] * 4, 10)
    assert ratio(theirs, ours) == "2.00 (2.00 to 2.00)"


def test_ratios_on_both_sides_of_1_are_a_tie():
    theirs = runner(8, 9, 11, 12, 14, 14, 15, 16, 17)
    assert ratio(theirs, runner(*[10] * 9)) == "1.40 (0.90 to 1.60, a tie)"


def test_five_rounds_give_no_interval():
    assert ratio(runner(*[2] * 5), runner(*[1] * 5)) == "2.00 (too few rounds)"
