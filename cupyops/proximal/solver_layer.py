"""A solve as the adapters' `solver_layer` needs it: on rows of new data, forward and backward."""

import copy
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.known import check_reaches, versions_of
from cupyops.compiler.graph.whole import Applied
from cupyops.proximal.expression import Constant
from cupyops.proximal.functions import parameters
from cupyops.proximal.problem import Problem
from cupyops.proximal.solvers import admission, options
from cupyops.proximal.solvers.items import Items
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Model
from cupyops.proximal.solvers.pack import Pack
from cupyops.proximal.solvers.primal_dual import PockChambolle
from cupyops.proximal.solvers.pullback import Pullback, check_differentiable
from cupyops.runtime.gpu import Gpu

_OPTIONS = ("solver", "max_iters", "conv_check", "eps_abs", "eps_rel", "x0")
_NEVER_NEGATIVE = ("alpha", "gamma", "delta", "bp", "radius")
_MOST_RUNNERS = 4  # each of which holds the memory of a solve

FALLS_SHORT = "Raise max_iters, or eps_rel."


class SolverLayer:
    """An adapter's subclass makes rows of real numbers: one for each item, or one that all share.

    Its forward pass writes three arrays of `widths`: the unknowns, the state, and the steps' bytes.
    The last two are all that its backward pass needs besides the inputs.
    """

    def __init__(
        self, problem: Problem, inputs: Sequence[Constant], given: Mapping[str, Any]
    ) -> None:
        if not isinstance(problem, Problem):
            raise TypeError(f"problem must be a Problem, not {type(problem).__name__}.")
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
        model = problem._current_model()
        check_differentiable(model)
        self._problem, self._given = problem, dict(given)
        self._inputs = model.constants("inputs", inputs)
        self._stopping = options.stopping(
            PockChambolle, **{k: given[k] for k in given.keys() & options.Stopping._fields}
        )
        options.count("max_iters", self._stopping.max_iters, 1)
        problem._first_values(given.get("x0"), False)
        self._others = [s for s in model.sources if s not in [c._node for c in self._inputs]]
        self._versions = versions_of(self._others)
        self._runners: dict[tuple[Any, ...], Runner] = {}
        self._lock = threading.Lock()

        self._variables = model.visible
        self._unknowns = Pack("x", {v: v._node.shape for v in model.variables})
        split = [t for t in model.terms if t.variables and not (t.quadratic and t.direct)]
        held = [max(t.size, sum(v._node.size for v in t.variables)) for t in split]
        steps = 2 + 3 * len(model.variables) + 4 * len(split)  # at least as many as any method's
        self.widths = self._unknowns.size, self._unknowns.size + sum(held), 8 * steps

    def __reduce__(self) -> tuple[Any, ...]:
        adapter = sys.modules[type(self).__module__.rpartition(".")[0]]
        return partial(adapter.solver_layer, **self._given), (self._problem, self._inputs)

    def __repr__(self) -> str:
        return f"<solver_layer from {self._inputs} to {self._variables}>"

    def runner(
        self, device: Gpu | None, stream: int, dtype: str, rows: int, arrays: Sequence[Any]
    ) -> "Runner":
        """Return the one for a batch of so many rows. Streams do not share their memory."""
        key = device, stream, dtype, rows, tuple(len(array) > 1 for array in arrays)
        with self._lock:
            if (versions := versions_of(self._others)) != self._versions:
                self._runners, self._versions = {}, versions
            runner = self._runners.pop(key, None)
            if len(self._runners) >= _MOST_RUNNERS:
                del self._runners[next(iter(self._runners))]
            self._runners[key] = runner = runner or Runner(self, *key)
            return runner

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
            if are_complex[i] and not constant._is_complex:
                raise TypeError(f"Input {i} is complex, but {constant!r} holds real numbers.")
        pairs = zip(shapes, self._inputs, strict=True)
        lengths = sorted({shape[0] for shape, constant in pairs if shape != constant.shape})
        if lengths[1:]:
            raise ValueError(f"The inputs have batches of {lengths}, but those must be equal.")
        return (*lengths,)

    def _split(self, unknowns: Any) -> list[Any]:
        """Return each variable's part, as its node has it, after any batch axis."""
        return [self._unknowns.view(unknowns, v) for v in self._variables]


class Runner:
    """A copy of the problem whose inputs are arrays that each call overwrites. So nothing is
    planned again, and all that follows from them is worked out on their device."""

    def __init__(
        self,
        layer: SolverLayer,
        device: Gpu | None,
        stream: int,
        dtype: str,
        rows: int,
        are_mapped: Sequence[bool],
    ) -> None:
        self._device, self._stream, self._stopping = device, stream, layer._stopping
        self._lock = threading.Lock()
        self._machine = machine = Machine(device, dtype, rows if rows > 1 else 0)
        with self._on_stream():
            problem, inputs = copy.deepcopy((layer._problem, layer._inputs))
            self._sources = [constant._node for constant in inputs]
            self._model = model = self._live_model(problem, are_mapped)
            self._method = method = options.method_for("pc", model, {})(model, machine)
            method.prepare({})
            first = problem._first_values(layer._given.get("x0"), False)
            self._first = {v: machine.put(array) for v, array in first.items()}
            self._saved = Pack("saved", method.engine.layout.shapes)

    def forward(self, arrays: Sequence[Any], outputs: Sequence[Any]) -> None:
        method, stopping, items = self._method, self._stopping, Items(self._machine)
        with self._lock, self._on_stream(), np.errstate(all="ignore"):
            self._load(arrays)
            if stopping.can_converge:
                self._check_signs()
            method.start(self._first)
            aside: list[Any] = []
            for count in stopping.runs():
                method.advance(count - 1)
                checked = method.check()
                held = checked.result, checked.state, method.numbers.array
                if stopping.can_converge and items.judge(method.excess(checked, *stopping[2:])):
                    break
                if items.just_ended:
                    aside = aside or [np.empty_like(each) for each in held]
                    for pair in zip(aside, held, strict=True):
                        items.keep(*pair)
                if method.iterations < stopping.max_iters:
                    method.adapt(checked)
            for pair in zip(held, aside, strict=False):
                items.restore(*pair)
            outputs[0][...] = checked.result
            for part, saved in self._saved_parts(*outputs[1:]):
                saved[...] = part
        items.warn("The layer's solve", FALLS_SHORT)

    def backward(
        self, arrays: Sequence[Any], wanted: Sequence[int], gradients: Sequence[Any]
    ) -> None:
        """Fill a row of gradients for each item, also of an input that they share. The arrays are
        the inputs, the forward pass's state and steps, and the unknowns' gradient."""
        *inputs, state, steps, upstream = arrays
        method, machine = self._method, self._machine
        with self._lock, self._on_stream(), np.errstate(all="ignore"):
            self._load(inputs)
            if method.engine.state is None:
                method.start({})
            for part, saved in self._saved_parts(state, steps):
                part[...] = saved
            upstream = machine.put(
                np.broadcast_to(upstream, gradients[0].shape[:1] + upstream.shape[1:])
            )
            sources = [self._sources[i] for i in wanted]
            results, items = self._pullback(upstream, sources, self._stopping)
            for gradient, result in zip(gradients, results, strict=True):
                gradient[...] = result
        items.warn("The layer's backward pass", FALLS_SHORT)

    @cached_property
    def _pullback(self) -> Pullback:
        assert isinstance(self._method, PockChambolle)
        return Pullback(self._method)

    def _on_stream(self) -> AbstractContextManager[None]:
        return self._device.on_stream(self._stream) if self._device else nullcontext()

    def _live_model(self, problem: Problem, are_mapped: Sequence[bool]) -> Model:
        """The `Constant`s' own values serve for the checks, and for the choice of kernels."""
        machine, functions = self._machine, [term.fn for term in problem._model.terms]
        for source in self._sources:
            source.replace(source.host_array)
        for weight in (fn._terms.given["alpha"] for fn in functions if not fn.alpha):
            for source in set(self._sources) & set(parameters.sources(weight)):
                source.replace(np.ones(source.shape))  # since a weight of 0 would drop its term
        model = Model(functions)
        for source in model.sources:
            check_reaches(source.name, source.home, machine.device, "the layer's input")
        admission.check(model, machine.device, machine.dtype)
        for source, is_mapped in zip(self._sources, are_mapped, strict=True):
            shape = (machine.batch, *source.shape) if is_mapped else source.shape
            source.go_live(machine.put(np.broadcast_to(source.array, shape).copy()))
        warps = [n for t in model.terms for n in t.nodes if isinstance(n, Applied) and n.inputs[1:]]
        if not all(node.inputs[1].is_shared for node in warps):
            raise ValueError("The H of a warp has a batch axis, but all items must share it.")
        return model

    def _load(self, arrays: Sequence[Any]) -> None:
        for source, array in zip(self._sources, arrays, strict=True):
            source.overwrite(array.reshape(source.array.shape))

    def _check_signs(self) -> None:
        for fn in (term.fn for term in self._model.terms if term.fn._lowest_alpha == 0):
            for name in fn._terms.given.keys() & _NEVER_NEGATIVE:
                if (lowest := fn._terms.lowest(name)) < 0:
                    raise ValueError(
                        f"An input makes the {name} of {type(fn).__name__} {lowest:g}, but it must "
                        "not be negative. Pass its softplus or its exponential."
                    )

    def _saved_parts(self, state: Any, steps: Any) -> list[tuple[Any, Any]]:
        """Return the method's arrays, each with its place in the saved ones. Those are in an order
        that is the same for any batch."""
        if not self._machine.batch:
            state, steps = state[0], steps[0]
        numbers = self._method.numbers.array
        parts = [(part, self._saved.view(state, k)) for k, part in self._method.parts().items()]
        return [*parts, (numbers, steps.view("float64")[..., : numbers.shape[-1]])]
