"""Records Schedule-Free AdamW. Needs `pip install torch==2.13.0 numpy schedulefree==1.4.1`."""

import copy
from importlib.metadata import version

import problem
import schedulefree
import torch

RUNS = {
    "dense": [
        "schedule_free_adamw()",
        "schedule_free_adamw(0.02, 10, weight_decay=0.3)",
        "schedule_free_adamw(0.01, 30, b1=0.6, b2=0.8, eps=1e-4, r=1.0, weight_lr_power=0.5)",
        "schedule_free_adamw(varying(0.02), 4, weight_decay=0.3)",
        "schedule_free_adamw(lambda step: 0.01 * (step > 2))",
    ]
}


def arguments(learning_rate=None, warmup_steps=0, b1=None, b2=None, **options):
    """The authors' arguments for optx's. What a recipe leaves out takes the authors' default."""
    betas = {} if b1 is None else {"betas": (b1, b2)}
    return learning_rate, {"warmup_steps": warmup_steps, **betas, **options}


def train(recipe, start, gradients):
    """Yields the weights that are trained, and under "eval/" those that are evaluated."""
    rate, options = problem.evaluate(recipe, {"schedule_free_adamw": arguments})
    params = {key: torch.tensor(value, requires_grad=True) for key, value in start.items()}
    optimizer = schedulefree.AdamWScheduleFree(params.values(), **options)
    optimizer.train()
    for step, grads in enumerate(gradients):
        for key, param in params.items():
            param.grad = torch.tensor(grads[key])
        if rate is not None:
            optimizer.param_groups[0]["lr"] = problem.at(rate, step)
        optimizer.step()
        averaged, twin = copy.deepcopy((params, optimizer))
        twin.eval()
        both = params | {f"eval/{key}": param for key, param in averaged.items()}
        yield {key: param.detach().numpy() for key, param in both.items()}


if __name__ == "__main__":
    source = f"schedulefree {version('schedulefree')} on torch {torch.__version__}"
    problem.save("schedulefree", source, {}, problem.record_runs(train, RUNS))
