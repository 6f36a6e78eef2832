import fnmatch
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

# Slow tests, each with patterns for the cases that the usual suite runs. The rest are `thorough`.
USUAL_CASES = {
    "core/test_contracts.py::test_contracts": [
        *("sgd", "adamw", "adamw-int8", "adafactor", "rowwise_adagrad", "muon"),
        *("groups", "accumulate", "skip_nonfinite", "kahan", "pack", "average_weights"),
        *("scale_by_adam", "scale_by_learning_rate", "scale_by_path", "add_*", "clip*"),
    ],
    "test_a_mesh_gives_one_device_s_numbers_and_moves_nothing": ["*-sharded"],
    "test_a_nesting_follows_its_model": ["[0-3]*"],
    "test_a_row_sharded_table_takes_a_data_parallel_batch": ["None-*", "int8-Explicit"],
    "test_a_sharded_step_equals_the_local_one_and_gathers_nothing": ["*-Explicit"],
    "test_digits": ["arguments1"],
    "test_every_optimizer_follows_its_float32_run": ["a*"],
    "test_pretraining_goes_on_with_another_recipe": [],
    "test_restores_onto_another_mesh": ["Explicit"],
    "test_resumes_bit_for_bit": ["[aknp]*"],
    "test_two_processes_train_as_one_does_and_one_resumes_their_checkpoint": [],
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        test, _, case = item.nodeid.removesuffix("]").partition("[")
        for name, usual in USUAL_CASES.items():
            if test.endswith(name) and not any(fnmatch.fnmatchcase(case, x) for x in usual):
                item.add_marker("thorough")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
