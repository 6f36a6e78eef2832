"""PyTorch's side of the comparisons, on JAX's kind of device. Without it, each runner is None."""

import contextlib
import functools
import inspect

import jax
import numpy as np

from benchmarks.timing import Runner, race

try:
    import torch
except ImportError:
    torch = None


def device():
    """PyTorch's name for the device that JAX runs on, or None if it can't run there too."""
    if torch is not None and jax.default_backend() == "gpu":
        return "cuda" if torch.cuda.is_available() else None
    return "cpu" if torch is not None and jax.default_backend() == "cpu" else None


def tensors(arrays):
    if device() is None:
        return None
    return [_tensor(np.array(x)).to(device()) for x in jax.tree.leaves(arrays)]


def _tensor(x):
    if x.dtype == jax.numpy.bfloat16:  # PyTorch doesn't know NumPy's.
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def _repeated(step):
    def run(calls):
        for _ in range(calls):
            step()
        if device() == "cuda":
            torch.cuda.synchronize()

    return run


def fastest(params, grads, name, clip=False, **options):
    """The quickest of the optimizer's fused, foreach and plain variants, on `tensors`."""
    if params is None or not hasattr(torch.optim, name):
        return None
    make = getattr(torch.optim, name)

    def start(variant):
        weights = [p.clone().requires_grad_() for p in params]
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad.clone() if clip else grad
        optimizer = make(weights, lr=1e-3, **options, **variant)

        def step():
            if clip:
                torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()

        return _repeated(step)

    variants = [{"fused": True}, {"foreach": True}, {"foreach": False}]
    variants = [v for v in variants if v.keys() <= inspect.signature(make).parameters.keys()]
    runners = []
    for variant in variants or [{}]:
        runner = Runner(functools.partial(start, variant))
        with contextlib.suppress(RuntimeError) if "fused" in variant else contextlib.nullcontext():
            race([runner], 2)  # Not every fused kernel exists on every device.
            runners.append(runner)
    return min(runners, key=lambda runner: runner.ms)


def sparse_adam(table, ids):
    if device() is None:
        return None
    table, ids = tensors([table, ids])

    def start():
        embedding = torch.nn.Embedding.from_pretrained(table.clone(), freeze=False, sparse=True)
        optimizer = torch.optim.SparseAdam(embedding.parameters())

        def step():
            optimizer.zero_grad()
            ((embedding(ids) - 1) ** 2).mean().backward()
            optimizer.step()

        return _repeated(step)

    return Runner(start)
