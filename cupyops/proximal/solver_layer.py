"""A solve as the adapters' `solver_layer` needs it: on rows of new data, forward and backward."""

import copy
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.known import versions_of
from cupyops.proximal.expression import Constant, holds_complex, node_of
from cupyops.proximal.problem import Problem, driver_of
from cupyops.proximal.solvers import options
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.pack import Pack
from cupyops.proximal.solvers.primal_dual import PockChambolle
from cupyops.proximal.solvers.pullback import check_differentiable
from cupyops.proximal.solvers.runner import Runner
from cupyops.proximal.solvers.starts import first_values
from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import Gpu

_OPTIONS = ("solver", "max_iters", "conv_check", "eps_abs", "eps_rel", "x0")
_MOST_RUNNERS = 4  # each of which holds the memory of a solve


class SolverLayer:
    """The part of `solver_layer` that the adapters share.

    An adapter's subclass makes rows of real numbers: one for each item, or one that all share.

    Its forward pass writes three arrays of `widths`: the unknowns, the state, and the steps' bytes.
    The last two are all that its backward pass needs besides the inputs.
    """

    def __init__(
        self, problem: Problem, inputs: Sequence[Constant], given: Mapping[str, Any]
    ) -> None:
        driver = driver_of(problem)
        if unknown := [name for name in given if name not in _OPTIONS]:
            raise TypeError(
                f"solver_layer has no option {unknown[0]}. It takes {', '.join(_OPTIONS)}, chooses "
                "its own steps, and runs on its inputs' device and in their type."
            )
        if options.method_named(given.get("solver", "pc")) is not PockChambolle:
            raise ValueError(
                f'solver={given["solver"]!r}, but a layer solves by "pc", whose iteration it '
                "differentiates. Leave solver out."
            )
        model = driver.current_model()
        check_differentiable(model)
        self._problem, self._given = problem, dict(given)
        self._inputs = model.constants("inputs", inputs)
        self._stopping = options.stopping_among(PockChambolle, given)
        options.count("max_iters", self._stopping.max_iters, 1)
        first_values(model, given.get("x0"))  # which checks it
        self._others = [s for s in model.sources if s not in [node_of(c) for c in self._inputs]]
        self._versions = versions_of(self._others)
        self._runners: dict[tuple[Any, ...], Runner] = {}
        self._lock = threading.Lock()

        self._variables = model.visible
        self._unknowns = Pack("x", model.shapes)
        split = [t for t in model.terms if t.variables and not (t.form.f.quadratic and t.direct)]
        held = [max(t.size, sum(node_of(v).size for v in t.variables)) for t in split]
        steps = 2 + 3 * len(model.variables) + 4 * len(split)  # at least as many as any method's
        self.widths = self._unknowns.size, self._unknowns.size + sum(held), 8 * steps

    def __reduce__(self) -> tuple[Any, ...]:
        adapter = sys.modules[type(self).__module__.rpartition(".")[0]]
        return partial(adapter.solver_layer, **self._given), (self._problem, self._inputs)

    def __repr__(self) -> str:
        return f"<solver_layer from {self._inputs} to {self._variables}>"

    def runner(
        self, device: Gpu | None, stream: int, dtype: str, rows: int, arrays: Sequence[Array]
    ) -> Runner:
        """Return the runner for a batch of so many rows. Streams do not share their memory."""
        key = device, stream, dtype, rows, tuple(len(array) > 1 for array in arrays)
        with self._lock:
            if (versions := versions_of(self._others)) != self._versions:
                self._runners, self._versions = {}, versions
            runner = self._runners.pop(key, None)
            if len(self._runners) >= _MOST_RUNNERS:
                del self._runners[next(iter(self._runners))]
            self._runners[key] = runner = runner or self._new_runner(*key)
            return runner

    def _new_runner(
        self, device: Gpu | None, stream: int, dtype: str, rows: int, are_mapped: Sequence[bool]
    ) -> Runner:
        with device.on_stream(stream) if device else nullcontext():
            problem, inputs = copy.deepcopy((self._problem, self._inputs))
            model = driver_of(problem).model
            first = first_values(model, self._given.get("x0"))
        sources = dict(zip([node_of(constant) for constant in inputs], are_mapped, strict=True))
        machine = Machine(device, dtype, rows if rows > 1 else 0)
        return Runner(model.functions, sources, first, self._stopping, machine, stream)

    def _batch_shape(self, shapes: Sequence[Shape], are_complex: Sequence[bool]) -> Shape:
        """Return the batch axis of the inputs that have one: one length, or none."""
        if len(shapes) != len(self._inputs):
            raise TypeError(
                f"The layer takes an array for each of its {len(self._inputs)} inputs, but got "
                f"{len(shapes)}."
            )
        for i, (shape, constant) in enumerate(zip(shapes, self._inputs, strict=True)):
            if constant.shape not in (shape, shape[1:]):
                raise ValueError(
                    f"Input {i} has shape {shape}, but {constant!r} has shape {constant.shape}. It "
                    "may also have a batch axis first."
                )
            if are_complex[i] and not holds_complex(constant):
                raise TypeError(f"Input {i} is complex, but {constant!r} holds real numbers.")
        pairs = zip(shapes, self._inputs, strict=True)
        lengths = sorted({shape[0] for shape, constant in pairs if shape != constant.shape})
        if len(lengths) > 1:
            raise ValueError(f"The inputs have batches of {lengths}, but those must be equal.")
        return (*lengths,)

    def _split(self, unknowns: Array) -> list[Array]:
        """Return each variable's part, as its node has it, after any batch axis."""
        return [self._unknowns.view(unknowns, v) for v in self._variables]
