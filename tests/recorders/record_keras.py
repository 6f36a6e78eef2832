"""Records Keras 3 on TensorFlow. Needs `pip install keras==3.16.0 tensorflow-cpu`."""

import keras
import problem
import tensorflow as tf

OPTIMIZERS = ["SGD", "Adam", "AdamW", "Adadelta", "Adagrad", "RMSprop"]
SCHEDULES = ["ExponentialDecay", "PiecewiseConstantDecay", "PolynomialDecay", "CosineDecay"]
SCHEDULES += ["CosineDecayRestarts"]
REAL = {
    **{name: getattr(keras.optimizers, name) for name in OPTIMIZERS},
    **{name: getattr(keras.optimizers.schedules, name) for name in SCHEDULES},
}

DECAYED = [f"{name}({problem.strong_rate(name)}, weight_decay=0.3)" for name in OPTIMIZERS]
TUNED = [
    "SGD(varying(0.05), momentum=0.9)",
    "SGD(varying(0.05), momentum=0.8, nesterov=True, weight_decay=0.3)",
    "Adam(varying(0.01), beta_1=0.8, beta_2=0.7, epsilon=1e-4, amsgrad=True)",
    "AdamW(CosineDecay(0.01, 20), beta_1=0.8, beta_2=0.7, epsilon=1e-4, amsgrad=True)",
    "Adadelta(varying(1.0), rho=0.7, epsilon=1e-9)",
    "Adagrad(varying(0.1), initial_accumulator_value=0.0, epsilon=1e-9)",
    "RMSprop(varying(0.01), rho=0.8, momentum=0.7, epsilon=1e-9, weight_decay=0.3)",
    "RMSprop(varying(0.01), centered=True)",
]
CLIPS = ["clipnorm=0.5", "clipvalue=0.2", "global_clipnorm=0.5"]
RUNS = {
    "dense": [
        *(f"{name}()" for name in OPTIMIZERS),
        *DECAYED,
        *TUNED,
        *(f"{n}(0.1, weight_decay=0.1, {CLIPS[i % 3]})" for i, n in enumerate(OPTIMIZERS)),
        "SGD(0.1, clipnorm=0.0)",
        "Adam(0.01, loss_scale_factor=128.0, clipvalue=0.004, name='scaled')",
        "Adam(varying(0.01), gradient_accumulation_steps=3, global_clipnorm=0.5, weight_decay=0.3)",
        "AdamW(0.02, weight_decay=0.3, global_clipnorm=0.5, mask=['large', 'table'])",
        "SGD(0.05, use_ema=True)",
        "Adam(0.01, use_ema=True, ema_momentum=0.8, ema_overwrite_frequency=5, weight_decay=0.3)",
    ],
    "faint": ["SGD(0.1, clipnorm=1e-6)", "SGD(0.1, global_clipnorm=1e-6)"],
    "missing": [*DECAYED, *TUNED[:3], "SGD(0.1, global_clipnorm=0.5)"],
    "sparse": [
        *DECAYED,
        *TUNED,
        *(f"SGD(0.1, {clip})" for clip in CLIPS),
        "SGD(0.05, use_ema=True, ema_momentum=0.7, ema_overwrite_frequency=5)",
    ],
}
SHORT, LONG = range(41), range(0, 100_001, 4999)
CURVES = {
    "ExponentialDecay(0.1, 7, 0.5)": SHORT,
    "ExponentialDecay(0.1, 7, 0.5, staircase=True)": SHORT,
    "ExponentialDecay(0.1, decay_steps=1000, decay_rate=0.96)": LONG,
    "PiecewiseConstantDecay([0, 10, 25], [0.1, 0.0, 0.3, 0.01])": SHORT,
    "PolynomialDecay(0.1, 30)": SHORT,
    "PolynomialDecay(0.1, 12, end_learning_rate=0.01, power=0.5, cycle=True)": SHORT,
    "CosineDecay(0.1, 30)": SHORT,
    "CosineDecay(0.1, 30, alpha=0.1, warmup_steps=5)": SHORT,
    "CosineDecay(0.0, 30, alpha=0.1, warmup_target=0.5, warmup_steps=5)": SHORT,
    "CosineDecay(0.1, 30, warmup_target=0.5)": SHORT,
    "CosineDecayRestarts(0.1, 2)": SHORT,
    "CosineDecayRestarts(0.1, 1000)": [999, 1000, 2999, 3000, 7000, 15000, 31000, 63000, 127000],
    "CosineDecayRestarts(0.1, 7, t_mul=1.0, m_mul=0.8, alpha=0.1)": SHORT,
    "CosineDecayRestarts(0.1, 5, t_mul=1.5, m_mul=0.8)": SHORT,
}
REFUSALS = {
    "dense": [
        "SGD(clipnorm=1.0, clipvalue=1.0)",
        "SGD(momentum=1.5)",
        "AdamW(weight_decay=None)",
        "Adagrad(initial_accumulator_value=-1.0)",
        "Adam(gradient_accumulation_steps=1)",
        "SGD(use_ema=True, ema_momentum=1.5)",
        "SGD(use_ema=True, ema_overwrite_frequency=2.5)",
        "SGD(CosineDecay(0.1, 0))",
        "SGD(PiecewiseConstantDecay([1, 2], [0.1, 0.2]))",
    ]
}


class Varying(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, value):
        self.schedule = problem.varying(value)

    def __call__(self, step):
        return self.schedule(int(step.numpy()))


def tensor(grad):
    if isinstance(grad, problem.Rows):
        # Given duplicate rows, Keras's clips and adaptive optimizers disagree with their own dense
        # result. optx sums duplicates first, so Keras is given each row once.
        rows, position = tf.unique(grad.indices)
        values = tf.math.unsorted_segment_sum(grad.values, position, len(rows))
        return tf.IndexedSlices(values, rows, tf.constant(grad.shape))
    return None if grad is None else tf.constant(grad)


def with_mask(make):
    """`make` with optx's `mask`, a list of the leaves to decay, as Keras would be told."""

    def optimizer(*args, mask=None, **kwargs):
        made = make(*args, **kwargs)
        if mask:
            made.exclude_from_weight_decay(var_names=[k for k in problem.LEAVES if k not in mask])
        return made

    return optimizer


def train(recipe, start, gradients):
    """The weights to evaluate after each step: with `use_ema`, their average."""
    masked = {name: with_mask(REAL[name]) for name in OPTIMIZERS}
    optimizer = problem.evaluate(recipe, dict(REAL, **masked, varying=Varying))
    params = {key: keras.Variable(value, name=key) for key, value in start.items()}
    for grads in gradients:
        optimizer.apply([tensor(grads[key]) for key in params], list(params.values()))
        copies = [keras.Variable(param.numpy()) for param in params.values()]
        optimizer.finalize_variable_values(copies)
        yield {key: copy.numpy() for key, copy in zip(params, copies, strict=True)}


def trace(recipe, steps):
    schedule = problem.evaluate(recipe, REAL)
    return {"values": [float(schedule(step)) for step in steps]}


if __name__ == "__main__":
    problem.save(
        "keras",
        f"keras {keras.__version__} on tensorflow {tf.__version__}",
        {name: problem.signature(function) for name, function in REAL.items()},
        problem.record_runs(train, RUNS),
        problem.record_curves(trace, CURVES),
        problem.record_refusals(train, REFUSALS),
    )
