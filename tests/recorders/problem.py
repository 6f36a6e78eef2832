"""The problem that every recorder runs and the tests replay. Works on Python 3.7 and later.

A recipe is one Python expression, such as ``Adam(lr=0.01)``. A recorder evaluates it with the
real framework's names and a test with optx's, so both sides run the same text.
"""

import inspect
import json
from collections import namedtuple
from pathlib import Path

import numpy as np

RECORDINGS = Path(__file__).resolve().parent.parent / "recordings"
STEPS = 24
CHECKPOINTS = (7, STEPS)

# Shape and gradient size. An epsilon inside a root shows on "small", one outside it on "tiny".
LEAVES = {
    "large": ((4,), 1.0),
    "small": ((4,), 1e-4),
    "table": ((6, 2), 0.3),
    "tiny": ((4,), 1e-8),
}
# For optimizers that look at whole matrices. A tall one and a wide one tell their axes apart.
MATRICES = {"large": ((3, 5), 1.0), "small": ((3, 3), 1e-4), "table": ((6, 2), 0.3)}
STACK = {"stack": ((2, 3, 2), 0.1)}
MISSING_LEAVES, MISSING_STEPS = ("large", "small"), (0, 1, 4, 9, 10, 11, 20)

Rows = namedtuple("Rows", "values indices shape")


def leaves(feed):
    words = feed.split("+")
    return {**(MATRICES if "matrices" in words else LEAVES), **(STACK if "stack" in words else {})}


def start(recipe, feed="dense"):
    """The initial parameters, chosen so that float32 rounding is small beside the distance moved.

    They are zero unless weights decay. A decay given in the recipe is strong and gets weights near
    1, which stay clear of the oscillation round zero that would amplify rounding. AdamW's default
    is weak, and gets weights as small as their gradients.
    """
    random, params = np.random.RandomState(0), {}
    for name, (shape, size) in leaves(feed).items():
        scale = 1.0 if "weight_decay" in recipe else size / 2 if "AdamW" in recipe else 0.0
        values = random.choice([-1, 1], shape) * random.uniform(0.5, 1, shape)
        params[name] = np.float32(scale * values)
    return params


def strong_rate(optimizer):
    """A changing rate, as text, at which `optimizer` moves weights near 1 part of the way to 0."""
    return "varying(1.0)" if optimizer == "Adadelta" else "varying(0.02)"


def gradients(feed):
    """One dict of gradients a step. `feed` is "dense", or any of these words joined by "+".

    faint: everything is a million times smaller, which shows an epsilon added to a norm.
    missing: some leaves have None at some steps, the first step included.
    sparse: "table" has Rows, with duplicates and now and then a listed row of zeros.
    matrices: every leaf is a matrix. stack: there is also a leaf of rank 3.
    listed: every other leaf has Rows too, which list all of its rows.
    """
    words = feed.split("+")
    random = np.random.RandomState(1)
    drift = {name: random.choice([-0.7, 0.7], shape) for name, (shape, _) in leaves(feed).items()}
    for step in range(STEPS):
        # The quiet stretch makes second moments fall, which is when AMSGrad differs from Adam.
        loudness = (0.1 if 10 <= step < 17 else 1.0) * (1e-6 if "faint" in words else 1.0)
        grads = {
            name: np.float32(loudness * size * (drift[name] + random.standard_normal(shape)))
            for name, (shape, size) in leaves(feed).items()
        }
        rows = random.choice(6, 3, replace=False)
        if "sparse" in words:
            values = grads["table"][:4].copy()
            if step % 3 == 2:
                values[1] = 0
            grads["table"] = Rows(values, rows[[0, 1, 2, 0]], LEAVES["table"][0])
        for name, grad in grads.items():
            if "missing" in words and name in MISSING_LEAVES and step in MISSING_STEPS:
                grads[name] = None
            elif "listed" in words and not isinstance(grad, Rows):
                grads[name] = Rows(grad, np.arange(len(grad)), grad.shape)
        yield grads


def varying(value):
    """A schedule that jumps between 0.5 and 1.5 times `value`, on integers or traced steps."""
    return lambda step: value * (0.5 + ((3 * step + 2) % 5) / 4)


def at(value, step):
    return value(step) if callable(value) else value


def evaluate(recipe, names):
    return eval(recipe, {"varying": varying, **names})


def signature(function, without=()):
    """[name, kind] for each argument, with its default as a third item where it has one."""
    return [
        [p.name, p.kind.name] + ([] if p.default is p.empty else [p.default])
        for p in inspect.signature(function).parameters.values()
        if p.name not in without and p.kind is not p.VAR_KEYWORD
    ]


def _numbers(values):
    return [float(f"{x:.9g}") for x in np.ravel(values)]


def record_runs(train, recipes):
    """Runs {feed: recipes} through `train(recipe, params, gradients)`, which yields parameters."""
    runs = []
    for feed, texts in recipes.items():
        for recipe in texts:
            steps = enumerate(train(recipe, start(recipe, feed), list(gradients(feed))), 1)
            after = {
                step: {name: _numbers(value) for name, value in params.items()}
                for step, params in steps
                if step in CHECKPOINTS
            }
            runs.append({"recipe": recipe, "feed": feed, "after": after})
    return runs


def record_curves(trace, recipes):
    """Samples {recipe: steps} through `trace(recipe, steps)`, which returns {series: values}."""
    curves = []
    for recipe, steps in recipes.items():
        series = {name: _numbers(values) for name, values in trace(recipe, list(steps)).items()}
        curves.append({"recipe": recipe, "steps": list(steps), **series})
    return curves


def record_refusals(train, recipes):
    """Confirms that the framework raises on each of {feed: recipes}."""
    refusals = []
    for feed, texts in recipes.items():
        for recipe in texts:
            try:
                list(train(recipe, start(recipe, feed), list(gradients(feed))))
            except Exception as error:
                refusals.append({"recipe": recipe, "feed": feed, "error": type(error).__name__})
            else:
                raise RuntimeError(f"{recipe} was expected to raise on {feed} gradients")
    return refusals


def save(module, source, signatures, runs, curves=(), refusals=()):
    """Writes one entry a line, so that a diff shows which recordings changed."""
    sections = {
        "signatures": [{"name": name, "arguments": value} for name, value in signatures.items()],
        "runs": runs,
        "curves": curves,
        "refusals": refusals,
    }
    parts = [f'"source":{json.dumps(source)}']
    for key, entries in sections.items():
        lines = ",".join("\n" + json.dumps(entry, separators=(",", ":")) for entry in entries)
        parts.append(f'"{key}":[{lines}]')
    (RECORDINGS / f"{module}.json").write_text("{" + ",\n".join(parts) + "}\n")
    print(f"{module}: {len(runs)} runs, {len(curves)} curves, {len(refusals)} refusals")
