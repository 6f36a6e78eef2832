"""Tell what each weight is from paths and shapes alone, for when the model isn't at hand.

A *layer* is a kernel with its bias, or a matrix with a name of its own. Its *label* is the words of
its name, and its *module* is what holds it. `kinds` sets aside what is no linear map, `axes` finds
the matrices in the rest, and `heads` picks the output layers from the `network` that those make.
What the evidence doesn't settle is unsure.
"""

from collections.abc import Collection, Mapping, Sequence

from optx.base import trees
from optx.model.by_names import axes, heads, kinds
from optx.model.by_names.leaves import Leaf, Model
from optx.model.by_names.network import Network
from optx.model.roles import Role


def role_of(leaf: Leaf, model: Model) -> Role:
    """The role of one layer of `leaf`, with every linear map taken to be hidden."""
    if role := kinds.named_role(leaf, model):
        return role
    if leaf.shape is None:
        return Role("hidden")
    found = axes.axes_of(leaf, model)
    if found is None:
        return Role("unsure", reason=axes.question(leaf))
    if kinds.is_depthwise(leaf, found):
        return Role("other", reason="a depthwise kernel")
    if not kinds.is_linear_map(leaf, model):
        return Role("unsure", found, reason=_is_it_a_matrix(leaf.path))
    return Role("hidden", found)


def outer_layers(
    model: Model, roles: Mapping[str, Role], given: Collection[str]
) -> dict[str, Role]:
    """New roles for the linear maps that aren't hidden. The user has settled those in `given`."""
    net = Network(model, roles)
    # A layer that takes an embedding's width to another comes after the embedding.
    firsts = (x.leaf for x in net.layers if x.inputs not in net.widths - {x.outputs})
    outer = {x.path: Role("embedding", roles[x.path].axes) for x in firsts if kinds.embeds(x)}
    certain, doubtful, tables = ([x.leaf.path for x in group] for group in heads.find(net))
    outer = {path: Role("unsure", reason=_is_it_a_matrix(path)) for path in tables} | outer
    if not any(path in given for path in doubtful):
        reason = f"which of {_listed(doubtful)} are hidden matrices and which are not"
        outer = {path: Role("unsure", reason=reason) for path in doubtful} | outer
    return outer | {path: Role("head", roles[path].axes) for path in certain}


def _is_it_a_matrix(path: str) -> str:
    return f"whether {trees.show(path)} is a matrix"


def _listed(paths: Sequence[str]) -> str:
    return ", ".join(map(trees.show, paths[:5])) + ", ..." * (len(paths) > 5)
