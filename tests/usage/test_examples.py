import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.marks import thorough

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "arguments", [thorough(()), ("--optimizer", "adamw"), thorough(("--optimizer", "muon"))]
)
def test_digits(run, arguments):
    assert float(re.search(r"accuracy: ([\d.]+)%", run("digits.py", *arguments))[1]) >= 97


def test_word_vectors(run):
    first, last = re.search(
        r"loss (\S+) -> (\S+)", run("word_vectors.py", "--steps", "300")
    ).groups()
    assert float(last) < 0.7 * float(first)


@pytest.mark.thorough
def test_pretraining_goes_on_with_another_recipe(run, tmp_path):
    arguments = "pretrain.py", "--folder", str(tmp_path), "--steps", "40"
    first, second = (
        run(*arguments, "--stop", "20"),
        run(*arguments, "--state-dtype", "int8", "--clip", "1"),
    )
    assert "resumed at step 20" in second
    before, after = (
        float(re.search(r"validation loss ([\d.]+)", out)[1]) for out in (first, second)
    )
    assert after < before < 4  # Guessing a byte has a loss of 5.5.
