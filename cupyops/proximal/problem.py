"""An inverse problem, as users see it. solvers/driver.py does its work."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from cupyops.proximal import format1
from cupyops.proximal.expression import Constant, Variable
from cupyops.proximal.functions.base import ProxFn
from cupyops.proximal.solvers import options
from cupyops.proximal.solvers.driver import Arguments, Driver
from cupyops.proximal.solvers.progress import Result
from cupyops.runtime import checks, formats
from cupyops.runtime.aliases import Array, ArrayLike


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
        self, prox_fns: ProxFn | Sequence[Any], *, solver: str = "pc", **ignored: object
    ) -> None:
        if unknown := options.unignored(ignored):
            raise TypeError(
                f"Problem has no option {', '.join(unknown)}. Steps and tolerances belong in solve."
            )
        options.method_named(solver)
        self._driver = Driver(_flattened(prox_fns), solver)

    @property
    def result(self) -> Result | None:
        """How the last solve ended: its `status`, `iterations`, `infeasibility` and `history`."""
        return self._driver.result

    def solve(
        self,
        solver: str | None = None,
        *,
        max_iters: int = 5000,
        eps_abs: float = 0.0,
        eps_rel: float | None = None,
        x0: ArrayLike = None,
        callback: Callable[[Array], object] | None = None,
        verbose: int = 0,
        device: str | None = None,
        dtype: DTypeLike | None = None,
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
        solver = self._driver.default_solver if solver is None else solver
        kind = options.method_named(solver)
        steps = options.steps_by_hand(solver, steps)
        stopping = options.stopping(kind, max_iters, conv_check, eps_abs, eps_rel)
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of the iterate, not {callback!r}.")
        is_warm = checks.flag("warm_start", warm_start)
        return self._driver.solve(
            Arguments(
                solver,
                steps,
                stopping,
                x0,
                is_warm,
                device,
                dtype,
                callback,
                shows_bar=bool(verbose),
                tests_adjoints=test_adjoints,
            )
        )

    def pullback(self, upstream: ArrayLike, constants: Sequence[Constant]) -> list[Any]:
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
        return self._driver.pullback(upstream, constants)

    def explain(self) -> str:
        """Describe the splitting and the steps, and on a GPU the memory and the kernels.

        They are those that the last solve ended with, or else those that the default one would
        start with.
        """
        return self._driver.explain()

    def variables(self) -> list[Variable]:
        """Return the variables, in the order of their creation."""
        return [*self._driver.model.visible]

    def set_solver(self, solver: str) -> None:
        """Change the default of `solve`."""
        options.method_named(solver)
        self._driver.default_solver = solver

    def _ignore(self, *choices: object, **named: object) -> None:
        """Do nothing. In ProxImaL, this only picks an implementation."""

    set_absorb = set_merge = set_implementation = set_lin_solver = _ignore
    set_automatic_frequency_split = _ignore

    def __getstate__(self) -> dict[str, Any]:
        driver = self._driver
        return formats.state(
            self,
            ["_driver"],
            functions=driver.model.functions,
            solver=driver.default_solver,
            result=dict(vars(driver.result)) if driver.result else None,
        )

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        state = format1.problem(state) if formats.version(state) == 1 else state
        Problem.__init__(self, state["functions"], solver=state["solver"])
        self._driver.result = Result(**state["result"]) if state["result"] else None
        vars(self).update(state["attributes"])


def driver_of(problem: Problem) -> Driver:
    """Return the inside of a user's argument `problem`."""
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a Problem, not {type(problem).__name__}.")
    return problem._driver


def driven_by(driver: Driver) -> Problem:
    """Return a problem whose calls go to this driver."""
    problem = object.__new__(Problem)
    problem._driver = driver
    return problem


def _flattened(functions: object) -> list[ProxFn]:
    if isinstance(functions, list | tuple):
        return [term for each in functions for term in _flattened(each)]
    if not isinstance(functions, ProxFn):
        raise TypeError(
            f"A problem is a sum or a list of proximal functions, such as sum_squares(x - b), but "
            f"it holds a {type(functions).__name__}."
        )
    return [functions]
