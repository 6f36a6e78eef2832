"""Each row of the table of large models, at a smaller size, by the H100 compiler."""

import dataclasses
import math

import pytest

LLAMA = {"layers": 16, "width": 2048, "query": 2048, "key": 512, "hidden": 4096, "vocabulary": 512}
EXPERTS = LLAMA | {"layers": 3, "hidden": 1024, "experts": 64}
FSDP_AND_TENSOR = {"fsdp": 2, "tensor": 4}


def cost(name, sizes, grid, explicit=False, spend_gradients=False):
    """As in the table, with the bytes of the matrices that each device holds."""
    from benchmarks import large_models

    model = dataclasses.replace(large_models.LLAMA_8B, **sizes)
    total = sum(math.prod(shape) for shape, _, role in model.leaves().values() if role != "adamw")
    found = large_models.cost(name, model, grid, explicit, spend_gradients)
    return found | {"weights": 4 * total / math.prod(grid.values())}


MATRIX = 4 * 2048 * 4096


@pytest.mark.parametrize("axis", [0, 1])
def test_one_device_holds_one_stack_s_update(in_child, axis):
    x = in_child(cost, "muon", LLAMA | {"axis": axis}, {"fsdp": 1})
    assert x["temporaries"] < (16 + 5) * MATRIX


@pytest.mark.parametrize(("axis", "depths"), [(0, (4, 64)), (None, (2, 4))])
def test_temporaries_do_not_grow_with_depth(in_child, axis, depths):
    shallow, deep = (
        in_child(cost, "muon", LLAMA | {"layers": n, "axis": axis}, {"fsdp": 1}, False, axis == 0)
        for n in depths
    )
    assert deep["temporaries"] < shallow["temporaries"] + MATRIX < 8 * MATRIX


@pytest.mark.parametrize(
    ("name", "grid", "trips", "matrices"),
    [
        ("muon", FSDP_AND_TENSOR, 2, 16),  # There and back over two axes, in 16 bits.
        ("soap", FSDP_AND_TENSOR, 12, 50),  # So do the gradient, two moments and the direction.
        ("soap", {"fsdp": 8}, 6, 50),
    ],
)
def test_a_mesh_gathers_nothing(in_child, name, grid, trips, matrices):
    x = in_child(cost, name, LLAMA, grid)
    assert x["gathered"] < 1e5
    assert x["exchanged"] < 1.01 * trips * x["weights"]
    assert x["temporaries"] < matrices * MATRIX


def test_soap_gathers_nothing_where_the_devices_divide_only_a_round(in_child):
    x = in_child(cost, "soap", LLAMA | {"layers": 28}, {"fsdp": 8})
    assert x["gathered"] < 1e5


@pytest.mark.parametrize("explicit", [False, True])
def test_experts_stay_on_their_devices(in_child, explicit):
    x = in_child(cost, "muon", EXPERTS, {"expert": 8}, explicit)
    attention = 2 * 8 * 2 * 2048 * (2048 + 512)  # Replicated, and gathered with its padding.
    assert x["exchanged"] < 1.01 * attention


def test_soap_gathers_no_factors_of_experts(in_child):
    sizes = EXPERTS | {"width": 1024, "query": 128, "key": 128, "experts": 16}
    x = in_child(cost, "soap", sizes, {"expert": 4, "fsdp": 2})
    assert x["gathered"] < 0.1 * x["weights"]


@pytest.mark.parametrize(("name", "slots"), [("offload(adamw)", 2), ("offload(muon)", 1)])
def test_offloaded_slots_visit_a_layer_at_a_time(in_child, name, slots):
    x = in_child(cost, name, LLAMA, {"fsdp": 1})
    assert x["host"] == pytest.approx(slots * x["weights"], rel=0.01)
    assert x["temporaries"] < x["weights"]  # The updates, at most, and no stack of slots.


def test_offloaded_slots_visit_in_parts_on_as_many_devices_as_layers(in_child):
    sizes = LLAMA | {"layers": 8, "width": 8192, "hidden": 32768}
    x = in_child(cost, "offload(adamw)", sizes, {"fsdp": 8})
    assert x["temporaries"] < 1.1 * x["weights"]


def test_separate_layers_visit_in_turn(in_child):
    x = in_child(cost, "offload(adamw)", LLAMA | {"layers": 6, "axis": None}, {"fsdp": 1})
    assert x["temporaries"] < 6 * MATRIX
