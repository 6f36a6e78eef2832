"""Everything compiles for a TPU v5e, in place, and within its estimated cost."""

import pytest

from tests.accelerators import programs

# Bytes a parameter. LAMB and log_norms hold an update while they take its norm, and shard_state
# while it gathers it. The matrix optimizers hold their products, and SOAP its new bases too.
BOUNDS = {"lamb": 4.1, "log_norms": 4.1, "shard_state": 4.1}
BOUNDS |= {"muon": 20, "soap": 40, "soap_muon": 40}


@pytest.mark.parametrize("name", programs.ON_DEVICE)
def test_temporaries(in_tpu_child, name):
    assert in_tpu_child(programs.temporaries, "v5e", name) < BOUNDS.get(name, 0.5)


@pytest.mark.parametrize(
    ("name", "baseline", "bound", "shape"),
    [
        ("8-bit", "adamw", 1.25, "llama-mlp"),
        ("8-bit", "adamw", 1.25, "gpt2-vocabulary"),
        ("kahan", "adamw", 1.1, "llama-mlp"),
        ("guard-clip", "clip", 1.05, "llama-mlp"),
    ],
)
def test_estimated_cycles(in_tpu_child, name, baseline, bound, shape):
    ours, plain = (in_tpu_child(programs.workload, "v5e", x, shape) for x in (name, baseline))
    assert ours.cycles <= bound * plain.cycles
    assert not ours.unestimated


def test_clipping_reads_bfloat16_gradients_only_twice(in_tpu_child):
    # Weights and two float32 moments in and out, and the gradients.
    estimate = in_tpu_child(programs.workload, "v5e", "clip-bfloat16")
    assert estimate.traffic / (4096 * 11008) < 2 * 10 + 2 * 2 + 0.1


@pytest.mark.parametrize(("name", "width"), [("lazy", 128), ("lazy-by-rows", 64)])
def test_a_lazy_step_leaves_the_table_where_it_is(in_tpu_child, name, width):
    lazy, dense = (in_tpu_child(programs.lookup, "v5e", x, width) for x in (name, "dense-optax"))
    assert lazy.cycles < 0.1 * dense.cycles
    assert lazy.traffic < 0.01 * dense.traffic
    assert lazy.temporaries < 0.5 * 10**6 * width


@pytest.mark.parametrize("name", ["accumulate", "kahan-8-bit"])
def test_a_jitted_init_splits_the_state_like_its_parameter(in_tpu_child, name):
    local, whole = in_tpu_child(programs.initial_state, "v5e", name)
    assert local == pytest.approx(whole / 8, rel=0.01)


@pytest.mark.parametrize("spec", [(), ("data",)], ids=["replicated", "rows"])
def test_each_chip_takes_one_whole_matrix_in_16_bits(in_tpu_child, spec):
    m, n = 256, 512
    chip = in_tpu_child(programs.muon_on_eight_chips, spec, (m, n))
    assert chip.flops == pytest.approx(5 * (4 * m * m * n + 2 * m**3))
    matrix = 2 * m * n
    expected = {"all-to-all": 2 * matrix} if spec else {"all-gather": 8 * matrix}
    assert chip.collectives == pytest.approx(expected)


def test_a_gather_on_a_sparse_core_moves_only_its_rows(in_tpu_child):
    rows = 4096 * 128 * 4
    assert 6 * rows < in_tpu_child(programs.lookup, "v6e", "lazy", 128).traffic < 100 * rows
