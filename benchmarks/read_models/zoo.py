"""Models from public packages, as shapes, and what their weights' names say they are.

The labels are model-labelled. A leaf takes the label of the first pattern that matches its path.
"""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

os.environ["KERAS_BACKEND"] = "jax"

KEY = jax.random.key(0)
EMBEDDING, VECTOR, OTHER = "embedding", "vector", "other"


class Model(NamedTuple):
    """`fn(params, *inputs)`, and the label of each leaf that isn't a plain kernel or a vector."""

    fn: Callable
    params: object
    inputs: tuple
    labels: dict[str, str]


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


IDS, IMAGES = ints(2, 16), floats(2, 3, 224, 224)
DEPTHS = """num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers
decoder_layers"""


def hugging_face(name, labels, inputs=None, **options):
    """One of transformers 4's Flax classes, with its default widths and two layers."""
    import transformers

    kind = getattr(transformers, f"Flax{name}")
    config = kind.config_class(**options)
    for part in (config, *(getattr(config, key) for key in config.sub_configs)):
        part.update({key: 2 for key in DEPTHS.split() if key in vars(part) and key not in options})
    model, inputs = kind(config, _do_init=False), inputs or {"input_ids": IDS}
    params = jax.eval_shape(lambda: model.init_weights(KEY, model.input_shape))
    tables = {"*/embedding": EMBEDDING, "*_token": EMBEDDING, "*/position_embeddings": EMBEDDING}
    return Model(lambda p, x: model(**x, params=p), params, (inputs,), labels | tables)


def gemma(name):
    """Google's Gemma, at full size."""
    from gemma import gm

    model = getattr(gm.nn, name)()
    params = jax.eval_shape(model.init, KEY, IDS)["params"]
    gating = "out in" if model.config.transpose_gating_einsum else "in out"
    labels = {
        "*/input_embedding": "embedding tied",
        "*/attn_vec_einsum/w": "hidden in in out",
        "*/q_einsum/w": "hidden out in out",
        "*/kv_einsum/w": "hidden out out in out 1+1",
        "*/qkv_einsum/w": "hidden out out in out 1+1+1",
        "*/gating_einsum": f"hidden out {gating} 1+1",
        "vision_encoder/*": "unused",
        "*/mm_*": "unused",
    }
    return Model(lambda p, ids: model.apply({"params": p}, ids).logits, params, (IDS,), labels)


def haiku(make, x, labels):
    import haiku as hk

    model = hk.transform_with_state(functools.partial(make, hk))
    params, state = jax.eval_shape(model.init, KEY, x)
    return Model(model.apply, params, (state, KEY, x), labels)


def haiku_transformer(hk, ids):
    def block(x):
        attention = hk.MultiHeadAttention(4, 32, w_init=jnp.zeros)
        x += attention(*[hk.LayerNorm(-1, True, True)(x)] * 3)
        return x + hk.Linear(128)(jax.nn.gelu(hk.Linear(512)(x)))

    x = hk.Embed(1000, 128)(ids) + hk.get_parameter("positions", (16, 128), init=jnp.zeros)
    return hk.Linear(1000, name="head")(hk.layer_stack(3)(block)(x))


def haiku_rnn(hk, ids):
    core = hk.DeepRNN([hk.LSTM(64), jax.nn.relu, hk.GRU(32), hk.Linear(100, name="head")])
    return hk.dynamic_unroll(core, hk.Embed(100, 48)(ids.T), core.initial_state(len(ids)))[0]


def keras_model(make, x, labels):
    import keras

    model = make(keras)
    trained = model.trainable_variables
    params = {f"{i}/{v.path}": floats(*v.shape) for i, v in enumerate(trained)}
    state = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in model.non_trainable_variables]
    names = list(params)

    def fn(params, state, x):
        return model.stateless_call([params[name] for name in names], state, x)[0]

    return Model(fn, params, (state, x), labels | {"*/embeddings": EMBEDDING})


def keras_hub_model(name, labels, **options):
    def make(keras):
        import keras_hub

        sizes = {
            "vocabulary_size": 1000,
            "num_layers": 2,
            "hidden_dim": 64,
            "intermediate_dim": 176,
        }
        backbone = getattr(keras_hub.models, f"{name}Backbone")(**sizes, **options)
        return getattr(keras_hub.models, f"{name}CausalLM")(backbone, preprocessor=None)

    labels |= {"*attention_output/kernel": "hidden in in out", "*/reverse_*": "head in out"}
    return keras_model(make, {"token_ids": IDS, "padding_mask": IDS}, labels)


def keras_application(name):
    def make(keras):
        with keras.StatelessScope(initialize_variables=False):
            return getattr(keras.applications, name)(weights=None)

    labels = dict.fromkeys(["*predictions/kernel", "*head_dense/kernel"], "head in out")
    labels |= dict.fromkeys(["*depthwise*/kernel", "*dwconv*/kernel"], OTHER)
    return keras_model(make, floats(2, 224, 224, 3), labels)


def keras_rnn(keras):
    layers = keras.layers
    stack = [layers.Bidirectional(layers.LSTM(64, return_sequences=True)), layers.GRU(32)]
    start = [keras.Input((16,), dtype="int32"), layers.Embedding(2000, 128)]
    return keras.Sequential([*start, *stack, layers.Dense(5, name="head")])


def equal_parts(size, count):
    return "+".join([str(size)] * count)


def _models():
    text = functools.partial(functools.partial, hugging_face)
    pair = {"input_ids": IDS, "decoder_input_ids": IDS}
    pixels = {"pixel_values": IMAGES}
    head = {"*lm_head/kernel": "head in out", "*classifier*/kernel": "head in out"}
    word = {"*/word_embeddings/embedding": "embedding tied"}
    shared = {"*shared/embedding": "embedding tied"}
    tokens = {"*/embed_tokens/embedding": "embedding tied"}
    gpt2 = {
        "*/c_attn/kernel": "hidden out in 768+768+768",
        "*/kernel": "hidden out in",
        "*/wte/*": "embedding tied",
    }
    yield "gpt2", text("GPT2LMHeadModel", gpt2)
    yield (
        "gpt-neo",
        text(
            "GPTNeoForCausalLM",
            {"*/wte/*": "embedding tied"},
            num_layers=2,
            attention_types=[[["global", "local"], 1]],
        ),
    )
    yield "gptj", text("GPTJForCausalLM", head)
    yield "llama", text("LlamaForCausalLM", head)
    yield (
        "mistral",
        text("MistralForCausalLM", head, max_position_embeddings=512, sliding_window=32),
    )
    yield "hf-gemma", text("GemmaForCausalLM", tokens, max_position_embeddings=512)
    yield "bloom", text("BloomForCausalLM", word, hidden_size=1024)
    yield "opt", text("OPTForCausalLM", tokens)
    yield "xglm", text("XGLMForCausalLM", tokens)
    yield (
        "bert-pretraining",
        text("BertForPreTraining", word | {"*/seq_relationship/kernel": "head in out"}),
    )
    yield "bert-backbone", text("BertModel", {})
    yield "bert-qa", text("BertForQuestionAnswering", {"qa_outputs/kernel": "head in out"})
    yield "roberta", text("RobertaForSequenceClassification", {"*/out_proj/kernel": "head in out"})
    yield "albert", text("AlbertForMaskedLM", word)
    yield "distilbert", text("DistilBertForMaskedLM", word)
    yield "electra", text("ElectraForPreTraining", {"*/dense_prediction/kernel": "head in out"})
    yield "roformer", text("RoFormerForMaskedLM", word)
    yield "big-bird", text("BigBirdForMaskedLM", word, {"input_ids": ints(2, 1024)})
    yield "t5", text("T5ForConditionalGeneration", shared, pair)
    yield "mt5", text("MT5ForConditionalGeneration", head, pair)
    yield "longt5", text("LongT5ForConditionalGeneration", shared, pair)
    yield "bart", text("BartForConditionalGeneration", shared, pair)
    yield "pegasus", text("PegasusForConditionalGeneration", shared, pair)
    speech = {"input_features": floats(2, 80, 3000), "decoder_input_ids": IDS}
    yield "whisper", text("WhisperForConditionalGeneration", tokens, speech)
    sound = {"*/weight_v": "hidden out in in", "*/masked_spec_embed": "unused", **head}
    options = {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}
    yield "wav2vec2", text("Wav2Vec2ForCTC", sound, {"input_values": floats(2, 8000)}, **options)
    yield "vit", text("ViTForImageClassification", head, pixels)
    bias = {"*_table": EMBEDDING, **head}
    yield "beit", text("BeitForImageClassification", bias, pixels, use_relative_position_bias=True)
    yield (
        "dinov2",
        text(
            "Dinov2ForImageClassification",
            {"*/mask_token": "unused", **head},
            pixels,
            use_swiglu_ffn=False,
        ),
    )
    yield "clip", text("CLIPModel", {"*/class_embedding": VECTOR}, {"input_ids": IDS, **pixels})
    yield "resnet", text("ResNetForImageClassification", head, pixels)
    yield "resnet-backbone", text("ResNetModel", {}, pixels)
    yield "regnet", text("RegNetForImageClassification", head, pixels)

    for name in ("Gemma2_2B", "Gemma2_27B", "Gemma3_1B", "Gemma3_4B"):
        yield name.lower().replace("_", "-"), functools.partial(gemma, name)

    nets = functools.partial(functools.partial, haiku)
    images, last = floats(2, 64, 64, 3), {"*/logits/w": "head in out"}
    yield (
        "haiku-mlp",
        nets(
            lambda hk, x: hk.nets.MLP([300, 100, 10])(x), floats(2, 784), {"*_2/w": "head in out"}
        ),
    )
    yield "haiku-resnet", nets(lambda hk, x: hk.nets.ResNet50(1000)(x, True), images, last)
    depthwise = {"*/depthwise_conv/w": OTHER, **last}
    yield "haiku-mobilenet", nets(lambda hk, x: hk.nets.MobileNetV1()(x, True), images, depthwise)
    labels = {"head/w": "head in out", "embed/*": EMBEDDING, "*/positions": EMBEDDING}
    stacks = {"*stack*/w": "hidden stack in out @0", "*stack*": "vector @0"}
    yield "haiku-layer-stack", nets(haiku_transformer, IDS, labels | stacks)
    gates = {
        "lstm/*/w": f"hidden in out {equal_parts(64, 4)}",
        "gru/w_?": f"hidden in out {equal_parts(32, 3)}",
    }
    yield "haiku-rnn", nets(haiku_rnn, IDS, labels | gates)

    hub = functools.partial(functools.partial, keras_hub_model)
    tied = {"*/token_embedding/embeddings": "embedding tied"}
    by_head = {f"*/{name}/kernel": "hidden in out out" for name in ("query", "key", "value")}
    heads_first = dict.fromkeys(by_head, "hidden out in out")
    grouped = {"num_query_heads": 4, "num_key_value_heads": 2}
    yield "keras-gpt2", hub("GPT2", tied | by_head | {"*/bias": VECTOR}, num_heads=4)
    yield "keras-llama", hub("Llama", dict(by_head), **grouped)
    yield "keras-gemma", hub("Gemma", tied | heads_first, head_dim=32, **grouped)
    experts = {
        "*/sparse_feedforward_gate_dense/kernel": "other in out",
        "*/expert_feedforward_*": "hidden stack in out",
    }
    yield "keras-mixtral", hub("Mixtral", by_head | experts, num_experts=4, top_k=2, **grouped)
    labels = {
        "*lstm_cell/*kernel": f"hidden in out {equal_parts(64, 4)}",
        "*gru_cell/*kernel": f"hidden in out {equal_parts(32, 3)}",
        "*/bias": VECTOR,
        "*head/kernel": "head in out",
    }
    yield "keras-rnn", functools.partial(keras_model, keras_rnn, IDS, labels)
    for name in ("MobileNetV2", "EfficientNetB0", "ConvNeXtTiny", "DenseNet121", "VGG16"):
        yield f"keras-{name.lower()}", functools.partial(keras_application, name)


MODELS = dict(_models())
