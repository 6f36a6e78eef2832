"""Fixtures that call a module-level function in a process that a compiler may abort."""

import contextlib

import pytest


def child_with(platform, needs):
    from benchmarks import compilers

    if not compilers.installed(platform):
        pytest.skip(needs)
    with contextlib.closing(compilers.Child()) as child:
        yield child


@pytest.fixture(scope="session")
def in_child():
    yield from child_with("h100", "needs the H100 compiler: pip install 'jax[cuda13]'")


@pytest.fixture(scope="session")
def in_tpu_child():
    yield from child_with("v5e", "needs the TPU compiler: pip install 'jax[tpu]'")
