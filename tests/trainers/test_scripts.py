"""The manual quotes the scripts that run the real trainers, and those can fail."""

import argparse
import re
import runpy
import socket
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = runpy.run_path(str(ROOT / "examples/trainers/resume.py"))


def test_the_manual_s_excerpts_are_in_the_scripts():
    scripts = "".join(x.read_text("utf-8") for x in ROOT.glob("examples/trainers/in_*.py"))
    page = (ROOT / "docs/trainers.md").read_text("utf-8")
    blocks = re.findall(r"^```py\n(.*?)^```$", page, re.DOTALL | re.MULTILINE)
    passages = [passage for block in blocks for passage in block.split("\n\n\n")]
    assert passages
    for passage in passages:
        assert any(textwrap.indent(passage, " " * n) in scripts for n in (0, 4, 8)), passage


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (([3, 2, 1], [0.1]), True),
        (([3, 2, 1.000001], [0.1]), False),
        (([3, 2, 1], [0.2]), False),
        (([6, 5, 4, 3, 2, 1], [0.1]), False),
    ],
)
def test_only_identical_runs_agree(after, expected):
    unbroken, before = ([6, 5, 4, 3, 2, 1], [0.1]), ([6, 5, 4], [0.2])
    assert SCRIPT["agree"]("adamw", unbroken, before, after) == expected


def test_no_trainer_is_imported_with_a_network(monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(SystemExit, match="network"):
        SCRIPT["run_half"](argparse.Namespace())
