"""Find a model's output layers: by name, by a table's length, or as the layers that feed none."""

from collections.abc import Sequence
from typing import NamedTuple

from optx.model.by_names import terms
from optx.model.by_names.leaves import LONG_TABLE
from optx.model.by_names.network import Layer, Network, is_chain
from optx.model.by_names.terms import is_numbered, words

_LAST = frozenset({"out", "output", "final"})


class Heads(NamedTuple):
    """The output layers, the layers that may be such, and those that may be embeddings."""

    certain: Sequence[Layer] = ()
    doubtful: Sequence[Layer] = ()
    tables: Sequence[Layer] = ()


def find(net: Network) -> Heads:
    """The output layers among the leaves that have been taken for hidden matrices so far."""
    named = [x for x in net.layers if _is_named(x, net)]
    taken = {x.inputs for x in named}  # One may feed another, as `conv_head` does `classifier`.
    known = [x for x in named if x.outputs not in taken - {x.inputs} or not net.is_only_source(x)]
    ends = [x for x in net.loose_ends() if x not in known and _is_attached(x, net)]
    # Outside the blocks, a table's length may well be one of their widths.
    tables = [x for x in (net.free if net.blocks else ends) if _may_be_table(x, net)]
    heads = Heads(known)
    if not (known or net.has_head):
        onto_rows = [x for x in ends if x.outputs in net.rows]
        heads = Heads(onto_rows) if onto_rows else _onto_a_hidden_width(net)
    if not heads.doubtful:
        heads = _among([x for x in ends if x not in [*heads.certain, *tables]], heads.certain, net)
    return heads._replace(tables=tables)


def _among(ends: Sequence[Layer], known: Sequence[Layer], net: Network) -> Heads:
    """The `known` heads, and those of the loose `ends` that are heads too."""
    dense = [x for x in ends if not x.convolution]
    plain = [x for x in dense if _feeds_nothing(x, dense, net)]
    if known or net.has_head:
        # Only the repetition of blocks tells a narrow gate from a second head.
        may_be_gate = net.has_table and not net.blocks and any(x.outputs > 1 for x in plain)
        return Heads(known, plain) if may_be_gate else Heads([*known, *plain])
    is_last = len(dense) == 1 and (not net.has_table or net.words(dense[0]) & _LAST)
    if is_last and not _may_be_halved(dense[0], net):
        return Heads(dense)  # The outputs come from somewhere.
    if dense:
        return Heads(plain, [x for x in dense if x not in plain])
    if ends:
        return Heads(ends) if len(ends) == 1 and not ends[0].widens else Heads(doubtful=ends)
    heads = _end_of_a_loop(net)
    return heads if any(heads) else Heads(doubtful=_hidden_ends(net))


def _is_named(layer: Layer, net: Network) -> bool:
    """Whether it is called a head, or is the last layer of a module that is."""
    leaf, names, series = layer.leaf, net.names(layer), net.series(layer)
    if leaf.in_attention:
        return False
    own = leaf.label - {"layer", "conv", "proj", "linear", "dense", "fc"}
    if len(names) == 1 and layer == series[-1] and len(own) == 1 and own < _LAST:
        # An `out` may also be that of the model's only block.
        has_keys = any(x.label & (terms.INTO_HEADS | terms.FUSED) for x in net.model.beside(leaf))
        return own != {"out"} or (net.model.has_layers and not has_keys and not net.has_table)
    named = [i for i, x in enumerate(map(words, names)) if x & terms.HEAD and "pre" not in x]
    if not named:
        return False
    module = names[: named[0] + 1]
    if net.repeats(layer):
        in_block = is_numbered(module[:-1]) or (leaf.stacked and len(module) > 1)
        return not in_block and not net.feeds(layer)
    before = series[: series.index(layer) + 1]
    inside = (x for x in net.layers if net.names(x)[: len(module)] == module)
    feeds_table = names != module and layer.outputs in net.widths - net.rows
    return not feeds_table and not any(layer.fits(x) for x in inside if x not in before)


def _is_attached(end: Layer, net: Network) -> bool:
    """Whether anything shows that it belongs to the same network as the other leaves."""
    is_only_dense = [x for x in net.layers if not x.convolution] == [end] != net.layers
    if is_only_dense or end.outputs in net.rows:
        return True
    return net.is_fed(end) or (_may_be_table(end, net) and end.outputs > LONG_TABLE * end.inputs)


def _may_be_table(layer: Layer, net: Network) -> bool:
    """Whether it might be an embedding, which torch names as it does a layer with no bias."""
    leaf = layer.leaf
    if layer.inputs in net.rows and layer.inputs > LONG_TABLE * layer.outputs:
        return not net.has_source(layer)  # It takes a vocabulary.
    is_map = leaf.owner or net.model.bias(leaf) or layer.convolution or net.ends_chain(layer)
    return leaf.name == "weight" and layer.widens and not (is_map or leaf.label & terms.PROJECTION)


def _may_be_halved(end: Layer, net: Network) -> bool:
    """Whether it might give the mean and the deviation of another module's inputs."""
    return any(2 * x.inputs == end.outputs for x in net.layers if x.leaf.module != end.leaf.module)


def _feeds_nothing(end: Layer, ends: Sequence[Layer], net: Network) -> bool:
    """Whether nothing suggests that the outputs of `end` are cut up, joined or attended to."""
    twins = [x for x in ends if x[1:] == end[1:] and x.leaf.module == end.leaf.module]
    unfed = {x.inputs for x in net.layers if not x.convolution and not net.is_fed(x)}
    takes_data = not net.has_table and not any(x.convolution for x in net.layers)
    doubts = (
        len(twins) > 1,  # Keys and values, or a mean and a deviation.
        end.widens and (net.has_table or end.outputs % end.inputs == 0),  # Fused parts.
        len(unfed) > takes_data and max(unfed) > end.outputs,  # A concatenation.
        net.has_table and is_numbered(net.names(end)[:-1]) and not net.ends_chain(end),
        _may_be_halved(end, net),
    )
    return end.outputs == 1 or not any(doubts)


def _onto_a_hidden_width(net: Network) -> Heads:
    """The head among layers that are shaped like a table whose length is also a hidden width."""
    for table in net.tables:
        shaped = [x for x in net.free if (x.outputs, x.inputs) == table and not x.convolution]
        if not shaped:
            continue
        depth = min(len(net.names(x)) for x in shaped)
        *_, last = shaped = [x for x in shaped if len(net.names(x)) == depth]
        series = net.series(last)
        beside = (x for x in net.layers if x != last and x.leaf.module == last.leaf.module)
        takers = [x for x in beside if last.fits(x)]
        comes_last = len(series) > 1 and last == series[-1]
        if last.inputs == last.outputs:  # It fits most layers' inputs, which proves nothing.
            if not takers or comes_last or last.leaf.label == {"out"}:
                return Heads([last])
            if len(series) == 1:
                return Heads(doubtful=shaped)
        elif len(shaped) > len(takers):  # Otherwise each feeds a layer, and the head is tied.
            return Heads([last]) if len(shaped) == 1 or comes_last else Heads(doubtful=shaped)
    return Heads()


def _end_of_a_loop(net: Network) -> Heads:
    """The head where every layer fits another, and there is no table for a head to be tied to."""
    layers = net.layers
    if net.has_table or net.unseen or any(x.leaf.stacked for x in layers):
        return Heads()
    # Of nested calls, linen numbers the outermost first.
    orders = [order for order in (layers, layers[::-1]) if is_chain(order)]
    if orders:
        last = orders[0][-1]
        is_anonymous = not last.leaf.label and len(layers) < max(3, len(net.model.arrays))
        if not net.may_have_bias(last) and (last.inputs == last.outputs or is_anonymous):
            return Heads()  # Just some arrays.
        return Heads(doubtful=layers) if len(orders) > 1 and last.widens else Heads([last])
    ends = [x for first, *_, x in net.chains if x.outputs not in (x.inputs, first.inputs)]
    ends = [x for x in ends if x in net.free]
    decoders = [x for x in ends if "decoder" in words(x.leaf.path)]
    decoders = decoders or [x for x in net.free if x.leaf.label - {"w"} in ({"decoder"}, {"dec"})]
    return Heads(decoders) if len(decoders) == 1 else Heads(doubtful=ends)


def _hidden_ends(net: Network) -> list[Layer]:
    """In a model that shows no head, the layers that may be its ends all the same."""
    if around := next(filter(None, map(net.around_the_data, net.free)), None):
        return around
    named = (x for x in net.free if net.blocks and x.leaf.label & _LAST)
    # The last block may narrow to the result.
    narrow = (x for x in net.blocks if all(y.outputs > x.outputs for y in net.series(x)[:-1]))
    ends = [x for x in narrow if not (x.leaf.stacked or net.is_inner(x) or net.feeds(x))]
    return ends + [x for x in named if x.outputs not in net.widths - {x.inputs}]
