"""For each local operator, which elements of its operands one of its own depends on."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from cupyops.compiler.emit.sizes import Shape
from cupyops.ops.projection.geometry import geometry_of
from cupyops.ops.projection.scan import Scan, text_of
from cupyops.proximal.calls import parsed
from cupyops.proximal.expression import Coefficient, LinOp, origin_of
from cupyops.proximal.numpy_like import expanded_index
from cupyops.proximal.shapes import chosen_axes

# An expression, or a coefficient that is a plain array.
Item = LinOp | Coefficient


class Link(NamedTuple):
    """Ties an axis of an operator's result to one of an operand.

    Element i on the result's `axis` reads those from `step * i + low` to `step * i + high` on the
    operand's `source`. An axis that has no link cannot be cut.
    """

    operand: Item
    source: int
    axis: int
    low: int = 0
    high: int = 0
    step: int = 1
    wraps: bool = False
    margin: int = 0  # further elements that it loses or makes up at the end of the axis


def item_of(argument: Item) -> Item:
    return (argument.expression or argument) if isinstance(argument, Coefficient) else argument


def arguments_of(item: Item) -> list[Item]:
    """Return the expressions and coefficients in the call that made it."""
    call = origin_of(item).call if isinstance(item, LinOp) else ()
    flat = [each for part in call for each in (part if isinstance(part, list) else [part])]
    return [each for each in flat if isinstance(each, Item)]


def name_of(item: Item) -> str:
    """Return the name of the call that made an item, or "" for a variable or an array."""
    return origin_of(item).call[0] if isinstance(item, LinOp) and origin_of(item).call else ""


def links_of(item: Item) -> list[Link]:
    if name_of(item) not in RULES:
        return []
    assert isinstance(item, LinOp)
    name, arguments, keywords = parsed(origin_of(item).call)
    operands = [item_of(each) if isinstance(each, Item) else each for each in arguments]
    return [*RULES[name](item, *operands, **keywords)]


def broadcast(operand: Item, shape: Shape, inner: int = 0) -> Iterator[Link]:
    """Yield the links of an operand that broadcasts to a shape, but for its `inner` last axes."""
    own = operand.shape[: len(operand.shape) - inner]
    for source, n in enumerate(own):
        if n > 1:
            yield Link(operand, source, source + len(shape) - len(own))


def _kept(x: Item, but: Iterable[int] = ()) -> Iterator[Link]:
    return (Link(x, axis, axis) for axis in range(len(x.shape)) if axis not in but)


def _elementwise(result: LinOp, *_: Any) -> Iterator[Link]:
    for operand in map(item_of, arguments_of(result)):
        yield from broadcast(operand, result.shape)


def _conv(
    result: LinOp,
    kernel: Item,
    x: LinOp,
    dims: int | None = None,
    axes: Shape | None = None,
    mode: str = "wrap",
) -> Iterator[Link]:
    convolved = chosen_axes(dims, axes, x.shape)
    taps = dict(zip(convolved, kernel.shape, strict=False))
    for axis in range(len(x.shape)):
        k = taps.get(axis, 1)
        low, high = (0, k - 1) if mode == "valid" else (-(k // 2), k // 2)
        yield Link(x, axis, axis, low, high, wraps=mode == "wrap" and k > 1)
    yield from (Link(kernel, a, a) for a, n in enumerate(kernel.shape) if a >= len(taps) and n > 1)


def _grad(
    result: LinOp,
    x: LinOp,
    dims: int | None = None,
    axes: Shape | None = None,
    periodic: bool = False,
) -> Iterator[Link]:
    chosen = chosen_axes(dims, axes, x.shape)
    yield from _kept(x, chosen)
    yield from (Link(x, axis, axis, 0, 1, wraps=periodic) for axis in chosen)


def _pad(result: LinOp, x: LinOp, widths: Iterable[Shape], mode: str) -> Iterator[Link]:
    for axis, (before, after) in enumerate(widths):
        low, high = -before, -before
        if mode not in ("constant", "wrap"):  # A margin repeats what lies as far inside.
            low, high = -before - 2 * after, before
        wraps = mode == "wrap" and before + after > 0
        yield Link(x, axis, axis, low, high, wraps=wraps, margin=before + after)


def _indexed(result: LinOp, x: LinOp, key: tuple[Any, ...]) -> Iterator[Link]:
    source = axis = 0
    for part in expanded_index(key, x.shape):
        if isinstance(part, slice) and (run := range(x.shape[source])[part]).step > 0:
            lost = x.shape[source] - 1 - run[-1]
            yield Link(x, source, axis, run.start, run.start, run.step, margin=lost)
        if part is not None:
            source += 1
        if not isinstance(part, int):
            axis += 1


def _sum_along(result: LinOp, x: LinOp, axes: Shape, keeps: bool) -> Iterator[Link]:
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    return (Link(x, source, source if keeps else i) for i, source in enumerate(others))


def _matrices_times(result: LinOp, matrices: Item, x: LinOp) -> Iterator[Link]:
    yield from _kept(x, [len(x.shape) - 1])
    yield from broadcast(matrices, x.shape[:-1], 2)


def _resize(
    result: LinOp, x: LinOp, size: Shape, mode: str, axes: Shape | None = None
) -> Iterator[Link]:
    return _kept(x, axes or range(len(size)))


def _project(result: LinOp, x: LinOp, scan: Scan) -> Iterator[Link]:
    batch = len(x.shape) - len(geometry_of(text_of(scan)).shape)
    return _kept(x, range(batch, len(x.shape)))


_ELEMENTWISE = "sum subtract negate mul_elemwise divide real imag conj linear_part broadcast_to"

# Each takes the result, and then the arguments of the call that made it.
RULES: dict[str, Callable[..., Iterable[Link]]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    "conv": _conv,
    "conv_nofft": lambda result, kernel, x: _conv(result, kernel, x, mode="nearest"),
    "grad": _grad,
    "pad": _pad,
    "indexed": _indexed,
    "subsample": lambda _, x, steps: (Link(x, a, a, step=n) for a, n in enumerate(steps)),
    "transpose": lambda _, x, order: (Link(x, source, a) for a, source in enumerate(order)),
    "sum_along": _sum_along,
    "pxwise_matrixmult": _matrices_times,
    "mul_color": lambda _, x, mode: _kept(x, [len(x.shape) - 1]),
    "resize": _resize,
    "project": _project,
}
