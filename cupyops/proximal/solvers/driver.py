"""Runs a `Problem`'s solves and backward passes, and keeps what one leaves for the next."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from cupyops.compiler.graph.known import check_reaches, first_gpu, versions_of
from cupyops.proximal.arrays import chosen_device, copied, outward, solving_type
from cupyops.proximal.expression import Constant, holds_complex, node_of
from cupyops.proximal.functions.base import ProxFn
from cupyops.proximal.graph import dot_test
from cupyops.proximal.solvers import admission, options, starts
from cupyops.proximal.solvers.engine import STATES
from cupyops.proximal.solvers.explanation import explanation_of, in_units
from cupyops.proximal.solvers.items import Items
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.method import Check, Method
from cupyops.proximal.solvers.model import Model, Term
from cupyops.proximal.solvers.objective import largest
from cupyops.proximal.solvers.options import Stopping
from cupyops.proximal.solvers.primal_dual import PockChambolle
from cupyops.proximal.solvers.progress import Progress, Result, Status
from cupyops.proximal.solvers.pullback import Pullback, check_differentiable
from cupyops.proximal.solvers.starts import Values
from cupyops.runtime import arrays as interchange
from cupyops.runtime import checks
from cupyops.runtime.aliases import Array, ArrayLike
from cupyops.runtime.gpu import Gpu, working_on

_MOST_DOT_ERROR = 1e-5  # which leaves room for an operator that works in float32


class Arguments(NamedTuple):
    """The arguments of `Problem.solve`, with its steps and its stopping checked."""

    solver: str
    steps: Mapping[str, float]
    stopping: Stopping
    x0: ArrayLike
    is_warm: bool
    device: str | None
    dtype: DTypeLike | None
    callback: Callable[[Array], object] | None
    shows_bar: bool
    tests_adjoints: bool


class Place(NamedTuple):
    """Where and in which type a solve runs, and whether its results go back to the host."""

    device: Gpu | None
    dtype: str
    gives_numpy: bool

    def handed_out(self, array: Array) -> Array:
        return self.device.to_host(array) if self.device and self.gives_numpy else array


class _Solved(NamedTuple):
    """What a gradient needs to know of the last solve."""

    place: Place
    stopping: Stopping
    versions: list[int]


class Driver:
    """The inside of a `Problem`: its model, a method for each solver and place, and its last solve.

    A solve in chunks overrides the few steps that read arrays.
    """

    def __init__(self, functions: Sequence[ProxFn], default_solver: str) -> None:
        self.default_solver = default_solver
        self.model = Model(functions)
        self.last: Method | None = None
        self.result: Result | None = None
        self.solved: _Solved | None = None
        self.lock = threading.RLock()  # the methods' states are shared by all solves
        self._methods: dict[tuple[type[Method], Gpu | None, str], Method] = {}
        self._pullbacks: dict[Method, Pullback] = {}
        self._admitted: object = None  # the place and the data that were last checked

    def solve(self, given: Arguments) -> float:
        """Set each variable's `value`, and return the objective."""
        with self.lock:
            first = self._first_values(given.x0, given.is_warm)
            place = self._place(given.device, given.dtype, first)
            with working_on(place.device):
                if given.tests_adjoints:
                    _test_adjoints(self.model, place)
                method = self._started(given, place, first)
                for fault in method.faults_of(given.steps):
                    checks.warn(f"{fault}, so the result may be wrong. Leave it out.")
                progress = Progress(method, first, given.stopping)
                self.solved = _Solved(place, given.stopping, versions_of(self.model.sources))
                objective = self._run(given, method, progress, place)
                assert self.result
                if trouble := progress.trouble(self.result, self._other_solver):
                    checks.warn(f"The solver {given.solver!r} {trouble}")
        return objective

    def pullback(self, upstream: ArrayLike, constants: Sequence[Constant]) -> list[Array]:
        """Return the gradient of each `Constant` through the last solve."""
        with self.lock:
            if not (self.last and self.solved and self.result):
                raise RuntimeError("pullback needs a solution. Call solve first.")
            (place, stopping, versions), status = self.solved, self.result.status
            if versions != versions_of(self.last.model.sources):
                raise RuntimeError("A Constant has a new value since the last solve. Solve again.")
            check_differentiable(self.model)
            wanted = self.model.constants("constants", constants)
            given = starts.for_each_variable(self.model, "upstream", upstream)
            for array in given.values():
                check_reaches("upstream", interchange.device_of(array), place.device, "the solve")
            with working_on(place.device), np.errstate(all="ignore"):
                found, items = self._pulled(given, wanted, place, stopping)
            if status != "converged" and (stopping.can_converge or status != "max_iters"):
                checks.warn(f"The solve ended as {status!r}, so its gradients may be far off.")
            items.warn("The backward pass", "Solve with a higher max_iters, or eps_rel.")
            return [
                outward(place.handed_out(flat).reshape(node_of(c).shape), holds_complex(c))
                for c, flat in zip(wanted, found, strict=True)
            ]

    def explain(self) -> str:
        with self.lock:
            method = self.last or self.planned(self.default_solver)
            with working_on(method.machine.device):
                if method is not self.last:
                    method.engine.reset(method.first_numbers)
                return explanation_of(method)

    def planned(self, solver: str) -> Method:
        """Return the method with which a solve would start, if it were given no options."""
        place = self._place(None, None, {})
        with working_on(place.device):
            return self._prepared(solver, place, {})

    def current_model(self) -> Model:
        """Return the model, which is made again if a coefficient has been replaced."""
        if self.model.is_stale:
            self.model = Model(self.model.functions)
            self._methods, self._pullbacks = {}, {}
        return self.model

    # Before the first iteration.

    def _first_values(self, x0: ArrayLike, is_warm: bool) -> Values:
        return starts.first_values(self.model, x0, is_warm)

    def _place(self, device: str | None, dtype: DTypeLike | None, first: Values) -> Place:
        if any(source.lazy for source in self.model.sources):
            checks.warn(
                "The problem holds Dask arrays, which this call loads whole. To solve it in "
                "chunks, call cupyops.dask.solve(problem)."
            )
        homes = [(source.name, source.home) for source in self.model.sources]
        homes += [("The start", interchange.device_of(array)) for array in first.values()]
        home = first_gpu(place for _, place in homes)
        chosen = chosen_device(device, home)
        for name, place in homes:
            check_reaches(name, place, chosen, "the solve")
        return Place(chosen, solving_type(dtype, bool(chosen)), gives_numpy=not home)

    def _prepared(self, solver: str, place: Place, steps: Mapping[str, float]) -> Method:
        kind = options.method_for(solver, self.current_model(), steps)
        key = kind, place.device, place.dtype
        versions = versions_of(self.model.sources)
        with np.errstate(all="ignore"):
            if self._admitted != (key, versions):
                admission.check(self.model, place.device, place.dtype)
                self._admitted = key, versions
            if key not in self._methods:
                machine = Machine(place.device, place.dtype)
                options.check_fits(solver, self.model, machine)
                self._methods[key] = kind(self.model, machine)
            self._methods[key].prepare(steps)
        return self._methods[key]

    def _started(self, given: Arguments, place: Place, first: Values) -> Method:
        last, method = self.last, None
        try:
            method = self._prepared(given.solver, place, given.steps)
            multipliers = self._multipliers(method) if given.is_warm else {}
            self.last = None
            if last and last is not method:
                last.engine.release()
            with np.errstate(all="ignore"):
                method.start(multipliers | first)
        except MemoryError as error:
            if method and place.device:
                method.engine.release()
            needs = self._needs(method, place)
            error.args = (f"This solve needs {needs}, and did not start. {error}",)
            raise
        self.last = method
        return method

    def _multipliers(self, method: Method) -> dict[Term, Array]:
        """Return the multipliers of the last solve, under the terms of this one."""
        last, has_diverged = self.last, self.result and self.result.status == "diverged"
        if not last or has_diverged or last.machine.device is not method.machine.device:
            return {}
        parts, pairs = last.parts(), zip(last.model.terms, method.model.terms, strict=True)
        return {new: parts[old] for old, new in pairs if old in parts}

    def _needs(self, method: Method | None, place: Place) -> str:
        """Return what a solve needs that has run out of memory."""
        elements = sum(node_of(v).size for v in self.model.variables)
        size = f"over {in_units(STATES * elements * np.dtype(place.dtype).itemsize)}"
        if method and place.device:
            size = in_units(method.engine.memory)
        return f"{size} on {place.device or 'the CPU'}"

    # The iterations, and their end.

    def _run(self, given: Arguments, method: Method, progress: Progress, place: Place) -> float:
        status: Status | None = None
        latest = None  # the last check, while no iteration has followed it
        with _progress_bar(given) as show:
            try:
                for latest, status in progress.checks():
                    if not latest:
                        continue
                    show(latest)
                    if self._is_stopped(given, method, place, latest) and status != "diverged":
                        status = "stopped"
                        break
            except KeyboardInterrupt:
                self._finish(method, place, latest, "stopped", progress)
                raise
            return self._finish(method, place, latest, status or "max_iters", progress)

    def _is_stopped(self, given: Arguments, method: Method, place: Place, check: Check) -> bool:
        """Show a check's iterate to the callback, and return whether that ends the solve."""
        if not given.callback:
            return False
        values = self._values(method, check.x, place, must_copy=True)
        arrays = [values[v] for v in self.model.visible]
        answer = given.callback(arrays if len(arrays) > 1 else arrays[0])
        # Only a truth value stops, since a lambda returns whatever its last call does.
        return answer is True or ("bool" in str(getattr(answer, "dtype", "")) and bool(answer))

    def _finish(
        self,
        method: Method,
        place: Place,
        latest: Check | None,
        status: Status,
        progress: Progress,
    ) -> float:
        with np.errstate(all="ignore"):
            x, objective = (latest.x, latest.objective) if latest else method.assess()
            for v, value in self._values(method, x, place).items():
                v.value = value
            infeasibility = largest(progress.tolerance.violations(x).values())
        self.result = Result(status, method.iterations, infeasibility, progress.history)
        return float(objective)

    def _values(self, method: Method, x: Array, place: Place, must_copy: bool = False) -> Values:
        """Return each variable's part of a result, as the user gets it."""
        flat = place.handed_out(x)
        flat = copied(flat) if must_copy and flat is x else flat
        variables = self.model.variables
        return {v: outward(method.unknowns.view(flat, v), holds_complex(v)) for v in variables}

    def _other_solver(self, method: Method) -> str | None:
        """Return the solver to try when a method has run out of iterations."""
        best = options.best_for(method.model, method.machine)
        return "pc" if options.SOLVERS[best] is type(method) else best

    def _pulled(
        self, upstream: Values, constants: Sequence[Constant], place: Place, stopping: Stopping
    ) -> tuple[list[Array], Items]:
        """Return the flat gradients, and how the backward pass ended.

        Another method's solution is first handed over to "pc", whose iteration that needs.
        """
        assert self.last
        method = last = self.last
        if not isinstance(last, PockChambolle):
            method, stopping = self._prepared("pc", place, {}), stopping.for_pc()
        assert isinstance(method, PockChambolle)
        if method not in self._pullbacks:
            self._pullbacks[method] = Pullback(method)
        try:
            if method is not last and not method.take_over(last.parts()):
                deque(Progress(method, {}, stopping).checks(), maxlen=0)
            flat = method.machine.packed(method.unknowns, upstream)
            return self._pullbacks[method](flat, [node_of(c) for c in constants], stopping)
        finally:
            self._pullbacks[method].release()
            if method is not last:
                method.engine.release()


def _test_adjoints(model: Model, place: Place) -> None:
    for term in (each for each in model.terms if each.variables):
        error = dot_test(term.fn.lin_op, device="cuda" if place.device else "cpu")
        if not error <= _MOST_DOT_ERROR:
            raise ValueError(
                f"In {term.fn!r}, the adjoint fails the dot test by {error:.2g}. It must be the "
                "transpose of the forward function."
            )


@contextmanager
def _progress_bar(given: Arguments) -> Iterator[Callable[[Check], None]]:
    """Yield a function that shows each check, if the solve has a bar."""
    if not given.shows_bar:
        yield lambda check: None
        return
    # Importing it is slow, and warns in a notebook that has no ipywidgets.
    from tqdm.auto import tqdm

    def show(check: Check) -> None:
        bar.set_postfix_str(f"objective {check.objective:.6g}", refresh=False)
        bar.update(check.iterations - bar.n)

    with tqdm(total=given.stopping.max_iters, desc=given.solver) as bar:
        yield show
