"""Chooses the nodes that are written to memory. All others are recomputed by their consumers."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from cupyops.compiler.emit.ir import in_order
from cupyops.compiler.emit.sizes import LONGEST_FIXED, VECTOR
from cupyops.compiler.graph.indexing import Slice, Stack
from cupyops.compiler.graph.node import Leaf, Node
from cupyops.compiler.graph.sums import Parts, Reduce
from cupyops.compiler.graph.whole import Whole
from cupyops.runtime.symbols import least

# Costs, in arithmetic instructions: a load from the cache, and a round trip through memory.
_LOAD = 3
_STORE = 80

# Bounds on what is inlined into one element, in loads. They keep the code linear in the graph.
MOST_CODE = 512
_MOST_REPEATED_CODE = 100  # for an input that its consumer reads more than once
_MOST_SUMMED_CODE = 24  # for a stencil in a sum, where neighbours share no loads
_TRIVIAL_CODE = 3  # which is never worth storing

_MANY_RESULTS = 4  # of whole steps, which are worth joining in one array that sums then read
_LARGE = 2**22  # elements, from which a trip through memory takes longer than a further launch

_MOST_DEPTH = 24
_ELEMENTWISE_DEPTH = 0.25
_RESHAPE_DEPTH = 6  # since each one multiplies the length of the indices below it


class Cost(NamedTuple):
    """The work and the code for one element."""

    work: float = _LOAD
    code: int = 1


class Fusion:
    """The choice of the nodes to compute into memory, which `stored` has in order."""

    def __init__(self, roots: Sequence[Node], is_batched: bool) -> None:
        self._is_batched = is_batched
        order = in_order(roots)
        self._stored = {*roots, *[node for node in order if isinstance(node, Whole | Parts)]}
        # A node's cost is that of the nodes that it reads at its own pixel, each counted once.
        self._own: dict[Node, Cost] = {}
        self._at_pixel: dict[Node, set[Node]] = {}
        self._depths: dict[Node, float] = {}
        repeats = _repeats(order)
        uses = Counter(source for node in order for source in node.inputs)
        for node in order:
            self._store_inputs(node)
            self._measure(node)
            work, code = self.cost_inlined(node)
            if node.inputs and (
                (repeats[node] * max(work - _LOAD, 0) > _STORE)
                or self._depths[node] >= _MOST_DEPTH
                or (uses[node] > 1 and (code > MOST_CODE or isinstance(node, Stack)))
                or (isinstance(node, Reduce) and node.calls > LONGEST_FIXED)
            ):
                self._stored.add(node)
        self.stored = [node for node in order if node in self._stored]

    def cost_inlined(self, node: Node) -> Cost:
        parts = [self._own[node], *[self._cost_of(n) for n in self._at_pixel[node] - {node}]]
        return Cost(sum(part.work for part in parts), sum(part.code for part in parts))

    def viewed(self, node: Node) -> tuple[Node, int]:
        """Return the node in whose memory a whole step can read this one, and the offset there."""
        if isinstance(node, Slice) and node not in self._stored:
            (base,) = node.inputs
            is_part = node.size != base.size
            if _is_readable(base, self._is_batched) and not (
                is_part and (self._is_batched or node.start % VECTOR)
            ):
                return base, node.start
        return node, 0

    def _cost_of(self, node: Node) -> Cost:
        return Cost() if node in self._stored and node.shape else self._own[node]

    def _cost(self, node: Node) -> Cost:
        return Cost() if node in self._stored else self.cost_inlined(node)

    def _measure(self, node: Node) -> None:
        sources = node.inputs if node.is_elementwise or isinstance(node, Stack) else node.inputs[:1]
        inlined = [source for source in sources if source not in self._stored]
        depth = max((self._depths[source] for source in inlined), default=0)
        self._at_pixel[node] = {node}
        if not node.inputs:
            self._own[node] = Cost() if isinstance(node, Leaf) and node.shape else Cost(0, 0)
        elif node.is_elementwise:
            self._own[node] = Cost(node.work if node.shape else 0, 0)
            self._at_pixel[node].update(sources, *[self._at_pixel[source] for source in inlined])
            depth += _ELEMENTWISE_DEPTH
        else:
            costs = {source: self._cost(source) for source in sources}
            work = node.work + sum(node.reads(source) * c.work for source, c in costs.items())
            code = node.calls * sum(costs[source].code for source in sources)
            self._own[node] = Cost(work, code) if node.shape else Cost(0, code)
            depth += _RESHAPE_DEPTH if depth and isinstance(node, Slice | Stack) else 1
        self._depths[node] = depth

    def _store_inputs(self, node: Node) -> None:
        """Store the inputs that a node cannot inline, or that would make its code too long."""
        if isinstance(node, Whole):
            base, _ = self.viewed(node.inputs[0])
            self._stored |= set() if isinstance(base, Leaf) else {base}
        elif isinstance(node, Parts):
            reached = set().union(
                *[self._at_pixel[n] for n in node.inputs if n not in self._stored]
            )
            self._stored |= {n for n in reached if self._own[n].code > _MOST_SUMMED_CODE}
            self._stored |= {n for n in reached if self._is_first_to_join_many(n)}
        elif not isinstance(node, Stack):  # whose inputs lie side by side, each with its own code
            most = MOST_CODE if node.is_elementwise or node.calls == 1 else _MOST_REPEATED_CODE
            for source in sorted(node.inputs, key=lambda source: -self._cost(source).code):
                self._measure(node)
                if self.cost_inlined(node).code > most and self._cost(source).code > _TRIVIAL_CODE:
                    self._stored.add(source)

    def _is_first_to_join_many(self, node: Node) -> bool:
        """Return whether it joins many large results of whole steps, as none of its inputs does.

        Sums wait for all that they read. Storing such a node lets those results go before that.
        """

        def joins_many(last: Node) -> bool:
            return sum(isinstance(n, Whole) for n in self._at_pixel[last]) >= _MANY_RESULTS

        if not (node.is_elementwise and joins_many(node)) or any(map(joins_many, node.inputs)):
            return False
        return bool(node.size >= _LARGE)


def _is_readable(node: Node, is_batched: bool) -> bool:
    """Return whether a node is, or can be stored as, an array that a whole step can read."""
    return not (node.dtype or (is_batched and node.is_shared))


def _repeats(order: list[Node]) -> dict[Node, float]:
    """Return how often each element of a node is computed again, if no consumer's is.

    Elementwise paths from a node to one `end` meet at the same index, so they count once.
    """
    reads: dict[Node, dict[Node, float]] = defaultdict(dict)
    repeats: dict[Node, float] = {}
    for node in reversed(order):
        demand = sum(reads[node].values()) if reads[node] else 1
        repeats[node] = demand - 1
        computed = 1 if isinstance(node, Whole) else least(demand, 1)
        (end, *others) = reads[node] or [node]
        for source in node.inputs:
            if node.is_elementwise:
                reads[source][end if end.is_elementwise and not others else node] = computed
            else:
                share = computed * node.reads(source) * node.size / source.size
                reads[source][node] = reads[source].get(node, 0) + share
    return repeats
