import contextlib
import importlib.util

import pytest


@pytest.fixture(scope="session")
def in_child():
    """Calls a function of `tests.accelerators.programs` in a process that a compiler may abort."""
    if not importlib.util.find_spec("libtpu"):
        pytest.skip("needs the TPU compiler: pip install 'jax[tpu]'")
    from benchmarks import compilers
    from tests.accelerators import programs

    with contextlib.closing(compilers.Child()) as child:
        yield lambda name, *args: child(getattr(programs, name), *args)
