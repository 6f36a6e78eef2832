"""What the recordings can't show: refusals, JAX's transformations, and the edges of schedules."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optx
from optx.compat import adabound, keras, paddle, torch, transformers
from tests.compat import replay

CYCLIC = "CyclicLR(0.1, 0.1, 0.5)"
REFUSED = [
    ("torch", "SGD(lr=None)", "lr is None"),
    ("torch", "SGD(lr='1e-3')", "lr is '1e-3'"),
    ("torch", "SGD(nesterov=True)", "nesterov is True.*positive momentum"),
    ("torch", "Adam(betas=0.9)", "betas is 0.9; pass two"),
    ("torch", "Adam(betas=(0.9, 1.0))", r"betas\[1\] is 1.0"),
    ("torch", "Adam(maximize='no')", "maximize is 'no'"),
    ("torch", "RMSprop(alpha=2)", "alpha is 2"),
    ("torch", f"Adagrad(lr={CYCLIC})", "Adagrad has no momentum.*cycle_momentum=False"),
    ("torch", "StepLR(0.1, 5, last_epoch=3)", "last_epoch is 3.*restore"),
    ("torch", "StepLR(0.1, 0)", "step_size is 0"),
    ("torch", "StepLR(0.1, 2.5)", "step_size is 2.5.*round it"),
    ("torch", "MultiStepLR(0.1, [2.5])", r"milestones\[0\] is 2.5"),
    ("torch", "OneCycleLR(0.1, [0.1, 0.2], 10)", r"max_lr is \[0.1, 0.2\]"),
    ("torch", "OneCycleLR(0.1, 0.5, epochs=3)", "total_steps is None.*steps_per_epoch"),
    ("torch", "SequentialLR(0.1, [LinearLR(0.2)], [])", r"schedulers\[0\] is 0.2, but lr is 0.1"),
    ("torch", "SequentialLR(0.1, [OneCycleLR(0.1, 0.5, 9)], [])", "is 0.02.*join_schedules"),
    ("torch", f"SequentialLR(0.1, [{CYCLIC}, {CYCLIC}], [5])", "False to all but one"),
    ("torch", "SequentialLR(0.1, [LinearLR(0.1)] * 3, [5, 2])", "milestones is .*rising"),
    ("torch", "clip_grad_norm(1.0, error_if_nonfinite=True)", "error_if_nonfinite.*skip_nonfinite"),
    ("torch", "clip_grad_norm(1.0, norm_type=0)", "norm_type is 0"),
    ("torch", "Muon(ns_steps=10**9)", "ns_steps is 1000000000.*at most 99"),
    ("torch", "MultiStepLR(0.1, range(10**12))", "milestones has more than 100,000"),
    ("torch", "SequentialLR(0.1, [LinearLR(0.1)] * 1001, range(1000))", "schedulers has more"),
    ("keras", "PiecewiseConstantDecay(range(10**12), [1])", "boundaries has more than 100,000"),
    ("keras", "SGD(use_ema=True, ema_overwrite_frequency=10**10)", "ema_overwrite_frequency is"),
    ("keras", "Adam(use_ema=True, gradient_accumulation_steps=2)", "use_ema.*average_weights"),
    ("keras", "Adam(beta_2=1.0)", "beta_2 is 1.0"),
    ("keras", "Adam(epsilon=-1)", "epsilon is -1"),
    ("keras", "Adam(decay=0.1)", "decay"),
    ("keras", "SGD(clipnorm=1.0, clipvalue=2.0)", "clipnorm is 1.0, and clipvalue is 2.0"),
    ("keras", "SGD(global_clipnorm=-1.0)", "global_clipnorm is -1.0"),
    ("keras", "SGD(loss_scale_factor=0)", "loss_scale_factor is 0"),
    ("keras", "RMSprop(rho=2)", "rho is 2"),
    ("keras", "PiecewiseConstantDecay([2, 1], [3, 2, 1])", "boundaries is .*sort"),
    ("tf1", "AdamOptimizer(beta1=1)", "beta1 is 1"),
    ("tf1", "AddSignOptimizer(sign_decay_fn='linear')", "sign_decay_fn is 'linear'"),
    ("tf1", "MomentumOptimizer(0.1, 0.9, use_nesterov=2)", "use_nesterov is 2"),
    ("paddle", "Momentum(rescale_grad=0.5)", "rescale_grad is 0.5.*optx.scale"),
    ("paddle", "AdamW(lr_ratio=len)", "lr_ratio is .*optx.groups"),
    ("paddle", "AdamW(weight_decay=L1Decay(0.1))", r"weight_decay is .*L1Decay\(0.1\)"),
    ("paddle", "AdamW(apply_decay_param_fun=['w'])", "apply_decay_param_fun is"),
    ("paddle", "SGD(grad_clip=L2Decay(0.1))", r"grad_clip is .*L2Decay\(0.1\)"),
    ("paddle", "SGD(weight_decay=ClipGradByNorm(1.0))", "weight_decay is"),
    ("paddle", "L2Decay(-1)", "coeff is -1"),
    ("paddle", "ClipGradByValue(1.0, 2.0)", "^min is 2.0"),
    ("paddle", "ClipGradByGlobalNorm(None)", "clip_norm is None"),
    ("megengine", "Adagrad(lr=-1)", "lr is -1"),
    ("adabound", "AdaBound(lr=lambda step: step / 10)", "first value of lr is 0.*LambdaLR"),
]


@pytest.mark.parametrize(("module", "recipe", "message"), REFUSED)
def test_refusal_names_the_frameworks_argument(module, recipe, message):
    with pytest.raises((TypeError, ValueError), match=message):
        replay.build(module, recipe)


@pytest.mark.parametrize("flag", ["multi_precision", "use_lowprecision_moment"])
def test_paddle_precision_flags_are_refused_only_where_they_would_matter(flag):
    tx = paddle.AdamW(**{flag: True})
    tx.init({"w": jnp.ones(2)})
    with pytest.raises(ValueError, match=f"{flag} is True.*'w' is bfloat16.*optx.kahan"):
        tx.init({"w": jnp.ones(2, jnp.bfloat16)})


def test_paddle_decay_function_gets_paths_on_nnx():
    model = nnx.Linear(2, 2, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    kernel = model.kernel[...]
    tx = paddle.AdamW(1.0, weight_decay=0.5, apply_decay_param_fun=lambda path: path == "kernel")
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, nnx.grad(lambda model: 0.0)(model))
    np.testing.assert_allclose(model.kernel[...], kernel / 2)
    np.testing.assert_array_equal(model.bias[...], 1)


@pytest.mark.parametrize(
    ("module", "recipe"),
    [
        ("torch", "SGD(OneCycleLR(0.1, 0.5, 9), nesterov=True, maximize=True)"),
        ("torch", f"NAdam(SequentialLR(0.1, [StepLR(0.1, 2), {CYCLIC}], [3]))"),
        ("torch", "chain(clip_grad_norm(1.0, 0.5), RAdam(MultiStepLR(0.1, [2])))"),
        ("keras", "RMSprop(CosineDecayRestarts(0.1, 5), clipnorm=1.0, loss_scale_factor=2.0)"),
        ("keras", "SGD(PiecewiseConstantDecay([1], [1, 2]), gradient_accumulation_steps=2)"),
        ("paddle", "Adadelta(weight_decay=L1Decay(0.1), grad_clip=ClipGradByValue(1.0))"),
        ("tf1", "AdagradOptimizer(0.1)"),
        ("adabound", "AdaBoundW(LinearLR(0.1), weight_decay=0.1)"),
    ],
)
def test_half_precision_and_derivatives_under_strict_promotion(module, recipe):
    params = jnp.ones(3, jnp.bfloat16)

    def total(grads):
        tx = replay.build(module, recipe)
        assert isinstance(tx, optax.GradientTransformationExtraArgs)
        state = tx.init(params)
        updates, new = tx.update(grads, state, params, value=0.0)
        assert updates.dtype == jnp.bfloat16
        assert jax.tree.map(jnp.result_type, new) == jax.tree.map(jnp.result_type, state)
        return updates.sum()

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jnp.isfinite(jax.jit(jax.grad(total))(0 * params)).all()


@pytest.mark.parametrize(
    ("preset", "kwargs"),
    [
        (torch.SGD, {"momentum": 0.9, "nesterov": True}),
        (keras.Adam, {"clipnorm": 0.0}),
        (paddle.Momentum, {"weight_decay": 0.1}),
    ],
)
def test_injected_hyperparameters(preset, kwargs):
    params = jnp.array([1.0, -2.0])
    updates = [
        jax.jit(tx.update)(3 * params, tx.init(params), params)[0]
        for tx in (preset(**kwargs), optax.inject_hyperparams(preset)(**kwargs))
    ]
    np.testing.assert_allclose(*updates, rtol=replay.TOLERANCE)


@pytest.mark.parametrize(
    ("name", "shape", "transposed", "k"),
    [
        ("weight", (4, 1), None, 2),
        ("kernel", (1, 4), None, 2),
        ("kernel", (4, 1), None, 1),
        ("kernel", (1, 4), False, 1),
        ("w", (1, 4), True, 2),
    ],
)
def test_muon_finds_the_outputs(name, shape, transposed, k):
    """With no Newton-Schulz step, the update's norm is k = √max(1, outputs/inputs)."""
    params = {"layer": {name: jnp.ones(shape)}}
    tx = torch.Muon(1.0, weight_decay=0.0, ns_steps=0, transposed=transposed)
    updates, _ = jax.jit(tx.update)(params, tx.init(params), params)
    np.testing.assert_allclose(np.linalg.norm(updates["layer"][name]), k, rtol=1e-6)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"bias": np.ones(2)}, r"'bias' has the shape \(2,\).*optx.groups"),
        ({"linear": {"w": np.ones((2, 3))}}, "'linear/w'.*transposed=True"),
        (dict.fromkeys(["kernel", "embedding"], np.ones((2, 3))), "'kernel'.*'embedding'.*groups"),
    ],
)
def test_muon_refuses_what_it_cannot_read(params, message):
    with pytest.raises(ValueError, match=message):
        torch.Muon().init(params)


@pytest.mark.parametrize("preset", [torch.Adafactor, transformers.Adafactor])
def test_adafactor_refuses_a_kernel_whose_last_axes_are_not_torchs(preset):
    window = np.arange(1, 25, dtype=np.float32).reshape(2, 2, 2, 3)
    with pytest.raises(ValueError, match=r"'conv/kernel', of shape \(2, 2, 2, 3\).*as_stored"):
        preset().init({"conv": {"kernel": window}})
    preset().init({"dense": {"kernel": window[0, 0]}})
    kernel, weight = (
        replay.train(tx, {name: window}, [{name: window}])[0][name]
        for name, tx in (("kernel", preset(as_stored=True)), ("weight", preset()))
    )
    np.testing.assert_array_equal(kernel, weight)


def test_inject_hyperparams_may_not_hide_a_cycle():
    cycle = torch.CyclicLR(0.1, 0.1, 0.5, step_size_up=1)
    with pytest.raises(ValueError, match=r"also cycles momentum.*static_args"):
        optax.inject_hyperparams(torch.AdamW)(cycle).init(jnp.zeros(1))
    for tx in (
        optax.inject_hyperparams(torch.SGD, static_args="lr")(cycle),
        optax.inject_hyperparams(torch.SGD)(cycle.rate, cycle.momentum),
    ):
        history = replay.train(tx, {"w": np.float32(0)}, [{"w": np.float32(1)}] * 2)
        np.testing.assert_allclose(history[-1]["w"], -0.1 - 0.5 * (1 + 0.8), rtol=1e-6)


def test_a_function_may_not_hide_what_a_scheduler_carries():
    cycle, warmup = torch.CyclicLR(0.1, 0.1, 0.5), torch.LinearLR(0.3)
    for preset in (torch.SGD, torch.AdamW, torch.RMSprop, torch.Muon):
        with pytest.raises(ValueError, match=r"hides that cycle.*\.momentum"):
            preset(lambda k: cycle(k // 10))
    with pytest.raises(ValueError, match=r"base rate of 0\.3.*LambdaLR"):
        adabound.AdaBound(lambda k: warmup(k // 10))

    adabound.AdaBound(torch.LambdaLR(0.3, lambda k: warmup(k // 10) / 0.3))
    tx = torch.SGD(lambda k: cycle(k // 10), lambda k: cycle.momentum(k // 10))
    history = replay.train(tx, {"w": 0.0}, [{"w": 1.0}] * 2)
    np.testing.assert_allclose(history[-1]["w"], -0.1 * (1 + 1.9), rtol=1e-6)


def test_norm_of_any_order_merges_rows_and_does_not_overflow():
    grad = optx.IndexedSlices(jnp.array([[1e30], [2e30], [4e30]]), jnp.array([0, 0, 2]), (3, 1))
    tx = torch.clip_grad_norm(91 ** (1 / 3), norm_type=3)
    clipped, state = jax.jit(tx.update)(grad, tx.init(jnp.zeros((3, 1))))
    np.testing.assert_allclose(optx.metrics(state)["grad_norm"], 91 ** (1 / 3) * 1e30, rtol=1e-5)
    np.testing.assert_allclose(
        jax.jit(optx.IndexedSlices.to_dense)(clipped).ravel(), [3, 0, 4], rtol=1e-5
    )


@pytest.mark.parametrize("pct_start", [0.1, 0.3, 1.0])
def test_one_cycle_holds_where_torch_raises(pct_start):
    schedule = torch.OneCycleLR(0.1, 0.5, 10, pct_start=pct_start, anneal_strategy="linear")
    assert np.isfinite([schedule(step) for step in range(12)]).all()
    assert schedule(11) == schedule(10**6) == schedule(9) > 0
