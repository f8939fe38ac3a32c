"""A linear graph as a torch function."""

from collections.abc import Callable
from functools import reduce
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from cupyops.proximal.expression import LinOp
from cupyops.proximal.layer import Layer
from cupyops.torch._execute import on_arrays
from cupyops.torch._versions import IS_RECENT, eager_if_old
from cupyops.torch._vmap import through_old_vmap

# A registered operator takes no objects, so it finds its layer by a number.
_LAYERS: WeakValueDictionary[int, Layer] = WeakValueDictionary()
_KEYS = count()


def linear_operator(expr: LinOp) -> Callable[..., Tensor]:
    """The linear part of a `cupyops.proximal` expression, as a differentiable function.

    It takes a tensor for each variable, in the order of their creation, each with or each without
    a leading batch axis. Its backward pass is the generated adjoint. Constants drop out.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> from cupyops.proximal import Variable, grad
    >>> x = torch.ones(3, requires_grad=True)
    >>> cupyops.torch.linear_operator(grad(Variable(3)))(x).sum().backward()
    >>> x.grad
    tensor([-1.,  0.,  1.])
    """
    key = next(_KEYS)
    layer = _LAYERS[key] = Layer(expr)

    @eager_if_old
    def linear(*variables: Tensor) -> Tensor:
        for variable in variables:
            if not isinstance(variable, Tensor) or variable.is_complex():
                kind = variable.dtype if isinstance(variable, Tensor) else type(variable).__name__
                raise TypeError(f"Each variable must be a real torch.Tensor, not {kind}.")
        batch = layer.batch_shape([variable.shape for variable in variables])
        rows = batch[0] if batch else 1
        flat = [v.reshape(rows, n) for v, n in zip(variables, layer.sizes, strict=True)]
        given = reduce(torch.promote_types, [variable.dtype for variable in variables])
        working = torch.promote_types(given, torch.float32)
        vectors = (torch.cat(flat, 1) if len(flat) > 1 else flat[0]).to(working)
        apply = _rows if torch.compiler.is_compiling() else _Rows.apply
        result: Tensor = apply(vectors, key, False).reshape((*batch, *layer.shape))
        return result.to(given) if given.is_floating_point else result

    return linear


def _real(vectors: Tensor, key: int, transposed: bool) -> Tensor:
    results = _fake(vectors, key, transposed)
    if results.numel():
        with on_arrays(vectors, results) as arrays:
            _LAYERS[key].fill(transposed, *arrays)
    return results


def _fake(vectors: Tensor, key: int, transposed: bool) -> Tensor:
    return vectors.new_empty((vectors.shape[0], _LAYERS[key].size(transposed)))


def _batched(
    info: Any, axes: Any, vectors: Tensor, key: int, transposed: bool
) -> tuple[Tensor, int]:
    stack = vectors.movedim(axes[0], 0)
    return _rows(stack.flatten(0, 1), key, transposed).unflatten(0, stack.shape[:2]), 0


class _Rows(torch.autograd.Function):
    """For eager calls, since `torch.func` cannot differentiate the registered operator itself."""

    generate_vmap_rule = True

    @staticmethod
    def forward(vectors: Tensor, key: int, transposed: bool) -> Tensor:
        return _rows(vectors, key, transposed)  # type: ignore[no-any-return]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, ctx.key, ctx.transposed = inputs
        ctx.layer = _LAYERS[ctx.key]  # which must outlive the function that the user holds

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None, None]:
        return _applied(upstream[0], ctx.key, not ctx.transposed), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _applied(tangents[0], ctx.key, ctx.transposed)


def _applied(vectors: Tensor, key: int, transposed: bool) -> Any:
    return through_old_vmap(lambda each: [_Rows.apply(each, key, transposed)], vectors)[0]


# A first call uploads the graph's arrays, which must not land in a compiled CUDA graph's memory.
_NAME = "cupyops::linear_operator"
_SCHEMA = "(Tensor vectors, int key, bool transposed) -> Tensor"
torch.library.define(_NAME, _SCHEMA, tags=[torch.Tag.cudagraph_unsafe] if IS_RECENT else [])
torch.library.impl(_NAME, "default", _real)
torch.library.register_fake(_NAME, _fake)
if IS_RECENT:
    torch.library.register_vmap(_NAME, _batched)
torch.library.register_autograd(_NAME, _Rows.backward, setup_context=_Rows.setup_context)
_rows = torch.ops.cupyops.linear_operator.default
