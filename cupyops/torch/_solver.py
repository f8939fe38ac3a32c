"""A solve as a torch function."""

from collections.abc import Callable, Sequence
from functools import reduce
from numbers import Number
from typing import Any, NoReturn

import torch
from torch import Tensor

from cupyops.proximal.expression import Constant, holds_complex, node_of
from cupyops.proximal.problem import Problem
from cupyops.proximal.solver_layer import SolverLayer
from cupyops.proximal.solvers.runner import Runner
from cupyops.runtime.aliases import Array
from cupyops.runtime.arrays import mixed_devices
from cupyops.runtime.spec import dense
from cupyops.torch import _execute


def solver_layer(
    problem: Problem, inputs: Sequence[Constant], **solve_options: Any
) -> Callable[..., Any]:
    """A problem's solution, as a differentiable function of some of its `Constant`s.

    It takes a tensor for each of `inputs`, and returns the variable, or a tuple of them in the
    order of their creation. An input with one more axis than its `Constant` is a batch, and the
    others are shared. The options are `max_iters`, `eps_rel`, `eps_abs`, `conv_check` and `x0`.
    The backward pass stores no iterates. It can be pickled.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> from cupyops.proximal import Constant, Problem, Variable, sum_squares, tv
    >>> x, b, weight = Variable(2), Constant([0.0, 0]), Constant(1.0)
    >>> problem = Problem(sum_squares(x - b) + weight * tv(x))
    >>> layer = cupyops.torch.solver_layer(problem, [b, weight])
    >>> strength = torch.tensor(2.0, requires_grad=True)
    >>> smooth = layer(torch.tensor([1.0, 5]), strength)
    >>> smooth[0].backward()
    >>> [round(each, 2) for each in (*smooth.tolist(), strength.grad.item())]
    [2.0, 4.0, 0.5]
    """
    return _Layer(problem, inputs, solve_options)


solver_layer.__module__ = "cupyops.torch"  # which a pickle names


class _Layer(SolverLayer):
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *inputs: Any) -> Any:
        tensors, real = _as_tensors(inputs)
        shapes = [tuple(each.shape) for each in tensors]
        batch = self._batch_shape(shapes, [each.is_complex() for each in tensors])
        rows = [_rows(tensor, c, real) for tensor, c in zip(tensors, self._inputs, strict=True)]
        unknowns = _Solve.apply(self, batch[0] if batch else 1, *rows)
        results = [
            torch.view_as_complex(part.clone()) if holds_complex(v) else part
            for v, part in zip(
                self._variables, self._split(unknowns if batch else unknowns[0]), strict=True
            )
        ]
        return tuple(results) if len(results) > 1 else results[0]


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: _Layer, count: int, *rows: Tensor) -> Tensor:
        first, device = rows[0], _execute.gpu_of(rows[0].device)
        types = first.dtype, first.dtype, torch.uint8
        outputs = [
            first.new_empty((count, n), dtype=t) for n, t in zip(layer.widths, types, strict=True)
        ]
        ctx.runner = None
        if count:
            stream = _execute.stream_of(first.device.index) if device else 0
            ctx.runner = layer.runner(device, stream, _type_of(first), count, rows)
            ctx.runner.forward(_arrays(rows), _arrays(outputs))
        ctx.save_for_backward(*rows, *outputs[1:])
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        wanted = [i for i, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed]
        found = iter(_Pull.apply(ctx.runner, wanted, *ctx.saved_tensors, upstream))
        return tuple(next(found) if is_needed else None for is_needed in ctx.needs_input_grad)


class _Pull(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runner: Runner | None, wanted: list[int], *saved: Tensor) -> Any:
        tensors = [each.resolve_neg().contiguous() for each in saved]
        gradients = [saved[i].new_empty((len(saved[-1]), saved[i].shape[1])) for i in wanted]
        if runner:
            runner.backward(_arrays(tensors), wanted, _arrays(gradients))
        return tuple(g.sum_to_size(saved[i].shape) for i, g in zip(wanted, gradients, strict=True))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> NoReturn:
        raise NotImplementedError("A solver_layer has no second derivative.")


def _as_tensors(inputs: Sequence[Any]) -> tuple[list[Tensor], torch.dtype]:
    """Return the inputs on one device, to which numbers move, and the real type to work in."""
    for i, each in enumerate(inputs):
        if not isinstance(each, Tensor | Number):
            raise TypeError(f"Input {i} must be a torch.Tensor, not {type(each).__name__}.")
    given = [each for each in inputs if isinstance(each, Tensor)]
    devices = [*{each.device: None for each in given if each.ndim or not each.is_cpu}]
    if len(devices) > 1:
        raise mixed_devices(("One input", "another"), devices[:2])
    real = reduce(torch.promote_types, [each.dtype for each in given], torch.float32).to_real()
    device = devices[0] if devices else "cpu"
    return [
        each.to(device)
        if isinstance(each, Tensor)
        else torch.full(
            (), each, dtype=real.to_complex() if isinstance(each, complex) else real, device=device
        )
        for each in inputs
    ], real


def _rows(tensor: Tensor, constant: Constant, real: torch.dtype) -> Tensor:
    if holds_complex(constant):
        tensor = torch.view_as_real(tensor.to(real.to_complex()).resolve_conj())
    return tensor.to(real).resolve_neg().reshape(-1, node_of(constant).size).contiguous()


def _type_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _arrays(tensors: Sequence[Tensor]) -> list[Array]:
    """Return NumPy's or CuPy's views of dense tensors."""
    if not (device := _execute.gpu_of(tensors[0].device)):
        return [each.detach().numpy() for each in tensors]
    return [device.view(t.data_ptr(), dense(tuple(t.shape), _type_of(t))) for t in tensors]
