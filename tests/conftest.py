import os

import jax
import pytest

# Even with libtpu installed, no test and no example that it starts may look for a TPU.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 8)
# Tests spend their time compiling. This only skips LLVM's passes; XLA still fuses and plans memory.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
