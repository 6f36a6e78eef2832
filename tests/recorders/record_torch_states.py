"""Records PyTorch runs with their `state_dict()` halfway. Needs what record_torch.py needs."""

import json
from types import SimpleNamespace
from unittest import mock

import problem
import record_torch
import torch

HALFWAY = problem.STEPS // 2
RUNS = {
    "dense": [
        "SGD(lr=StepLR(0.1, 5, 0.5))",
        f"NAdam(lr={record_torch.ONE_CYCLE}, momentum_decay=0.5)",
        "NAdam(lr=0.01)",
        "RAdam(lr=0.05, betas=(0.8, 0.9))",
        "Adamax()",
        "Adadelta(lr=0.5)",
        "Adam(lr=0.01, betas=(0.8, 0.7), amsgrad=True)",
        "RMSprop(lr=varying(0.001), momentum=0.7, centered=True)",
    ],
    "missing": [
        "AdamW(lr=varying(0.02), weight_decay=0.3)",
        "Adagrad(lr=varying(0.1), lr_decay=0.2)",
    ],
    "sparse": ["SGD(lr=0.05, momentum=0.9, dampening=0.4)"],
    "sparse+listed": ["SparseAdam(lr=0.01)"],
    "stack+missing": ["Adafactor(lr=0.3, weight_decay=0.1)"],
    "matrices": ["Muon(lr=varying(0.02), weight_decay=0.3)"],
}


def lists(values):
    """Tensors as nested lists. Nine digits hold a float32 exactly."""

    def plain(x):
        if isinstance(x, list):
            return [plain(item) for item in x]
        return float(f"{x:.9g}") if isinstance(x, float) else x

    dense = {k: x.to_dense() if torch.is_tensor(x) else x for k, x in values.items()}
    return {k: plain(x.tolist() if hasattr(x, "tolist") else x) for k, x in dense.items()}


def record(recipe, feed):
    name, made = recipe.partition("(")[0], []

    def make(*args, **kwargs):
        made.append(getattr(torch.optim, name)(*args, **kwargs))
        return made[0]

    run = {"recipe": recipe, "feed": feed}
    start, gradients = problem.start(recipe, feed), list(problem.gradients(feed))
    steps = record_torch.train(recipe, start, gradients, SimpleNamespace(**{name: make}))
    for step, params in enumerate(steps, 1):
        if step == HALFWAY:
            saved = made[0].state_dict()
            run["halfway"] = lists(params)
            run["state"] = {index: lists(own) for index, own in saved["state"].items()}
            run["param_groups"] = json.loads(json.dumps(saved["param_groups"]))
    return {**run, "end": lists(params)}


if __name__ == "__main__":
    # Without Muon's cast to bfloat16, whose rounding would hide a small mistake.
    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
        runs = [record(recipe, feed) for feed, recipes in RUNS.items() for recipe in recipes]
    lines = ",".join("\n" + json.dumps(run, separators=(",", ":")) for run in runs)
    text = f'{{"source":"torch {torch.__version__}",\n"runs":[{lines}]}}\n'
    (problem.RECORDINGS / "torch_states.json").write_text(text)
