"""Solves a problem, and differentiates it, again and again on new values of some constants."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import numpy as np

from cupyops.compiler.graph.known import Given, check_reaches
from cupyops.compiler.graph.whole import Applied
from cupyops.proximal.expression import Variable
from cupyops.proximal.functions import parameters
from cupyops.proximal.functions.base import ProxFn, allows_negative_weight, parameters_of
from cupyops.proximal.solvers import admission, options
from cupyops.proximal.solvers.items import Items
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Model
from cupyops.proximal.solvers.pack import Pack
from cupyops.proximal.solvers.primal_dual import PockChambolle
from cupyops.proximal.solvers.pullback import Pullback, check_differentiable
from cupyops.runtime.aliases import Array

_NEVER_NEGATIVE = ("alpha", "gamma", "delta", "bp", "radius")
_ADVICE = "Raise max_iters, or eps_rel."


class Runner:
    """Runs a layer's passes for one device, stream, type and batch.

    It takes the terms over, and each call overwrites their `sources`. So nothing is planned again,
    and all that follows from those is worked out on their device, on the one stream.
    """

    def __init__(
        self,
        functions: Sequence[ProxFn],
        sources: Mapping[Given, bool],
        first: Mapping[Variable, Array],
        stopping: options.Stopping,
        machine: Machine,
        stream: int,
    ) -> None:
        """Plan the solve.

        `sources` says which have an array for each item. `first` has the variables' start.
        """
        self._machine, self._device, self._stream = machine, machine.device, stream
        self._sources, self._stopping, self._lock = [*sources], stopping, threading.Lock()
        with self._on_stream():
            self._model = model = self._live_model(functions, sources)
            self._method = method = options.method_for("pc", model, {})(model, machine)
            method.prepare({})
            self._first = {v: machine.put(array) for v, array in first.items()}
            self._saved = Pack("saved", method.engine.layout.shapes)

    def forward(self, arrays: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Fill rows with the unknowns, the state, and the steps' bytes."""
        method, stopping, items = self._method, self._stopping, Items(self._machine)
        with self._lock, self._on_stream(), np.errstate(all="ignore"):
            self._load(arrays)
            if stopping.can_converge:
                self._check_signs()
            method.start(self._first)
            aside: list[Array] = []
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
        items.warn("The layer's solve", _ADVICE)

    def backward(
        self, arrays: Sequence[Array], wanted: Sequence[int], gradients: Sequence[Array]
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
        items.warn("The layer's backward pass", _ADVICE)

    @cached_property
    def _pullback(self) -> Pullback:
        assert isinstance(self._method, PockChambolle)
        return Pullback(self._method)

    def _on_stream(self) -> AbstractContextManager[None]:
        return self._device.on_stream(self._stream) if self._device else nullcontext()

    def _live_model(self, functions: Sequence[ProxFn], sources: Mapping[Given, bool]) -> Model:
        """Check the problem, and return a model whose sources are overwritten in place.

        The `Constant`s' own values serve for the checks, and for the choice of kernels.
        """
        machine = self._machine
        for source in self._sources:
            source.replace(source.host_array)
        for weight in (parameters_of(fn).given["alpha"] for fn in functions if not fn.alpha):
            for source in set(self._sources) & set(parameters.sources(weight)):
                source.replace(np.ones(source.shape))  # since a weight of 0 would drop its term
        check_differentiable(model := Model(functions))
        for source in model.sources:
            check_reaches(source.name, source.home, machine.device, "the layer's input")
        admission.check(model, machine.device, machine.dtype)
        for source, is_mapped in sources.items():
            shape = (machine.batch, *source.shape) if is_mapped else source.shape
            source.go_live(machine.put(np.broadcast_to(source.array, shape).copy()))
        operators = [n for t in model.terms for n in t.nodes if isinstance(n, Applied)]
        if not all(table.is_shared for node in operators for table in node.inputs[1:]):
            raise ValueError("The H of a warp has a batch axis, but all items must share it.")
        return model

    def _load(self, arrays: Sequence[Array]) -> None:
        for source, array in zip(self._sources, arrays, strict=True):
            source.overwrite(array.reshape(source.array.shape))

    def _check_signs(self) -> None:
        for fn in (term.fn for term in self._model.terms if not allows_negative_weight(term.fn)):
            for name in parameters_of(fn).given.keys() & _NEVER_NEGATIVE:
                if (lowest := parameters_of(fn).lowest(name)) < 0:
                    raise ValueError(
                        f"An input makes the {name} of {type(fn).__name__} {lowest:g}, but it must "
                        "not be negative. Pass its softplus or its exponential."
                    )

    def _saved_parts(self, state: Array, steps: Array) -> list[tuple[Array, Array]]:
        """Return the method's arrays, each with its place in the saved ones. Those are in an order
        that is the same for any batch."""
        if not self._machine.batch:
            state, steps = state[0], steps[0]
        numbers = self._method.numbers.array
        parts = [(part, self._saved.view(state, k)) for k, part in self._method.parts().items()]
        return [*parts, (numbers, steps.view("float64")[..., : numbers.shape[-1]])]
