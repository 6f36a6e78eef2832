"""Which leaves of ordinary models count as matrices."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optx
from optx.base import trees
from optx.model import stacks
from optx.model.matrices import describe, views
from optx.model.views import View

pytestmark = pytest.mark.quick
KEY = jax.random.key(0)


def found(params, **arguments):
    """The (count, rows, columns) of each leaf that holds matrices."""
    paths, leaves, _ = trees.flatten(params)
    each = zip(paths, leaves, views(params, **arguments), strict=True)
    return {path.removeprefix("params/"): v.shape(x.shape) for path, x, v in each if v is not None}


def shaped(shapes):
    return jax.tree.map(np.zeros, shapes, is_leaf=lambda x: isinstance(x, tuple))


def kernels(**shapes):
    return shaped({name: {"kernel": shape} for name, shape in shapes.items()})


def linen(function, *shape, dtype=jnp.float32):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return function(x)

    return jax.eval_shape(Model().init, KEY, jnp.zeros(shape, dtype))


def block(x, bias=True):
    x += nn.MultiHeadDotProductAttention(2, use_bias=bias)(nn.LayerNorm(use_bias=bias)(x))
    return x + nn.Dense(16, use_bias=bias)(nn.Dense(64, use_bias=bias)(x))


class Block(nn.Module):
    bias: bool = True

    @nn.compact
    def __call__(self, x, _=None):
        return block(x, self.bias), None


def language_model(body, vocabulary, tied=False):
    def model(tokens):
        embed = nn.Embed(vocabulary, 16)
        x = body(embed(tokens) + nn.Embed(64, 16)(jnp.arange(4)))
        return embed.attend(x) if tied else nn.Dense(vocabulary)(x)

    return linen(model, 1, 4, dtype=jnp.int32)


def block_matrices(prefix, count=1):
    projections = ("query", "key", "value", "out")
    shapes = {f"MultiHeadDotProductAttention_0/{name}": (16, 16) for name in projections}
    shapes |= {"Dense_0": (64, 16), "Dense_1": (16, 64)}
    return {f"{prefix}{name}/kernel": (count, *shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("vocabulary", [50, 64, 32, 16])  # 16 and 64 are also hidden widths.
def test_linen_transformers_with_default_names(vocabulary, tied):
    one = language_model(lambda x: Block()(x)[0], vocabulary, tied)
    two = language_model(lambda x: Block()(Block()(x)[0])[0], vocabulary, tied)
    assert found(one) == block_matrices("Block_0/")
    assert found(two) == block_matrices("Block_0/") | block_matrices("Block_1/")
    assert found(language_model(block, vocabulary, tied)) == block_matrices("")


@pytest.mark.parametrize("bias", [False, True])
def test_scanned_layers_must_be_declared(bias):
    def body(x):
        scan = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return scan(bias, name="layers")(x, None)[0]

    params = language_model(body, 64)
    assert found(params, stacked="*/layers/*") == block_matrices("layers/", 3)
    with pytest.raises(ValueError, match=r"Dense_0/kernel.*read_model.*stacked"):
        views(params)


def test_linen_convolutions_and_perceptrons():
    def network(x):
        x = nn.Conv(8, (3, 3), name="second")(nn.Conv(4, (5, 3))(x)).reshape(1, -1)
        return nn.Dense(4)(nn.Dense(12)(x))

    assert found(linen(network, 1, 2, 2, 3)) == {
        "Conv_0/kernel": (1, 45, 4),
        "second/kernel": (1, 36, 8),
        "Dense_1/kernel": (1, 32, 12),  # The outer layer is built first, so Dense_0 is the head.
    }
    chain = kernels(Dense_0=(2, 8), Dense_1=(8, 8), Dense_2=(8, 2))
    assert list(found(chain)) == ["Dense_0/kernel", "Dense_1/kernel"]
    assert list(found(kernels(a=(4, 8), actor=(8, 3), critic=(8, 1)))) == ["a/kernel"]


def test_nnx():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.first = nnx.Embed(50, 16, rngs=rngs)
            self.mix = nnx.MultiHeadAttention(2, 16, use_bias=False, rngs=rngs)
            self.smooth = nnx.Conv(16, 16, 3, rngs=rngs)
            self.norm = nnx.RMSNorm(16, rngs=rngs)
            self.last = nnx.Linear(16, 50, rngs=rngs)

    params = nnx.state(nnx.eval_shape(lambda: Model(nnx.Rngs(0))), nnx.Param)
    attention = {f"mix/{name}/kernel": (1, 16, 16) for name in ("query", "key", "value", "out")}
    assert found(params) == attention | {"smooth/kernel": (1, 48, 16)}


def test_equinox_layers_are_known_by_their_types():
    def model():
        return {
            "a": eqx.nn.Embedding(50, 16, key=KEY),
            "b": eqx.nn.Conv1d(16, 16, 3, key=KEY),
            "c": eqx.nn.Conv2d(16, 16, 3, key=KEY),
            "d": eqx.nn.LayerNorm((4, 16)),
            "e": eqx.filter_vmap(lambda k: eqx.nn.Linear(16, 16, key=k))(jax.random.split(KEY, 3)),
            "f": eqx.nn.MLP(16, 50, 24, 1, key=KEY),
        }

    params = eqx.filter_eval_shape(model)
    assert found(params, stacked="e/*") == {
        "b/weight": (1, 16, 48),
        "c/weight": (1, 16, 144),
        "e/weight": (3, 16, 16),
        "f/layers/0/weight": (1, 24, 16),
    }
    with pytest.raises(ValueError, match=r"'e/weight'.*stacked"):
        views(params)


def test_plain_trees():
    assert found(np.zeros((3, 4))) == {"": (1, 3, 4)}
    assert len(found(shaped({"w": (3, 4), "b": (4, 5), "c": (5,), "d": ()}))) == 2
    assert len(found(kernels(a=(8, 16), b=(12, 20), c=(16, 8)))) == 3
    tree = {"wte": (9, 4), "pos": (1, 5, 4), "lm_head": (4, 9), "moe": {"up": (3, 4, 8)}}
    assert found(shaped(tree)) == {"moe/up": (3, 4, 8)}
    dotted = {"embed_tokens.weight": (9, 4), "0.up.weight": (8, 4), "conv.weight": (8, 8, 3, 3)}
    assert found(shaped(dotted)) == {"0.up.weight": (1, 8, 4), "conv.weight": (1, 8, 72)}
    assert found(kernels(qkv=(8, 3, 2, 4))) == {"qkv/kernel": (3, 8, 8)}


@pytest.mark.parametrize(
    "tree",
    [
        shaped({"w": (3, 4, 5)}),
        shaped({"w": (8, 8, 3, 3)}),
        kernels(query=(3, 8, 8), out=(3, 8, 8)),
        kernels(query=(8, 4, 4), out=(8, 4, 4)),
        kernels(Dense_0=(4, 8), Dense_1=(8, 3), Dense_2=(8, 3)),
    ],
)
def test_what_is_unsettled_is_refused_until_the_user_says(tree):
    with pytest.raises(ValueError, match=r"don't tell.*read_model"):
        views(tree)
    assert found(tree, matrices={"*": "adamw"}) == {}


@pytest.mark.parametrize("absent", [None, optax.MaskedNode()])
def test_a_hidden_layer_stays_one_when_another_group_has_the_head(absent):
    tree = kernels(Dense_0=(4, 8), Dense_1=(8, 12)) | {"Dense_2": {"kernel": absent}}
    assert len(found(tree, matrices={"Dense_2/*": "adamw"})) == 2


def test_overrides():
    tree = shaped({"embed": (9, 4), "qkv": (4, 12), "w": (4, 4), "x": (2, 3, 4), "y": (5,)})
    matrices = {"embed": "matrix", "qkv": 3, "x*": "in stack out", "*": "adamw"}
    assert describe(tree, matrices=matrices) == [
        "1 matrix of 9 x 4",
        "3 matrices of 4 x 4",
        "elementwise (as asked)",
        "3 matrices of 2 x 4",
        "elementwise (as asked)",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"matrices": "w"}, "map patterns"),
        ({"matrices": {"w": True}}, "gives True"),
        ({"matrices": {"w": "in in"}}, "gives 'in in'"),
        ({"matrices": {"w": "in in out"}}, "one word"),
        ({"matrices": {"w": 3}}, "doesn't divide"),
        ({"matrices": {"v": 2}}, "matches no leaf"),
        ({"matrices": {"w": "adamw"}, "others": False}, "otherwise"),
        ({"matrices": {"w": ("adamw", 2)}}, r"gives \('adamw', 2\)"),
        ({"stacked": "*"}, "scalar 's'"),
        ({"stacked": {"w": 2}}, r"axis 2 for 'w'.*\(3, 4\)"),
        ({"stacked": {"w": "1"}}, "map each pattern to the axis"),
    ],
)
def test_bad_overrides(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        views(shaped({"w": (3, 4), "s": ()}), **arguments)


def test_without_another_rule_every_float_leaf_is_a_matrix():
    tree = shaped({"embed": (9, 4), "s": (), "v": (5,), "z": (2, 5)}) | {"n": np.arange(3)}
    expected = {"embed": (1, 9, 4), "s": (1, 1, 1), "v": (1, 1, 5), "z": (2, 1, 5)}
    assert found(tree, stacked="z", others=False) == expected


def test_split_and_join():
    x = np.arange(48).reshape(2, 4, 6)
    columns = [part for layer in x for part in np.split(layer, 3, axis=1)]
    cases = {
        View(("stack", "in", "out"), 3): columns,
        View(("out", "in", "in"), 2): np.split(x.reshape(2, 24), 2),
        View(("in", "stack", "out")): [x[:, i] for i in range(4)],
    }
    for view, matrices in cases.items():
        np.testing.assert_array_equal(view.split(x), matrices)
        np.testing.assert_array_equal(view.join(view.split(x), x.shape), x)


def test_a_model_named_classifier_is_not_all_head():
    model = {"Classifier_0": kernels(Dense_0=(8, 16), Dense_1=(16, 16), Dense_2=(16, 3))}
    assert list(found(model)) == ["Classifier_0/Dense_0/kernel", "Classifier_0/Dense_1/kernel"]
    assert not found(kernels(classifier=(16, 3)))


def test_each_stack_has_its_own_length_and_axis():
    model = {"encoder": {"layers": {"w": (2, 4, 5)}}, "decoder": {"layers": {"w": (3, 4, 5)}}}
    expected = {"decoder/layers/w": (3, 4, 5), "encoder/layers/w": (2, 4, 5)}
    assert found(shaped(model), stacked="*/layers/*") == expected
    assert found(shaped(model), stacked=["encoder/*", "decoder/*"]) == expected
    by_axis = found(shaped(model), stacked={"encoder/*": -1, "*": 1})
    assert by_axis == {"decoder/layers/w": (4, 3, 5), "encoder/layers/w": (5, 2, 4)}
    with pytest.raises(ValueError, match="3 layers in 'decoder/layers/w' but 2 in"):
        views(shaped(model), stacked="*")


def test_a_leaf_that_the_user_settles_takes_the_outputs_before_it():
    tree = kernels(a=(4, 8), b=(8, 6)) | shaped({"c": (6, 2, 5)})
    assert len(found(tree, matrices={"c": "in out out"})) == 3
    assert list(found(kernels(a=(4, 8), b=(8, 6), embedding=(6, 3)))) == ["a/kernel", "b/kernel"]


SHAPES = {"a": (9, 4), "b": (4, 3, 8), "c": (3, 4), "d": (4, 9), "e": (2, 2)}
ROLES = optx.Roles(
    {
        "a": optx.Role("hidden", "in out"),
        "b": optx.Role("hidden", "in stack out", parts=(4, 2, 2), layers=1),
        "c": optx.Role("vector", layers=0),
        "d": optx.Role("head", "in out"),
        "e": optx.Role("unsure", reason="it enters a Pallas kernel"),
    },
    SHAPES,
)


def test_roles_decide_whatever_the_names():
    params = shaped(SHAPES) | {"e": None}  # As in a group that hasn't the unsure leaf.
    assert describe(params, matrices=ROLES) == [
        "1 matrix of 9 x 4",
        "3 matrices of 4 x 4 and 6 matrices of 4 x 2",
        "elementwise (a vector)",
        "elementwise (the output head)",
        None,
    ]
    rows = describe(params, matrices=ROLES, others=False)
    assert rows[2:4] == ["3 matrices of 1 x 4", "1 matrix of 4 x 9"]
    assert stacks.layer_axes(ROLES, params) == [None, 1, 0, None, None]


@pytest.mark.parametrize("argument", ["matrices", "stacked"])
def test_roles_refuse_unsure_and_unknown_leaves(argument):
    with pytest.raises(ValueError, match=r"'e'.*Pallas.*override"):
        views(shaped(SHAPES), **{argument: ROLES})
    with pytest.raises(ValueError, match=f"{argument} has no role for 'params/a'"):
        views({"params": shaped(SHAPES)}, **{argument: ROLES})


def test_a_stack_that_contradicts_the_roles_is_refused():
    with pytest.raises(ValueError, match="leave stacked out"):
        views(shaped({"b": SHAPES["b"]}), stacked="b", matrices=ROLES)
