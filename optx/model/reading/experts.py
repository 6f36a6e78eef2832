"""Find the axes that count experts, where a product treats them like inputs or outputs."""

from optx.model.reading import axes, flow
from optx.model.reading.axes import Dimension
from optx.model.reading.heads import Layers
from optx.model.reading.uses import KERNEL, Use
from optx.model.views import IN, OUT, STACK


class Experts:
    """The dimensions that a router gives out or chooses along, or that a layer is batched over."""

    def __init__(self, layers: Layers) -> None:
        self._signs, self._flow = layers.signs, layers.flow
        uses, dimensions = layers.signs.uses, layers.signs.dimensions
        self._dimensions = dimensions
        self._batched: set[Dimension] = set()
        for use in (use for found in uses.of.values() for use in found if use.kind == KERNEL):
            stacks = (place for place in use.track.places if use.labels[place] == STACK)
            self._batched |= dimensions.all_of(use.weight, stacks)
        self._routed: set[Dimension] = set()
        routers: dict[int, flow.Sources] = {}
        for source in self._flow.sources:
            if source.kind == flow.LAYER and layers.is_router(source):
                self._routed |= dimensions.all_of(source.output, source.features)
                routers[source.outputs] = routers.get(source.outputs, 0) | source.bit
        for node in uses.graph.nodes:
            if node.op == "eq" or node.op in axes.SCATTERS:  # The choice is spread out again.
                y = node.output
                if y.shape and routers.get(y.shape[-1], 0) & self._flow.upstream[y]:
                    self._routed |= dimensions.all_of(y, [len(y.shape) - 1])
        self.has_router = bool(routers)
        self._gates = {
            dimension
            for source in self._flow.sources
            if source.kind == flow.LAYER and source.bit & self._signs.gating
            if len(features := dimensions.all_of(source.output, source.features)) == 1
            for dimension in features
        }

    def among(self, use: Use, side: str) -> list[int]:
        """The axes of a kernel, on the `side` "in" or "out", that count experts."""
        places = self._places(use, side)
        experts = self._batched | self._routed if len(places) > 1 else set()
        found = [place for place in places if self._dimensions.of(use.weight, place) in experts]
        return found if len(found) < len(places) else []

    def may_be_among(self, use: Use, side: str) -> bool:
        """Whether something that is no router weighs one of several axes on that side."""
        places = self._places(use, side)
        gated = [self._dimensions.of(use.weight, place) in self._gates for place in places]
        return len(places) > 1 and any(gated) and not self.among(use, side)

    def packed(self, use: Use, side: str) -> tuple[int, bool] | None:
        """How many experts share the only axis on that side, and whether each is one block."""
        places = self._places(use, side)
        whole = self._dimensions.of(use.weight, places[0]) if len(places) == 1 else None
        for factors in self._dimensions.factors(whole) if whole else ():
            for factor in factors:
                if factor in self._routed or (factor in self._batched and self.has_router):
                    value, axis = factor
                    return value.shape[axis], factor == factors[0]
        return None

    def _places(self, use: Use, side: str) -> list[int]:
        """The long axes of the kernel on one side, unless attention shows that they are heads."""
        layer, kinds = use.source, self._flow.kinds
        if layer is None or use.node.op == "conv_general_dilated":
            return []
        is_attention = {
            IN: self._flow.latest[layer.takes[0]] & (kinds[flow.ATTENTION] | kinds[flow.OPAQUE]),
            OUT: layer.bit & self._signs.attended,
        }
        places = [place for place in sorted(use.track.places) if use.labels[place] == side]
        return [] if is_attention[side] else places
