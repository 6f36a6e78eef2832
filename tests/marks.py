"""Marks for some of a test's cases. pyproject.toml says what each mark means."""

import pytest


def thorough(*values):
    """One case that only CI runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def thorough_except(cases, *usual):
    """All of `cases`, of which only CI runs those that aren't `usual`."""
    if unknown := set(usual) - set(cases):
        raise ValueError(f"{sorted(unknown)} aren't among the cases.")
    return [case if case in usual else thorough(case) for case in cases]
