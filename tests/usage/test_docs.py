"""The code blocks of the README and the manual run as written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import optx

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
def test_code_blocks(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    namespace = {"__name__": "page"}
    for language, code in blocks(page):
        assert language in ("python", "py", "yaml", "sh", "text")  # py: see tests/trainers.
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "yaml":
            optx.build_optimizer(YAML(typ="safe").load(code), epochs=100, step_each_epoch=100)
        elif language == "sh" and "-m venv" not in code:  # .ci/run runs those that install.
            subprocess.run(["sh", "-ec", code], check=True)
