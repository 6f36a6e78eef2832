"""Compare `read_model` with the labels in zoo.py, and fail if it is wrong without saying unsure.

    pip install jax==0.8.0 flax==0.12.0 dm-haiku "transformers<5" keras==3.15.0 keras-hub \\
        gemma==3.3.0 kauldron==1.3.0 "typeguard<4.5" chex tensorboard sentencepiece==0.2.0
    python -m benchmarks.read_models [pattern ...]

Nothing is downloaded, and no model is run.
"""

import collections
import fnmatch
import random
import sys

import jax

import optx
from benchmarks.read_models.zoo import MODELS, Model
from optx.base import trees


def read_without_names(model: Model) -> dict[str, optx.Role]:
    """The roles by path, from a trace that sees the leaves as a shuffled list."""
    paths, leaves, treedef = trees.flatten(model.params)
    order = random.Random(0).sample(range(len(paths)), len(paths))
    places = sorted(range(len(order)), key=order.__getitem__)

    def fn(shuffled, *inputs):
        return model.fn(treedef.unflatten([shuffled[i] for i in places]), *inputs)

    roles = optx.read_model(fn, [leaves[i] for i in order], *model.inputs)
    return {path: roles[str(i)] for path, i in zip(paths, places, strict=True)}


def label(role: optx.Role) -> str:
    """A role in the words of zoo.py, which leave out a table's axes."""
    words = [role.kind, *(role.axes if role.kind != "embedding" else ())]
    words += ["+".join(map(str, role.parts)), "tied" * role.tied]
    return " ".join(filter(None, [*words, f"@{role.layers}" * (role.layers is not None)]))


def expected(model: Model, path: str, shape: tuple[int, ...]) -> str:
    """The label of a leaf. With no pattern, it is a vector or a kernel with its outputs last."""
    found = (x for pattern, x in model.labels.items() if fnmatch.fnmatchcase(path, pattern))
    is_vector = sum(n > 1 for n in shape) < 2
    return next(found, "vector" if is_vector else f"hidden {'in ' * (len(shape) - 1)}out")


def main(patterns: list[str]) -> int:
    tally = collections.Counter()
    for name in (name for pattern in patterns for name in fnmatch.filter(MODELS, pattern)):
        model = MODELS[name]()
        roles, misses = read_without_names(model), []
        for (path, role), leaf in zip(roles.items(), jax.tree.leaves(model.params), strict=True):
            if label(role) != (wanted := expected(model, path, leaf.shape)):
                misses.append(
                    (role.kind, f"{path} {leaf.shape} is {wanted}, and was read as {role}")
                )
        kinds = {kind for kind, _ in misses}
        outcome = "wrong" if kinds - {"unsure"} else "unsure" if kinds else "right"
        tally[outcome] += 1
        print(f"{name}: {outcome} ({len(roles)} leaves)", flush=True)
        for _, line in misses[:5]:
            print(f"    {line}")
    print(", ".join(f"{tally[outcome]} {outcome}" for outcome in ("right", "unsure", "wrong")))
    return tally["wrong"]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["*"]))
