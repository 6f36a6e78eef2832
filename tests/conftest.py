import os

import jax
import pytest

# Even with libtpu installed, no test and no example that it starts may look for a TPU.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 8)
# Tests spend their time compiling. These only touch code generation: XLA fuses and plans memory as
# usual. Where JAX still has its older code generator, that takes half as long.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):
    quicker = " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + quicker


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
