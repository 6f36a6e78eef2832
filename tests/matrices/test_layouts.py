"""From names and shapes alone, each layout is read rightly or refused.

layouts.json has the paths and shapes of public models, each with its source: transformers, Gemma,
KerasHub, Keras and Haiku. The axes are model-labelled. They are empty for what is no hidden matrix,
and end in ? where AdamW would do as well.
"""

import json
from pathlib import Path

import jax
import pytest

from optx.model.matrices import describe, roles_of, views

pytestmark = pytest.mark.quick
LAYOUTS = json.loads(Path(__file__).with_name("layouts.json").read_text())
REFUSAL = r"don't tell.*optx\.read_model"


def tree(shapes):
    return {path: jax.ShapeDtypeStruct(tuple(shape), "float32") for path, shape in shapes.items()}


def cut(axes, shape):
    """The stacks and the two sides, in either order."""
    stack, *sides = (
        frozenset(i for i, axis in enumerate(axes) if axis == word and shape[i] > 1)
        for word in ("stack", "in", "out")
    )
    return stack, set(sides)


@pytest.mark.parametrize("name", LAYOUTS)
def test_public_models(name):
    leaves = dict(sorted(LAYOUTS[name]["leaves"].items()))
    params = tree({path: shape for path, (shape, _) in leaves.items()})
    if name in ("recurrent-gemma", "haiku-layer-stack"):
        with pytest.raises(ValueError, match=REFUSAL):
            views(params)
    if name == "recurrent-gemma":  # Its gates are block-diagonal.
        return
    found = views(params, stacked="__layer_stack*" if name == "haiku-layer-stack" else None)
    for (path, (shape, axes)), view in zip(leaves.items(), found, strict=True):
        if view is None:
            assert not axes or axes.endswith("?"), path
        else:
            assert axes and cut(view.axes, shape) == cut(axes.strip("?").split(), shape), path


def layers(text, name="kernel", bias=True):
    """Layers from `path:3x4` or, with a plain array, `path=3x4`."""
    shapes = {}
    for item in text.split():
        path, sizes = item.replace("=", ":").split(":")
        shape = tuple(map(int, sizes.split("x")))
        shapes[path if "=" in item else f"{path}/{name}"] = shape
        if bias and "=" not in item:
            shapes[f"{path}/bias"] = (shape[-1 if name == "kernel" else 0],)
    return tree(shapes)


def kinds(params, kind, **arguments):
    pairs = zip(sorted(params), roles_of(params, **arguments), strict=True)
    return {path.removesuffix("/kernel") for path, role in pairs if role.kind == kind}


@pytest.mark.parametrize(
    ("text", "heads"),
    [
        ("fc1:10x32 fc2:32x10", "fc2"),
        ("fc1:8x32 fc2:32x32 fc3:32x32", "fc3"),
        ("fc1:8x32 fc2:32x64", "fc2"),
        ("conv:3x3x8x4", ""),
        ("w0=8x8 w1=8x8 w2=8x8 gain=8", ""),
        ("Dense_0:32x8 Dense_1:64x32 Dense_2:8x64", "Dense_0"),
        ("Dense_0:784x64 Dense_1:64x8 Dense_2:8x64 Dense_3:64x784", "Dense_3"),
        ("w1=9x32 b1=32 w2=32x32 b2=32 w3=32x9 b3=9", "w3"),
        ("0/0=9x32 0/1=32 1/0=32x32 1/1=32 2/0=32x3 2/1=3", "2/0"),
        ("0/0=32x9 0/1=32 1/0=32x32 1/1=32 2/0=3x32 2/1=3", "2/0"),
        ("0/0=3x3x3x8 0/1=1x1x1x8 2/0=72x32 2/1=32 4/0=32x5 4/1=5", "4/0"),
        ("W1=32x9 W2=16x32 W3=3x16", "W3"),
        ("0=9x32 1=32x16 2=16x3", "2"),
        ("0=9x32 1=32x16 2=16x8 3=8x1", ""),
        ("0/weights=9x32 0/biases=32 1/weights=32x3 1/biases=3", "1/weights"),
        ("W_in=32x9 b_in=32 W_mid=32x32 b_mid=32 W_end=3x32 b_end=3", "W_end"),
        ("encoder:99x16 decoder:16x99", "decoder"),
        (
            "q0/hidden_0:9x64 q0/hidden_1:64x1 q1/hidden_0:9x64 q1/hidden_1:64x1",
            "q0/hidden_1 q1/hidden_1",
        ),
        ("embed/embedding=99x16 b/up:16x64 b/down:64x16 out_w=16x99", "out_w"),
        ("embed/embedding=99x16 rnn_0/i:16x24 rnn_1/i:16x24 Dense_0:48x3", "Dense_0"),
        ("torso:8x64 policy:64x4 value:64x1", "policy value"),
        ("Conv_0:3x3x3x16 Conv_1:3x3x16x12 Conv_2:3x3x28x12 Dense_0:40x10", "Dense_0"),
        ("emb=99x32 W=56x96 b=96 Wy=24x99 by=99", "Wy"),
        ("a0:4x64 a1:64x2 c0:4x64 c1:64x1", "a1 c1"),
        ("q_0/fc0:9x64 q_0/fc1:64x1 q_1/fc0:9x64 q_1/fc1:64x1", "q_0/fc1 q_1/fc1"),
        ("Dense_0:2x64 Block_0/fc:64x64 Block_1/fc:64x64 Dense_1:64x2", "Dense_1"),
        (
            "encoder/fc1:784x500 encoder/mean:500x20 encoder/logvar:500x20 decoder/fc1:20x500 "
            "decoder/fc2:500x784",
            "decoder/fc2",
        ),
        (
            "time/fc0:16x64 time/fc1:64x64 stem:3x3x3x32 b0/t:64x32 b0/conv:3x3x32x32 b1/t:64x32 "
            "b1/conv:3x3x32x32 last:3x3x32x3",
            "last",
        ),
        ("conv:3x3x3x8 classifier/0:512x64 classifier/1:64x64 classifier/2:64x8", "classifier/2"),
        ("embed/embedding=99x16 LSTMCell_0/i:16x128 LSTMCell_0/h:32x128 Dense_0:32x99", "Dense_0"),
        (
            "embed/embedding=99x16 h/0/head_0/a:16x8 h/0/mix:8x16 h/1/head_0/a:16x8 h/1/mix:8x16",
            "",
        ),
        (
            "stem:6x16 b0/f:16x16 b1/f:16x16 final_layer/linear:16x5 final_layer/modulation:16x32",
            "final_layer/linear",
        ),
        ("stem:3x3x3x16 conv_head:1x1x16x64 classifier:64x10", "classifier"),
        ("embed/embedding=99x16 b0/f:16x16 b1/f:16x16 lm_head/dense:16x16", ""),
        (
            "embed/embedding=33x16 b0/f:16x16 b1/f:16x16 lm_heads/0:16x32 lm_heads/1:16x32",
            "lm_heads/0 lm_heads/1",
        ),
        ("embedder/table=99x16 embedder/per_layer:16x12 b0/f:16x16 b1/f:16x16", ""),
        ("words/embedding=99x16 pos/embedding=16x16 b0/f:16x16 b1/f:16x16 pool/f:16x16", ""),
        ("pos_embedding=1x9x16 b0/f:16x16 b1/f:16x16 output_projection:16x99", "output_projection"),
        ("time:12x16 label/embedding=11x16 b0/f:16x16 b1/f:16x16 proj_out_2:16x4", "proj_out_2"),
    ],
)
def test_heads(text, heads):
    assert kinds(layers(text), "head") == set(heads.split())


def scanned_on_axis_1(width=64, count=3):
    text = f"""
        token_embedder/embedding=99x{width} decoder/logits_dense:{width}x99
        decoder/layers/mlp/wi_0:{width}x{count}x128 decoder/layers/mlp/wo:128x{count}x{width}
        decoder/layers/norm/scale={width}x{count}
        decoder/layers/self_attention/query:{width}x{count}x4x8
        decoder/layers/self_attention/out:4x{count}x8x{width}
    """
    return layers(text, bias=False)


@pytest.mark.parametrize(
    "params",
    [
        layers("E=99x16 fc1:16x32 fc2:32x16"),
        layers("E=99x16 W1=16x32 W2=32x16"),
        layers("C=27x10 W1=30x200 b1=200 W2=200x27 b2=27"),
        layers("U=900x16 V=700x16"),
        layers("Dense_0:99x16 b0/a:16x64 b0/b:64x16 b1/a:16x64 b1/b:64x16 Dense_1:16x99"),
        layers("first:6x16 b0/a:16x64 b0/b:64x16 b1/a:16x64 b1/b:64x16 other:16x6"),
        layers("lstm/i:7x96 lstm/h:24x96 dense:24x7"),
        layers("first:3x3x8x32 b0/conv:3x3x32x32 b1/conv:3x3x32x32 other:3x3x32x8"),
        layers("Conv_0:3x3x3x16 Conv_1:3x3x16x16 Conv_2:1x1x16x21"),
        layers("up:8x8x2x2", "weight"),
        layers("cell/state=16x4 fc1:16x32 fc2:32x16"),
        layers("users:999x16 items:500x16", "weight", bias=False),
        layers("Dense_0:32x8 Dense_1:8x32"),
        layers("encoder/fc0:9x64 encoder/fc1:64x20 critic/fc0:26x64 critic/fc1:64x1"),
        layers("encoder/fc0:99x64 encoder/fc1:64x16 back/fc0:8x64 back/fc1:64x99"),
        layers("attention/query:64x3x128 attention/out:128x3x64", bias=False),
        layers("attn/q:3x64x32 attn/o:3x32x64 norm/scale=3x64", bias=False),
        layers("conv1=32x8x3x3"),
        layers("conv2d_transpose:3x3x8x8"),
        layers("resize:8x8x4x4", "weight"),
        layers("main/0:100x64x4x4 main/3:64x32x4x4", "weight", bias=False),
        layers("W_in=999x16 W_out=16x999"),
        layers("0/mu=13x40 0/rho=13x40 1/mu=40x5 1/rho=40x5"),
        layers("embed/embedding=99x16 Dense_0:16x48 Dense_1:16x4 Dense_2:16x16 Dense_3:16x99"),
        layers("stem:3x3x3x48 tower:3x3x48x48 box:3x3x48x36 cls:3x3x48x180"),
        layers("gru/cell:3x16 to_latent:16x12 f/0:6x24 f/1:24x6 to_data:6x3"),
        layers("embed/embedding=3x16 b0/f:16x16 b1/f:16x16 horizon/output_layer:16x16"),
        layers("embed/embedding=999x16 b0/f:16x16 b1/f:16x16 cls/dense:999x16"),
        layers("where/weight=64x16 b0/a:64x16 b0/b:16x64 b1/a:64x16 b1/b:16x64", "weight"),
        scanned_on_axis_1(),
        scanned_on_axis_1(count=4),
    ],
)
def test_a_doubt_is_refused_with_nothing_to_paste(params):
    with pytest.raises(ValueError, match=REFUSAL) as error:
        views(params)
    assert "={" not in str(error.value) and "stacked=" not in str(error.value)


def test_each_possible_table_must_be_settled_and_the_head_is_still_found():
    params = layers("users/weight=999x16 items/weight=500x16 fc1:64x32 fc2:3x64", "weight")
    with pytest.raises(ValueError, match="whether 'items/weight' is a matrix"):
        views(params, matrices={"users/*": "embedding"})
    tables = {"users/*": "embedding", "items/*": "embedding"}
    assert kinds(params, "hidden", matrices=tables) == {"fc1/weight"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("wte/weight_VxD=99x16", "elementwise (an embedding)"),
        ("embedding/matrix=99x16", "elementwise (an embedding)"),
        ("decoder_embed/kernel=32x16 pos_embed=1x9x32 pred:16x48", "1 matrix of 32 x 16"),
        ("b/mlp/down=4x24x16 b/mlp/router/kernel=16x4 b/mlp/up=4x16x24", "4 matrices of 24 x 16"),
        ("b/moe/linear_v/w=4x16x24 b/moe/z/w=4x16x24 b/norm/scale=16", "4 matrices of 16 x 24"),
        ("l0/attention/i_proj/q_proj/weight=16x2x4 l0/norm/scale=16", "1 matrix of 16 x 8"),
    ],
)
def test_the_first_leaf(text, expected):
    assert describe(layers(text))[0] == expected


def test_layers_on_another_axis():
    params = scanned_on_axis_1()
    assert describe(params, stacked={"*/layers/*": 1}) == [
        "3 matrices of 64 x 128",
        "3 matrices of 128 x 64",
        "elementwise (a vector)",
        "3 matrices of 32 x 64",
        "3 matrices of 64 x 32",
        "elementwise (the output head)",
        "elementwise (an embedding)",
    ]
    with pytest.raises(ValueError, match=r"64 layers in .*wi_0.* but 128 in .*wo.*read_model"):
        views(params, stacked="*/layers/*")


def test_named_arrays_in_boxes():
    params = layers("embeddings/tokens/weight/0=99x16 mlp/up/weight/0=32x16 lm_head/weight/0=99x16")
    assert [role.kind for role in roles_of(params)] == ["embedding", "head", "hidden"]


def test_levanters_gpt2_block():
    text = """
        h/attn/c_attn/weight/0=64x3x4x16 h/attn/c_proj/bias/0=64 h/attn/c_proj/weight/0=4x16x64
        h/ln_1/weight/0=64
    """
    assert describe(layers(text))[::2] == ["3 matrices of 64 x 64", "1 matrix of 64 x 64"]


@pytest.mark.parametrize("bias", [{}, {"c_attn.bias": (2304,)}])
@pytest.mark.parametrize("shape", [(768, 2304), (2304, 768)])
@pytest.mark.parametrize("name", ["weight", "kernel"])
def test_the_three_parts_of_gpt2_are_square(name, shape, bias):
    params = tree({f"c_attn.{name}": shape} | bias)
    assert describe(params, matrices={f"*{name}": 3})[-1] == "3 matrices of 768 x 768"


def test_a_bias_shows_the_outputs_of_a_transposed_convolution():
    params = tree({"up.weight": (8, 6, 2, 2), "up.bias": (6,)})
    assert describe(params)[-1] == "1 matrix of 32 x 6"


def test_the_released_treatments_can_be_asked_for():
    """The expected texts are those that the last release's `explain` prints."""
    shapes = {"A_log": (6, 5), "c_attn.bias": (18,), "c_attn.weight": (6, 18)}
    params = tree(shapes | {"conv1d.weight": (6, 1, 4)})
    old = {"A_log": "matrix", "c_attn.weight": ("out in", 3), "conv1d.weight": "matrix"}
    expected = ["1 matrix of 6 x 5", "elementwise (a vector)", "3 matrices of 2 x 18"]
    assert describe(params, matrices=old) == [*expected, "1 matrix of 6 x 4"]
