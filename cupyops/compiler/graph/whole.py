"""Nodes that cannot be fused. Each brings steps of its own to a pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import inf

import numpy as np

from cupyops.compiler.emit.ir import in_order
from cupyops.compiler.graph.node import Leaf, Node, Operand
from cupyops.compiler.graph.pairs import unpaired
from cupyops.runtime import arrays as interchange
from cupyops.runtime import steps
from cupyops.runtime.aliases import AnyOptions, Array
from cupyops.runtime.gpu import Gpu, namespace
from cupyops.runtime.operator import Operator, Pass
from cupyops.runtime.spec import dense


@dataclass(eq=False, repr=False)
class Whole(Node):
    """A node that maps its whole first input to a new array. Any further inputs are leaves."""

    title = ""  # what `Problem.explain` calls it
    may_overwrite = False  # whether its result may take the place of its input

    def describe(self, dtype: str, batch: int) -> Pass:
        """Return its pass, on dense inputs. A `batch` other than 0 is a first axis's length."""
        raise NotImplementedError


@dataclass(eq=False, repr=False)
class Applied(Whole):
    """The result of an `Operator`. For a linear one, `bound` works out its gain on a device."""

    operator: Operator
    options: AnyOptions
    bound: Callable[[Gpu | None], float] = field(default=lambda device: inf)
    _on_cpu: "_Passes" = field(default_factory=lambda: _Passes(), init=False)

    name = "applied"

    @property
    def title(self) -> str:  # type: ignore[override]
        return f"a {self.operator.name}"

    def describe(self, dtype: str, batch: int) -> Pass:
        x, *tables = self.inputs
        image = (
            dense((batch, *x.shape), dtype)._replace(stacked=1) if batch else dense(x.shape, dtype)
        )
        specs = [image, *[dense(each.shape, each.dtype or dtype) for each in tables]]
        return self.operator.forward(specs, self.options, ())

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        if dtype not in self._on_cpu:
            self._on_cpu[dtype] = self.describe(dtype, 0)
        return np.asarray(self._on_cpu[dtype].cpu(*inputs)[0], dtype)

    def pulled(self, u: Node, position: int) -> Operand:
        assert self.operator.transpose
        x, *tables = self.inputs
        options = self.operator.transpose(x.shape, self.options)
        return replace(self, inputs=(u, *tables), shape=x.shape, options=options)

    def gain(self, device: Gpu | None) -> float:
        return self.bound(device)


class _Passes(dict[str, Pass]):
    """An operator's pass for each type. A node's fields must be hashable."""

    __hash__ = object.__hash__  # type: ignore[assignment]


@dataclass(eq=False, repr=False)
class Host(Whole):
    """A Python function of a NumPy or CuPy array, which it must neither change nor keep."""

    function: Callable[..., Array]

    name = "returned"
    title = "a function of your own"

    def call(self, array: Array) -> Array:
        return self.function(array)

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return np.asarray(self.call(np.asarray(inputs[0])), dtype)

    def describe(self, dtype: str, batch: int) -> Pass:
        source, result = (dense((batch or 1, *n.shape), dtype) for n in (self.inputs[0], self))
        step = steps.Host(self._on_rows, (source, result), (0, 1))
        return Pass((result,), tuple, tuple, lambda limits: [step])

    def _on_rows(self, rows: Array) -> Array:
        results = [self.call(rows[i, ...]) for i in range(len(rows))]
        return np.stack(results) if len(results) > 1 else results[0]


@dataclass(eq=False, repr=False)
class Callback(Host):
    """A user's linear operator. Its functions are called as `f(input, output)`."""

    adjoint: Callable[..., Array]
    norm_bound: float | None
    is_complex: bool

    title = "an operator of your own"

    def call(self, array: Array) -> Array:
        output = namespace(interchange.device_of(array)).zeros(self.shape, array.dtype)
        source, target = (unpaired(a) if self.is_complex else a for a in (array.copy(), output))
        returned = self.function(source, target)
        is_apart = returned is not None and returned is not target
        if is_apart and not output.any() and np.any(returned):
            raise TypeError(
                "A LinOpFactory callback returned its result and left its second argument empty. "
                "Write the result there, as in output[...] = result."
            )
        return output

    def pulled(self, u: Node, position: int) -> Operand:
        swapped = {"function": self.adjoint, "adjoint": self.function}
        return replace(self, inputs=(u,), shape=self.inputs[0].shape, **swapped)  # type: ignore[arg-type]

    def gain(self, device: Gpu | None) -> float:
        return inf if self.norm_bound is None else self.norm_bound


@dataclass(eq=False, repr=False)
class Loop(Whole):
    """`body`, applied to its own result, which is its leaf `state`, at least once.

    The inputs are the first state, the `Argument` that counts turns, and the body's other leaves.
    """

    body: Node
    state: Node
    on_cpu: "Definition"

    name = "repeated"
    title = "a loop"

    @staticmethod
    def of(first: Node, count: Node, body: Node, state: Node) -> "Loop":
        others = [n for n in in_order([body]) if isinstance(n, Leaf) and n is not state]
        on_cpu = Definition([body], [state, *others])
        return Loop((first, count, *others), state.shape, body, state, on_cpu)

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        state, count, *others = inputs
        for _ in range(int(count)):
            (state,) = self.on_cpu(dtype, [state, *others])
        return state


class Definition:
    """Computes a graph with NumPy. Each array is let go after its last use."""

    def __init__(self, roots: Sequence[Node], leaves: Sequence[Node]) -> None:
        self._roots, self._leaves = roots, leaves
        given, kept = set(leaves), set(roots)
        order = [node for node in in_order(roots) if node not in given]
        last_uses = {source: node for node in order for source in node.inputs if source not in kept}
        self._steps = [(n, {s for s in n.inputs if last_uses.get(s) is n}) for n in order]

    def __call__(self, dtype: str, arrays: Sequence[Array]) -> list[Array]:
        """Return the roots' values, which may be views, from an array for each leaf."""
        values = dict(zip(self._leaves, arrays, strict=True))
        with np.errstate(all="ignore"):  # A choice computes both of its branches.
            for node, spent in self._steps:
                values[node] = node.cpu(dtype, *[values[source] for source in node.inputs])
                for source in spent:
                    del values[source]
        return [values[root] for root in self._roots]
