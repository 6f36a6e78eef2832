import fnmatch
import os

import jax
import pytest

# Even with libtpu installed, no test and no example that it starts may look for a TPU.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 8)
# Tests spend their time compiling. This only skips LLVM's passes; XLA still fuses and plans memory.
jax.config.update("jax_disable_most_optimizations", True)

# Slow cases whose code the other tests also run, with other options.
THOROUGH = [
    "*::test_contracts[[]scale_by_a*",
    "*::test_contracts[[]adamw-*lazy*",
    "*::test_contracts[[]nested-reversed*",
    "*::test_contracts[[]soap_muon*",
    "*::test_contracts[[]nadam*",
    "*::test_resumes_bit_for_bit[[][!aknp]*",
    "*::test_a_sharded_step_equals_the_local_one_and_gathers_nothing*-Auto]",
    "*::test_every_optimizer_follows_its_float32_run[[][!a]*",
    "*::test_a_nesting_follows_its_model[[][!0-3]*",
    "*::test_digits*muon*",
    "*::test_digits*soap*",
    "*::test_pretraining_goes_on_with_another_recipe",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(fnmatch.fnmatchcase(item.nodeid, pattern) for pattern in THOROUGH):
            item.add_marker("thorough")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
