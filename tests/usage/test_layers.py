import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import optx

LAYERS = """arrays base storage model engine sign_decay optimizers rules pieces wrappers reporting
migration compat config testing pickles cli"""
PACKAGE = Path(optx.__file__).parent


def test_imports_point_down_and_are_public():
    order = [*LAYERS.split(), "__init__", "__main__"]
    for file in PACKAGE.rglob("*.py"):
        layer = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    assert "._src" not in name
                    if name.startswith("optx."):
                        assert order.index(name.split(".")[1]) <= order.index(layer), (file, name)


@pytest.mark.parametrize("module", ["optx", "optx.sign_decay", "optx.testing"])
def test_public_functions_have_examples(module):
    module = importlib.import_module(module)
    functions = filter(inspect.isfunction, (getattr(module, name) for name in module.__all__))
    assert [f.__name__ for f in functions if ">>>" not in (f.__doc__ or "")] == []


def test_one_module_holds_the_less_stable_names_of_jax():
    modules = "core|extend|experimental|interpreters|custom_derivatives|typeof|enable_x64"
    names = re.compile(rf"jax\.({modules}|(sharding\.)?(reshard|auto_axes|use_abstract_mesh))\b")
    users = [file.name for file in PACKAGE.rglob("*.py") if names.search(file.read_text("utf-8"))]
    assert users == ["jax_names.py"]
