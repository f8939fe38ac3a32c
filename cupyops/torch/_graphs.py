"""A linear graph as a torch function."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from cupyops.compiler.operator import GRAPH
from cupyops.proximal.expression import LinOp
from cupyops.proximal.layer import Layer
from cupyops.torch._autograd import Binding

_graph = Binding[Tensor](GRAPH)


def linear_operator(expr: LinOp) -> Callable[..., Tensor]:
    """The linear part of a `cupyops.proximal` expression, as a differentiable function.

    It takes a tensor for each variable, in the order of their creation, each with or each without
    a leading batch axis. Its backward pass is the generated adjoint. Constants that are added
    drop out. It can be pickled.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> from cupyops.proximal import Variable, grad
    >>> x = torch.ones(3, requires_grad=True)
    >>> cupyops.torch.linear_operator(grad(Variable(3)))(x).sum().backward()
    >>> x.grad
    tensor([-1.,  0.,  1.])
    """
    return _Layer(expr)


linear_operator.__module__ = "cupyops.torch"  # which a pickle names


class _Layer(Layer):
    def __call__(self, *variables: Tensor) -> Tensor:
        for variable in variables:
            if not isinstance(variable, Tensor):
                kind = type(variable).__name__
                raise TypeError(f"Each variable must be a torch.Tensor, not {kind}.")
        batch = self._batch_shape([variable.shape for variable in variables])
        self._check_complex([variable.is_complex() for variable in variables])
        rows = batch[0] if batch else 1
        flat = [v.reshape(rows, n) for v, n in zip(variables, self._sizes, strict=True)]
        given = reduce(torch.promote_types, [variable.dtype for variable in variables])
        least = torch.complex64 if any(self._complex) else torch.float32
        vectors = (torch.cat(flat, 1) if len(flat) > 1 else flat[0]).to(
            torch.promote_types(given, least)
        )
        if vectors.is_complex():
            vectors = torch.view_as_real(vectors.resolve_conj()).flatten(1)
        result = _graph((vectors,), self._pair.options)
        if self._gives_complex:
            return torch.view_as_complex(result.reshape((*batch, *self._shape, 2)))
        result = result.reshape((*batch, *self._shape))
        return result.to(given) if given.is_floating_point else result
