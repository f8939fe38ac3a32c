"""An inverse problem, and the loop that runs a solver on it."""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cupyops.compiler.graph.known import check_reaches, first_gpu, versions_of
from cupyops.proximal import format1
from cupyops.proximal.arrays import (
    as_pairs,
    chosen_device,
    copied,
    lazy_array,
    number_array,
    outward,
    precision,
)
from cupyops.proximal.expression import Constant, Variable
from cupyops.proximal.functions.base import ProxFn
from cupyops.proximal.graph import dot_test
from cupyops.proximal.solvers import admission, options
from cupyops.proximal.solvers.engine import STATES
from cupyops.proximal.solvers.items import Items
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.method import Check, Method
from cupyops.proximal.solvers.model import Model
from cupyops.proximal.solvers.objective import largest
from cupyops.proximal.solvers.primal_dual import PockChambolle
from cupyops.proximal.solvers.progress import Progress, Result, Status
from cupyops.proximal.solvers.pullback import Pullback, check_differentiable
from cupyops.runtime import arrays as interchange
from cupyops.runtime import checks, formats
from cupyops.runtime.gpu import Gpu, working_on


class Place(NamedTuple):
    device: Gpu | None
    dtype: str
    gives_numpy: bool


class _Solved(NamedTuple):
    """What a gradient needs to know of the last solve."""

    place: Place
    stopping: options.Stopping
    versions: list[int]


_MOST_DOT_ERROR = 1e-5  # which leaves room for an operator that works in float32

_OWN: tuple[str, ...] = ("_solver", "_model", "_methods", "_admitted", "_last", "_result", "_lock")
_OWN += "_solved", "_pullbacks"


class Problem:
    """The minimisation of a sum of proximal functions, given as a sum or a list.

    `solver` is the default of `solve`. The keywords that only pick ProxImaL's implementation are
    accepted and ignored.

    Examples
    --------
    >>> from cupyops.proximal import Variable, nonneg, sum_squares, tv
    >>> x = Variable(4)
    >>> problem = Problem(sum_squares(x - [-1, -1, 3, 3]) + 2 * tv(x) + nonneg(x))
    >>> round(problem.solve(), 2), problem.result.status
    (7.5, 'converged')
    >>> x.value.round(2)
    array([0. , 0. , 2.5, 2.5])
    """

    def __init__(
        self, prox_fns: ProxFn | Sequence[Any], *, solver: str = "pc", **ignored: Any
    ) -> None:
        if unknown := options.unignored(ignored):
            raise TypeError(
                f"Problem has no option {', '.join(unknown)}. Steps and tolerances belong in solve."
            )
        options.method_named(solver)
        self._solver = solver
        self._model = Model(_flattened(prox_fns))
        self._methods: dict[tuple[type[Method], Gpu | None, str], Method] = {}
        self._admitted: object = None  # the place and the data that were last checked
        self._last: Method | None = None
        self._result: Result | None = None
        self._solved: _Solved | None = None
        self._pullbacks: dict[Method, Pullback] = {}
        self._lock = threading.RLock()  # the methods' states are shared by all solves

    @property
    def result(self) -> Result | None:
        """How the last solve ended: its `status`, `iterations`, `infeasibility` and `history`."""
        return self._result

    def solve(
        self,
        solver: str | None = None,
        *,
        max_iters: int = 5000,
        eps_abs: float = 0.0,
        eps_rel: float | None = None,
        x0: Any = None,
        callback: Callable[[Any], Any] | None = None,
        verbose: int = 0,
        device: str | None = None,
        dtype: Any = None,
        conv_check: int | None = None,
        warm_start: bool = False,
        test_adjoints: bool = False,
        **steps: Any,
    ) -> float:
        """Set each variable's `value` to the minimum, and return the objective there.

        Parameters
        ----------
        solver
            "pc", "admm", "ladmm" or "hqs", or ProxImaL's longer name for one of them. For special
            problems: "cg" takes quadratic terms, "fista" smooth ones and a simple one, and "mlem"
            (also "richardson_lucy") `poisson_norm` with `nonneg`.
        max_iters
            With both tolerances 0, exactly this many iterations run.
        eps_abs, eps_rel
            With the default `eps_rel`, which is 1e-4 or for "hqs" 1e-3, "converged" means that the
            objective is within 1e-3 of the optimum, measured from the sum of the terms' own minima.
            That margin is in proportion to `eps_rel`. With an `eps_abs`, residuals of that size in
            each element also count as converged.
        x0
            The start, which is otherwise `initval`, or 0, or for "mlem" 1. With several variables,
            a list in order of creation.
        callback
            Called at each check with a copy of the iterate, in the form of `x0`. Returning True
            stops the solve.
        verbose
            1 shows a progress bar.
        device
            By default, where the data is. "cuda" solves NumPy data on the GPU and gives NumPy back.
        dtype
            float32 or float64. By default, the first on a GPU and the second on the CPU. A complex
            variable then has the type complex64 or complex128, which may be named instead.
        conv_check
            The iterations between checks: by default 50, or 20 for "cg" and "fista", 10 for "admm"
            and 1 for "hqs".
        warm_start
            Start from the variables' values, and from the last solve's multipliers.
        test_adjoints
            First put each term's operator to `dot_test`, and raise a `ValueError` if one fails.
        **steps
            The solver's steps, if they are not to be chosen: `tau`, `sigma` and `theta` for "pc";
            `rho` for "admm"; `lmb` and `mu` for "ladmm"; and `rho_0`, `rho_scale`, `rho_max` and
            `max_inner_iters` for "hqs".
        """
        solver = self._solver if solver is None else solver
        kind = options.method_named(solver)
        steps = options.steps_by_hand(solver, steps)
        stopping = options.stopping(kind, max_iters, conv_check, eps_abs, eps_rel)
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of the iterate, not {callback!r}.")
        warm_start = checks.flag("warm_start", warm_start)

        with self._lock:
            first = self._first_values(x0, warm_start)
            place = self._place(device, dtype, first)
            with working_on(place.device):
                if test_adjoints:
                    _test_adjoints(self._model, place)
                method = self._started(solver, place, first, steps, warm_start)
                for fault in method.faults_of(steps):
                    checks.warn(f"{fault}, so the result may be wrong. Leave it out.")
                progress = Progress(method, first, stopping)
                self._solved = _Solved(place, stopping, versions_of(self._model.sources))
                with _bar(solver, stopping.max_iters) if verbose else nullcontext() as bar:
                    watch = partial(self._is_stopped, callback, bar, method, place)
                    objective = self._run(method, progress, place, watch)
                assert self._result
                if trouble := progress.trouble(self._result, self._other_solver):
                    checks.warn(f"The solver {solver!r} {trouble}")
        return objective

    def pullback(self, upstream: Any, constants: Sequence[Constant]) -> list[Any]:
        """The gradient of each `Constant` through the last solve, given that of its result.

        It iterates as the solve did, with the same tolerances, and stores no iterates. It warns if
        either fell short. For a complex array, a gradient is ``∂/∂Re + i ∂/∂Im``.

        Parameters
        ----------
        upstream
            The gradient of the variable. With several, a list in order of creation.
        constants
            A list of the problem's `Constant`s, which may be data or any coefficients.

        Examples
        --------
        >>> from cupyops.proximal import Constant, Variable, sum_squares, tv
        >>> x, b, weight = Variable(2), Constant([1.0, 5]), Constant(2.0)
        >>> problem = Problem(sum_squares(x - b) + weight * tv(x))
        >>> _ = problem.solve()  # x is [b[0] + weight / 2, b[1] - weight / 2]
        >>> [abs(each.round(2)).tolist() for each in problem.pullback([1, 0], [b, weight])]
        [[1.0, 0.0], 0.5]
        """
        with self._lock:
            if not (self._last and self._solved and self._result):
                raise RuntimeError("pullback needs a solution. Call solve first.")
            (place, stopping, versions), status = self._solved, self._result.status
            if versions != versions_of(self._last.model.sources):
                raise RuntimeError("A Constant has a new value since the last solve. Solve again.")
            check_differentiable(self._model)
            wanted = self._model.constants("constants", constants)
            given = {
                v: self._start_for(v, *pair)
                for v, pair in self._named("upstream", upstream).items()
            }
            for array in given.values():
                check_reaches("upstream", interchange.device_of(array), place.device, "the solve")
            with working_on(place.device), np.errstate(all="ignore"):
                found, items = self._pulled(given, wanted, place, stopping)
            if status != "converged" and (stopping.can_converge or status != "max_iters"):
                checks.warn(f"The solve ended as {status!r}, so its gradients may be far off.")
            items.warn("The backward pass", "Solve with a higher max_iters, or eps_rel.")
            return [
                outward(_handed_out(flat, place).reshape(c._node.shape), c._is_complex)
                for c, flat in zip(wanted, found, strict=True)
            ]

    def explain(self) -> str:
        """The splitting, the steps, and on a GPU the memory and the kernels: those that the last
        solve ended with, or else those that the default one would start with."""
        with self._lock:
            if not (method := self._last):
                place = self._place(None, None, {})
                with working_on(place.device):
                    method = self._prepared(self._solver, place, {})
                    method.engine.reset(method.first_numbers)
            with working_on(method.machine.device):
                return _explanation(method)

    def variables(self) -> list[Variable]:
        """In the order of their creation."""
        return [*self._model.visible]

    def set_solver(self, solver: str) -> None:
        """Change the default of `solve`."""
        options.method_named(solver)
        self._solver = solver

    def _ignore(self, *choices: Any, **named: Any) -> None:
        """It only picks ProxImaL's implementation, and does nothing here."""

    set_absorb = set_merge = set_implementation = set_lin_solver = _ignore
    set_automatic_frequency_split = _ignore

    def __getstate__(self) -> dict[str, Any]:
        functions = [term.fn for term in self._model.terms]
        result = self._result and dict(vars(self._result))
        return formats.state(self, _OWN, functions=functions, solver=self._solver, result=result)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        state = format1.problem(state) if formats.version(state) == 1 else state
        Problem.__init__(self, state["functions"], solver=state["solver"])
        self._result = state["result"] and Result(**state["result"])
        vars(self).update(state["attributes"])

    def _first_values(self, x0: Any, warm_start: bool) -> dict[Variable, Any]:
        variables = self._model.visible
        named = {
            v: (f"The initval of {v!r}", _spread_over(v, v.initval))
            for v in variables
            if v.initval is not None
        }
        named |= {
            v: (f"The value of {v!r}", v.value)
            for v in self._model.variables
            if warm_start and v.value is not None
        }
        named |= {} if x0 is None else self._named("x0", x0)
        return {v: self._start_for(v, *pair) for v, pair in named.items()}

    def _start_for(self, variable: Variable, name: str, value: Any) -> Any:
        array = number_array(name, value, variable._is_complex)
        with working_on(interchange.device_of(array)):
            check_start(variable, name, array)
        return as_pairs(array) if variable._is_complex else array

    def _named(self, name: str, given: Any) -> dict[Variable, tuple[str, Any]]:
        """Return each variable's array in an argument like `x0`, after what errors call it."""
        variables = self._model.visible
        if len(variables) == 1:
            return {variables[0]: (name, given)}
        if not isinstance(given, list | tuple) or len(given) != len(variables):
            shapes = [v.shape for v in variables]
            raise ValueError(f"{name} must be a list of arrays of the variables' shapes {shapes}.")
        return {v: (f"{name}[{i}]", given[i]) for i, v in enumerate(variables)}

    def _pulled(
        self,
        upstream: Mapping[Variable, Any],
        constants: Sequence[Constant],
        place: Place,
        stopping: options.Stopping,
    ) -> tuple[list[Any], Items]:
        """Another method's solution is first handed over to "pc", whose iteration it needs."""
        assert self._last
        method = last = self._last
        if not isinstance(last, PockChambolle):
            method, stopping = self._prepared("pc", place, {}), stopping.for_pc()
        assert isinstance(method, PockChambolle)
        if method not in self._pullbacks:
            self._pullbacks[method] = Pullback(method)
        try:
            if method is not last and not method.take_over(last.parts()):
                deque(Progress(method, {}, stopping).checks(), maxlen=0)
            flat, sources = (
                method.machine.packed(method.unknowns, upstream),
                [c._node for c in constants],
            )
            return self._pullbacks[method](flat, sources, stopping)
        finally:
            self._pullbacks[method].release()
            if method is not last:
                method.engine.release()

    def _place(self, device: str | None, dtype: Any, first: Mapping[Variable, Any]) -> Place:
        if any(source.lazy for source in self._model.sources):
            checks.warn(
                "The problem holds Dask arrays, which this call loads whole. To solve it in "
                "chunks, call cupyops.dask.solve(problem)."
            )
        homes = [(source.name, source.home) for source in self._model.sources]
        homes += [("The start", interchange.device_of(array)) for array in first.values()]
        home = first_gpu(place for _, place in homes)
        chosen = chosen_device(device, home)
        for name, place in homes:
            check_reaches(name, place, chosen, "the solve")
        usual = "float32" if chosen else "float64"
        return Place(chosen, precision(_or(dtype, usual)), gives_numpy=not home)

    def _current_model(self) -> Model:
        if self._model.is_stale:
            self._model = Model([term.fn for term in self._model.terms])
            self._methods, self._pullbacks = {}, {}
        return self._model

    def _prepared(self, solver: str, place: Place, steps: dict[str, float]) -> Method:
        kind = options.method_for(solver, self._current_model(), steps)
        key = kind, place.device, place.dtype
        versions = versions_of(self._model.sources)
        with np.errstate(all="ignore"):
            if self._admitted != (key, versions):
                admission.check(self._model, place.device, place.dtype)
                self._admitted = key, versions
            if key not in self._methods:
                machine = Machine(place.device, place.dtype)
                options.check_fits(solver, self._model, machine)
                self._methods[key] = kind(self._model, machine)
            self._methods[key].prepare(steps)
        return self._methods[key]

    def _started(
        self,
        solver: str,
        place: Place,
        first: Mapping[Any, Any],
        steps: dict[str, float],
        is_warm: bool,
    ) -> Method:
        last, method = self._last, None
        try:
            method = self._prepared(solver, place, steps)
            start = {**(self._multipliers(method) if is_warm else {}), **first}
            self._last = None
            if last and last is not method:
                last.engine.release()
            with np.errstate(all="ignore"):
                method.start(start)
        except MemoryError as error:
            if method and place.device:
                method.engine.release()
            needs = self._needs(method, place)
            error.args = (f"This solve needs {needs}, and did not start. {error}",)
            raise
        self._last = method
        return method

    def _needs(self, method: Method | None, place: Place) -> str:
        """Return what a solve needs that has run out of memory."""
        elements = sum(v._node.size for v in self._model.variables)
        size = f"over {_in_units(STATES * elements * np.dtype(place.dtype).itemsize)}"
        if method and place.device:
            size = _in_units(method.engine.memory)
        return f"{size} on {place.device or 'the CPU'}"

    def _other_solver(self, method: Method) -> str | None:
        """Return the one to try when a method has run out of iterations."""
        best = options.best_for(method.model, method.machine)
        return "pc" if options.SOLVERS[best] is type(method) else best

    def _multipliers(self, method: Method) -> dict[Any, Any]:
        """Return those of the last solve, under the terms of this one."""
        last, has_diverged = self._last, self._result and self._result.status == "diverged"
        if not last or has_diverged or last.machine.device is not method.machine.device:
            return {}
        parts, pairs = last.parts(), zip(last.model.terms, method.model.terms, strict=True)
        return {new: parts[old] for old, new in pairs if old in parts}

    def _run(
        self,
        method: Method,
        progress: Progress,
        place: Place,
        is_stopped: Callable[[Check], bool],
    ) -> float:
        status: Status | None = None
        latest = None  # the last check, while no iteration has followed it
        try:
            for latest, status in progress.checks():
                if latest and is_stopped(latest) and status != "diverged":
                    status = "stopped"
                    break
        except KeyboardInterrupt:
            self._finish(method, place, latest, "stopped", progress)
            raise
        return self._finish(method, place, latest, status or "max_iters", progress)

    def _is_stopped(
        self,
        callback: Callable[[Any], Any] | None,
        bar: Any,
        method: Method,
        place: Place,
        check: Check,
    ) -> bool:
        """Show a check to the progress bar and to the callback."""
        if bar is not None:
            bar.set_postfix_str(f"objective {check.objective:.6g}", refresh=False)
            bar.update(check.iterations - bar.n)
        if not callback:
            return False
        values = self._values(method, check.x, place, must_copy=True)
        arrays = [values[v] for v in self._model.visible]
        answer = callback(arrays if arrays[1:] else arrays[0])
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
        self._result = Result(status, method.iterations, infeasibility, progress.history)
        return float(objective)

    def _values(
        self, method: Method, x: Any, place: Place, must_copy: bool = False
    ) -> dict[Variable, Any]:
        """Return each variable's part of a result, as the user gets it."""
        flat = _handed_out(x, place)
        flat = copied(flat) if must_copy and flat is x else flat
        variables = self._model.variables
        return {v: outward(method.unknowns.view(flat, v), v._is_complex) for v in variables}


def _test_adjoints(model: Model, place: Place) -> None:
    for term in model.terms:
        error = term.variables and dot_test(
            term.fn.lin_op, device="cuda" if place.device else "cpu"
        )
        if error and not error <= _MOST_DOT_ERROR:
            raise ValueError(
                f"In {term.fn!r}, the adjoint fails the dot test by {error:.2g}. It must be the "
                "transpose of the forward function."
            )


def _explanation(method: Method) -> str:
    machine, names = method.machine, method.model.names
    lines = [
        f"Solver: {method.title}, {method.describe_place()}.",
        *[f"{name} = {variable!r}" for variable, name in names.items()],
    ]
    if machine.device:
        lines.append(f"It needs {_in_units(method.engine.memory)} on the GPU.")
    for part, terms in method.describe():
        lines += [f"{part}{':' if terms else '.'}"]
        lines += [f"    {term.fn._spelled(names)}" for term in terms]
    if method.adapts and method.split:
        lines.append("The steps are rebalanced at checks.")
    return "\n".join([*lines, *(method.describe_kernels() if machine.device else ())])


def _in_units(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _or(value: Any, default: Any) -> Any:
    return default if value is None else value


def _bar(solver: str, max_iters: int) -> Any:
    # Importing it is slow, and warns in a notebook that has no ipywidgets.
    from tqdm.auto import tqdm

    return tqdm(total=max_iters, desc=solver)


def _flattened(functions: Any) -> list[ProxFn]:
    if isinstance(functions, list | tuple):
        return [term for each in functions for term in _flattened(each)]
    if not isinstance(functions, ProxFn):
        raise TypeError(
            f"A problem is a sum or a list of proximal functions, such as sum_squares(x - b), but "
            f"it holds a {type(functions).__name__}."
        )
    return [functions]


def _spread_over(variable: Variable, initval: Any) -> Any:
    """Give a number or a flat array the variable's shape."""
    array = lazy_array("initval", initval)
    if not array.ndim:
        return np.broadcast_to(array, variable.shape)
    return array.reshape(variable.shape) if array.shape == (variable.size,) else array


def check_start(variable: Variable, name: str, array: Any) -> None:
    if array.shape != variable.shape:
        raise ValueError(f"{name} has shape {array.shape}, but the variable has {variable.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity, but it must be finite.")


def _handed_out(array: Any, place: Place) -> Any:
    return place.device.to_host(array) if place.device and place.gives_numpy else array
